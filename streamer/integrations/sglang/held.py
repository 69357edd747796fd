"""What a scheduler remembers of the weights that its models hold, and how it opens a source."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from sglang.srt.hf_transformers.mistral_utils import is_mistral_native_checkpoint
from sglang.srt.runtime_context import get_model

import streamer

from ..engines.settings import Settings


@dataclass
class Staged:
    """A whole version in host memory. Its checkpoint stays open, for its pinned pool."""

    checkpoint: streamer.Checkpoint
    tensors: dict[str, torch.Tensor]


@dataclass
class Held:
    """It is kept on the model's config, which is all that an update gives a loader."""

    path: str
    info: streamer.Inspection
    used: dict[str, streamer.TensorInfo]
    """The tensors that this rank took at its start."""
    rewritten: set[str]
    """Those of them that the model's loader changes in place."""
    staged: Staged | None = None
    """What the update in progress is to copy in."""


def held_by(model_config: Any) -> Held | None:
    return getattr(model_config, "streamer_held", None)


def settings() -> Settings:
    """The engine's own, since an update comes with none."""
    return _settings(get_model().model_loader_extra_config)


_settings = cache(Settings)


def open_source(source: Any, **options: Any) -> streamer.Checkpoint:
    """Open one of SGLang's `Source`s. In a folder with two layouts, take the one that it would."""
    path, patterns = source.model_or_path, source.allow_patterns_overrides
    if not patterns and os.path.isdir(path) and is_mistral_native_checkpoint(path, None):
        patterns = ["consolidated*.safetensors"]
    return settings().open(path, source.revision, None, patterns, **options)


def wanted(checkpoint: streamer.Checkpoint, source: Any) -> list[str]:
    """A draft model that lies within its target's checkpoint needs only a small part of it."""
    unused = None if source.prefix else source.is_unused_weight
    return [name for name in checkpoint.info.tensors if not (unused and unused(name))]


def can_share(source: Any) -> bool:
    """Ranks share a daemon's copy as it is, so they need no group for that."""
    place = settings().locate(source.model_or_path, source.revision)
    return "via" not in settings().options and not str(place).startswith("streamer://")


def is_channel(path: str, info: streamer.Inspection) -> bool:
    """A daemon's name and a model's folder may also hold a channel's version, but only that one."""
    is_model = path.startswith("streamer://") or os.path.exists(os.path.join(path, "config.json"))
    return info.version is not None and not is_model
