"""The entry point through which vLLM finds our loader, LoRA resolver and weight-transfer engine."""

import logging
import os
from contextlib import suppress
from functools import cache
from typing import Any

from streamer.errors import OptionError

SUPPORTED = "0.35."


@cache
def register() -> None:
    """vLLM calls this at every start, whatever the load format, so it must not raise."""
    try:
        _register()
    except Exception as error:
        _stand_aside(f"streamer needs vLLM {SUPPORTED}x, and cannot work with this one ({error})")


def _register() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.lora.resolver import LoRAResolverRegistry
    from vllm.model_executor.model_loader import register_model_loader

    from .loader import StreamerLoader
    from .lora import StreamerResolver

    register_model_loader("streamer")(StreamerLoader)
    WeightTransferEngineFactory.register_engine("streamer", f"{__name__}.updates", "StreamerEngine")
    if root := os.environ.get("STREAMER_LORA_SOURCE"):
        LoRAResolverRegistry.register_resolver("streamer", StreamerResolver(root))


def _stand_aside(reason: str) -> None:
    """Tell whoever asks for our load format why it is missing, if this vLLM lets us."""
    logging.getLogger(__name__).warning("%s; other load formats are not affected", reason)

    def refuse(*_: Any) -> None:
        raise OptionError(reason)

    with suppress(Exception):
        from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

        methods = dict.fromkeys(["__init__", *BaseModelLoader.__abstractmethods__], refuse)
        register_model_loader("streamer")(type("Unsupported", (BaseModelLoader,), methods))
