"""vLLM's default loader, with its weights streamed and its check of completeness made strict."""

import copy
import fnmatch
import os
import time
import warnings
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from streamer.api.client import Client
from streamer.api.loading import Named, _stream
from streamer.arguments import parse_source
from streamer.config import Config
from streamer.errors import (
    FormatError,
    NotFoundError,
    OptionError,
    StreamerWarning,
    quote,
    quote_all,
)
from streamer.formats.index import Index
from streamer.loading import pipeline
from streamer.loading.options import Options, parse_options
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.sources import locate
from streamer.urls import redact, scheme_of

from .experts import missing_expert_tensors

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
        settings = _checked(load_config.model_loader_extra_config)
        bare = copy.copy(load_config)
        bare.model_loader_extra_config = {}  # The default loader refuses our keys.
        super().__init__(bare)
        self.load_config = load_config
        # By default, vLLM does not check quantised models at all.
        self.enable_weights_track = settings.get("enable_weights_track", True)
        self._settings = settings
        self._options = _options(settings)
        self._experts = 0
        self._name = ""

    def download_model(self, model_config: Any) -> None:
        """Have the daemon hold the model or, without one, check that the source is sound."""
        self._meet(model_config)
        source = self.Source(model_config.model, model_config.revision)

        async def prepare() -> None:
            async with open_job(self._options.config) as job:
                await self._open(job, source)

        run_blocking(prepare())

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Any:
        self._meet(model_config)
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

    def _meet(self, model_config: Any) -> None:
        # `source` stands for the first model only. A draft model, or a reload from another path,
        # comes with these same settings and must not get the first model's weights.
        self._settings.setdefault("model", model_config.model)
        self._experts = model_config.get_num_experts() if model_config.is_moe else 0

    def _get_weights_iterator(self, source: Any) -> Generator[Named, None, None]:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise OptionError("torchao's serialised checkpoints need --load-format auto")
        if not self.counter_before_loading_weights:  # type: ignore[has-type]
            self.counter_before_loading_weights = time.perf_counter()
        for name, tensor in _stream(lambda job: self._open(job, source), self._options):
            yield source.prefix + name, tensor
            del tensor  # Or it would outlive its turn while the next is awaited.

    async def _open(self, job: Job, source: Any) -> Index:
        """The index, less what this rank does not need."""
        sources = await job.run(self._sources, job, source)
        self._name = redact(sources[0])
        index = await pipeline.open_index(job, sources, self._options)
        # A draft model that lies within its target's checkpoint needs only a sliver of it.
        unused = source.is_unused_weight
        entries = [entry for entry in index.entries if not (unused and unused(entry.name))]
        # vLLM counts a layer's experts as loaded once any of them is.
        names = [entry.name for entry in entries]
        if self.enable_weights_track and (missing := missing_expert_tensors(names, self._experts)):
            raise FormatError(
                f"{self._name} is incomplete: it lacks {quote_all(missing)}; {_WAIVER}"
            )
        local = self.local_expert_ids
        return replace(index, entries=[e for e in entries if not should_skip_weight(e.name, local)])

    def _sources(self, job: Job, source: Any) -> list[str]:
        path = source.model_or_path
        if "source" in self._settings and path == self._settings["model"]:
            sources = parse_source(self._settings["source"])
        elif os.path.exists(path) or scheme_of(path):
            sources = [path]
        else:
            sources = [f"hf://{path}@{source.revision}" if source.revision else f"hf://{path}"]
        if source.subfolder:
            sources = [_within(sources[0], source.subfolder)]
        if source.allow_patterns_overrides:
            return _matching(job, sources[0], source.allow_patterns_overrides)
        return sources


def _checked(settings: object) -> dict[str, Any]:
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
    return settings


def _options(settings: dict[str, Any]) -> Options:
    try:
        config = Config(**settings.get("config", {}))
    except TypeError as error:
        raise OptionError(f'"config" in --model-loader-extra-config: {error}') from None
    # Secrets come from the environment, since vLLM logs its arguments.
    key, via = os.environ.get("STREAMER_KEY"), settings.get("via")
    return parse_options(
        {
            "variant": settings.get("variant"),
            "verify": settings.get("verify", False),
            "key": key or None,
            "via": Client(via, socket=settings.get("socket")) if via else None,
            "config": config,
        }
    )


def _within(folder: str, path: str) -> str:
    base, mark, query = folder.partition("?") if folder.startswith("http") else (folder, "", "")
    return f"{base.rstrip('/')}/{path}{mark}{query}"


def _matching(job: Job, folder: str, patterns: list[str]) -> list[str]:
    """The files that the first fruitful pattern finds, for a model that names its own."""
    for pattern in patterns:
        subfolder, _, glob = pattern.rpartition("/")
        inside = _within(folder, subfolder) if subfolder else folder
        try:
            children = locate(job, inside).children()
        except NotFoundError:
            continue
        if found := sorted(fnmatch.filter([glob] if children is None else children, glob)):
            return [_within(inside, name) for name in found]
    raise NotFoundError(f"{redact(folder)} has no file like {quote_all(patterns)}; check the path")
