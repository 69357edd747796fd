"""vLLM's default loader, with its weights streamed and its check of completeness made strict."""

import copy
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

import streamer
from streamer.errors import FormatError, OptionError, StreamerWarning, quote, quote_all

from ..engines.experts import missing_expert_tensors

_SETTINGS: dict[str, type | tuple[type, ...]] = {
    "source": (str, list),
    "model": str,
    "via": str,
    "socket": str,
    "variant": str,
    "verify": bool,
    "config": dict,
    "enable_weights_track": bool,
}
_WAIVER = 'fetch it again or, if they are optional, set "enable_weights_track": false'


class StreamerLoader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        self._settings = load_config.model_loader_extra_config
        self._options = _parse_settings(self._settings)
        bare = copy.copy(load_config)
        bare.model_loader_extra_config = {}  # The default loader refuses our keys.
        super().__init__(bare)
        self.load_config = load_config
        # By default, vLLM does not check quantised models at all.
        self.enable_weights_track = self._settings.get("enable_weights_track", True)
        self._experts, self._name = 0, ""

    def download_model(self, model_config: Any) -> None:
        """Have the daemon hold the model or, without one, check that the source is sound."""
        self._note_model(model_config)
        with self._open(source := self.Source(model_config.model, model_config.revision)) as opened:
            self._wanted(opened, source)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Any:
        self._note_model(model_config)
        return super().get_all_weights(model_config, model)

    def track_weights_loading(
        self, model: torch.nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        if loaded_weights is None:
            warnings.warn(
                f"{type(model).__name__} does not report which weights it loaded, so a parameter "
                f"that {self._name} lacks would go unnoticed",
                StreamerWarning,
                stacklevel=1,
            )
        try:
            # Otherwise vLLM excuses every linear layer and embedding of an unquantised model.
            super().track_weights_loading(model, loaded_weights, quantized=True)
        except ValueError as error:
            raise FormatError(f"{self._name} is incomplete. {error}; {_WAIVER}") from None

    def _note_model(self, model_config: Any) -> None:
        # `source` stands for the first model only. A draft model, or a reload from another path,
        # comes with these same settings and must not get the first model's weights.
        self._settings.setdefault("model", model_config.model)
        self._experts = model_config.get_num_experts() if model_config.is_moe else 0

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise OptionError("torchao's serialised checkpoints need --load-format auto")
        if not self.counter_before_loading_weights:  # type: ignore[has-type]
            self.counter_before_loading_weights = time.perf_counter()
        with self._open(source) as checkpoint:
            for name, tensor in checkpoint.stream(self._wanted(checkpoint, source)):
                yield source.prefix + name, tensor
                del tensor  # Drop it now, or it would stay alive while the next is awaited.

    def _open(self, source: Any) -> streamer.Checkpoint:
        path = source.model_or_path
        if "source" in self._settings and path == self._settings["model"]:
            path = self._settings["source"]
        elif not os.path.exists(path) and "://" not in path:
            path = f"hf://{path}@{source.revision}" if source.revision else f"hf://{path}"
        inside = f"{source.subfolder}/" if source.subfolder else ""
        files = [inside + pattern for pattern in source.allow_patterns_overrides or [""]]
        return streamer.open(path, files=files if any(files) else None, **self._options)

    def _wanted(self, checkpoint: streamer.Checkpoint, source: Any) -> list[str]:
        """The names of the tensors that this rank needs."""
        # Take the name from the checkpoint, since the source may be a signed URL.
        self._name = os.path.dirname(checkpoint.info.files[0]) or checkpoint.info.files[0]
        # A draft model that lies within its target's checkpoint needs only a small part of it.
        unused = source.is_unused_weight
        names = [name for name in checkpoint.info.tensors if not (unused and unused(name))]
        # vLLM counts a layer's experts as loaded once any of them is.
        if self.enable_weights_track and (missing := missing_expert_tensors(names, self._experts)):
            raise FormatError(
                f"{self._name} is incomplete: it lacks {quote_all(missing)}; {_WAIVER}"
            )
        return [name for name in names if not should_skip_weight(name, self.local_expert_ids)]


def _parse_settings(settings: object) -> dict[str, Any]:
    """Check vLLM's extra config, and return the options for `streamer.open`."""
    if not isinstance(settings, dict):
        raise OptionError("--model-loader-extra-config must be a JSON object")
    for name, value in settings.items():
        if name not in _SETTINGS:
            raise OptionError(
                f"--model-loader-extra-config has the unknown key {quote(name)}; "
                f"choose from {', '.join(_SETTINGS)}"
            )
        if not isinstance(value, _SETTINGS[name]):
            raise OptionError(
                f"{quote(name)} in --model-loader-extra-config cannot be a {type(value).__name__}"
            )
    if "socket" in settings and "via" not in settings:
        raise OptionError('"socket" in --model-loader-extra-config needs "via", the daemon\'s URL')
    try:
        config = streamer.Config(**settings.get("config", {}))
    except TypeError as error:
        raise OptionError(f'"config" in --model-loader-extra-config: {error}') from None
    options = {name: settings[name] for name in ("variant", "verify") if name in settings}
    if settings.get("via"):
        options["via"] = streamer.Client(settings["via"], socket=settings.get("socket"))
    # Secrets come from the environment, since vLLM logs its arguments.
    return options | {"key": os.environ.get("STREAMER_KEY") or None, "config": config}
