"""LoRA adapters by name, from under the source that the operator has chosen."""

import asyncio
import hashlib
import json
import logging
import os
import re
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm.lora.request import LoRARequest
from vllm.lora.resolver import LoRAResolver

import streamer
from streamer.errors import DeniedError, FormatError, NotFoundError, OptionError, UnknownModelError

log = logging.getLogger(__name__)

# Any client can send a name. This leaves out `..`, and all that has a meaning in a URL.
_NAME = re.compile(r"\w[\w.-]{0,127}(/\w[\w.-]{0,127}){0,7}", re.ASCII)
_CONFIG = "adapter_config.json"


class StreamerResolver(LoRAResolver):  # type: ignore[misc]
    def __init__(self, root: str) -> None:
        self._root = root

    async def resolve_lora(self, base_model_name: str, lora_name: str) -> LoRARequest | None:
        if not _NAME.fullmatch(lora_name):
            return None
        try:
            folder = await asyncio.to_thread(self._fetch, lora_name, self._copies.name)
        except streamer.StreamerError as error:
            log.warning("cannot fetch the adapter %s: %s", lora_name, error)
            # S3 denies a missing key to whoever may not list.
            if isinstance(
                error, NotFoundError | UnknownModelError | DeniedError | FormatError | OptionError
            ):
                return None
            # The client gets this message, and must not learn where the adapters are kept.
            raise streamer.SourceError(f"cannot fetch the adapter {lora_name} now") from None
        # vLLM's server gives the request a number of its own.
        return LoRARequest(lora_name, abs(hash(lora_name)) or 1, str(folder))

    @cached_property
    def _copies(self) -> TemporaryDirectory[str]:
        """They last as long as the server, which reads an adapter again after it has evicted it."""
        return TemporaryDirectory(prefix="streamer-adapters-")

    def _fetch(self, name: str, copies: str) -> Path:
        base, mark, query = self._root.partition("?")
        source = f"{base}{'' if base.endswith('/') else '/'}{name}{mark}{query}"
        folder = Path(copies, hashlib.sha256(name.encode()).hexdigest())
        with streamer.open(source, key=os.getenv("STREAMER_KEY") or None) as checkpoint:
            try:
                config = (streamer.model_folder(checkpoint) / _CONFIG).read_bytes()
                is_lora = json.loads(config)["peft_type"] == "LORA"
            except (FileNotFoundError, ValueError, LookupError, TypeError):
                is_lora = False
            if not is_lora:
                raise FormatError(f"it has no {_CONFIG} of a LoRA")
            tensors = dict(checkpoint.stream(checkpoint.info.tensors))
        folder.mkdir(exist_ok=True)
        (folder / _CONFIG).write_bytes(config)
        streamer.save(tensors, folder / "adapter_model.safetensors")
        return folder
