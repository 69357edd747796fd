"""An engine's `--model-loader-extra-config`, and opening the source that it names."""

import json
import os
from collections.abc import Collection, Sequence
from typing import Any

import torch

import streamer
from streamer.errors import FormatError, OptionError, quote, quote_all

from .experts import missing_expert_tensors

WAIVER = 'set "enable_weights_track": false'
_FLAG = "--model-loader-extra-config"
_TYPES: dict[str, type | tuple[type, ...]] = {
    "source": (str, list),
    "model": str,
    "via": str,
    "socket": str,
    "variant": str,
    "verify": bool,
    "config": dict,
    "enable_weights_track": bool,
}


class Settings:
    """Checked settings, from a dict or its JSON. `options` are those for `streamer.open`."""

    def __init__(self, given: object, flag: str = _FLAG) -> None:
        self._given = given = _checked(given, flag)
        self.strict: bool = given.get("enable_weights_track", True)
        try:
            config = streamer.Config(**given.get("config", {}))
        except TypeError as error:
            raise OptionError(f'"config" in {flag}: {error}') from None
        # Secrets come from the environment, since engines log their arguments.
        self.options: dict[str, Any] = {"key": os.getenv("STREAMER_KEY") or None, "config": config}
        self.options |= {name: given[name] for name in ("variant", "verify") if name in given}
        if given.get("via"):
            self.options["via"] = streamer.Client(given["via"], socket=given.get("socket"))

    def locate(self, path: str, revision: str | None = None) -> str | list[str]:
        """The source for an engine's model path, which may be a name on the Hub.

        `source` stands for the first path only. A draft model, or a reload from another path,
        comes with the same settings and must not get the first model's weights. So that path is
        noted in the given dict, which outlives this object.
        """
        if "source" in self._given and path == self._given.setdefault("model", path):
            source: str | list[str] = self._given["source"]
            return source
        if os.path.exists(path) or "://" in path or path.startswith(("/", ".", "~")):
            return path
        # vLLM pins a branch to a commit when it reads the config, and the weights must match it.
        revision = getattr(revision, "resolved", None) or revision
        return f"hf://{path}@{revision.replace('/', '%2F')}" if revision else f"hf://{path}"

    def open(
        self,
        path: str,
        revision: str | None = None,
        subfolder: str | None = None,
        patterns: Sequence[str] | None = None,
        **options: Any,
    ) -> streamer.Checkpoint:
        """Open what `locate` gives. The first of `patterns` that matches chooses the files."""
        files = [f"{subfolder}/{it}" if subfolder else it for it in patterns or [""]]
        source = self.locate(path, revision)
        return streamer.open(source, files=files if any(files) else None, **self.options | options)


def name_of(checkpoint: streamer.Checkpoint) -> str:
    """A name for messages. The source itself may be a signed URL."""
    return os.path.dirname(checkpoint.info.files[0]) or checkpoint.info.files[0]


def family_of(dtype: torch.dtype) -> object:
    """Floats can be cast to each other, but narrow ones mean nothing without their scales."""
    return float if dtype.is_floating_point and dtype.itemsize > 1 else dtype


def incomplete(name: str, missing: Collection[str]) -> FormatError:
    return FormatError(
        f"{name} is incomplete, or of another architecture: it lacks {quote_all(sorted(missing))}; "
        f"fetch it again or, if they are optional, {WAIVER}"
    )


def require_experts(name: str, tensors: Collection[str], count: int) -> None:
    """Engines count a layer's experts as loaded once any of them is, so check the names."""
    if missing := missing_expert_tensors(tensors, count):
        raise incomplete(name, missing)


def _checked(given: object, flag: str) -> dict[str, Any]:
    try:
        given = json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise OptionError(f"{flag} is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise OptionError(f"{flag} must be a JSON object")
    for name, value in given.items():
        if name not in _TYPES:
            raise OptionError(
                f"{flag} has the unknown key {quote(name)}; choose from {', '.join(_TYPES)}"
            )
        if not isinstance(value, _TYPES[name]):
            raise OptionError(f"{quote(name)} in {flag} cannot be a {type(value).__name__}")
    if "socket" in given and "via" not in given:
        raise OptionError(f'"socket" in {flag} needs "via", the daemon\'s URL')
    return given
