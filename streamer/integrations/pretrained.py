"""A ready model from any source, built by the library that it belongs to."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from os import PathLike
from typing import Any

import torch

import streamer
from streamer.errors import FormatError, OptionError, quote

from .module_folders import modules_loaded_apart
from .request import ChangedError, Request, refuse_unsupported, require

_ATTEMPTS = 3
# The module that loads for each library, and the packages that it needs.
_LOADERS = {
    "sentence_transformers": ("sentence_transformers", ["transformers", "sentence_transformers"]),
    "peft": ("peft", ["transformers", "peft"]),
    "diffusers": ("diffusers", ["diffusers", "accelerate"]),
    "transformers": ("transformers.weights", ["transformers"]),
}


def from_pretrained(
    source: str | PathLike[str] | Iterable[str | PathLike[str]],
    *,
    model_class: type | None = None,
    strict: bool = True,
    optional: Iterable[str] | None = None,
    device: str | int | torch.device | None = None,
    dtype: torch.dtype | str | None = None,
    variant: str | None = None,
    version: int | None = None,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    transform: Callable[[str, torch.Tensor], torch.Tensor] | None = None,
    verify: bool = False,
    key: str | bytes | None = None,
    mmap: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
    via: streamer.Client | streamer.AsyncClient | None = None,
    progress: bool | Callable[[streamer.Stats], object] | None = None,
    config: streamer.Config | None = None,
    **options: Any,
) -> Any:
    """Load a model, in evaluation mode. Nothing from the source is executed.

    The source is a transformers model, a diffusers pipeline or one of its models, a PEFT adapter,
    which comes with its base, or, with its `model_class`, a sentence-transformers model.

    Args:
        model_class: a model class or an `Auto` class. By default, the one that the config names.
        strict: refuse a checkpoint that lacks weights, which would be made up at random.
        optional: glob patterns for the weights that `strict` lets be missing.
        options: these go to the library, such as `attn_implementation`. The rest are `load`'s.

    Example:
        >>> model = streamer.from_pretrained("hf://HuggingFaceTB/SmolLM2-135M", device="cuda")
    """
    given, names = dict(locals()), inspect.signature(streamer.load).parameters
    ours: dict[str, Any] = {name: given.get(name) for name in names}
    # They are used more than once, so an iterator among them must become a list.
    ours |= {name: list(value) for name, value in ours.items() if isinstance(value, Iterator)}
    ours["dtype"] = streamer.Read("", dtype=None if dtype == "auto" else dtype).dtype
    refuse_unsupported(options)
    excused = _parse_optional(optional)
    if device is not None and options.get("device_map") is not None:
        raise OptionError("from_pretrained takes device or device_map, not both")
    streamer.stream(**ours).close()  # This checks our options, and reads nothing.
    request = Request(ours, options, model_class, excused if strict else ["*"])
    for _ in range(_ATTEMPTS - 1 if group is None else 0):  # One rank cannot start again alone.
        with suppress(ChangedError):
            return _load(replace(request))
    return _load(request)


def _load(request: Request, is_base: bool = False) -> Any:
    is_modular = _asked_library(request) == "sentence_transformers"
    with modules_loaded_apart() if is_modular else nullcontext(), request.located():
        library = _library_of(request)
        module, packages = _LOADERS[library]
        require(*packages)
        load = import_module(f".{module}", __package__).load_model
        if library != "peft":
            return load(request)
        if is_base:
            raise FormatError(f"the base {request.origin} is itself an adapter; pass base=")
        return load(request, lambda base: _load(base, is_base=True))


def _asked_library(request: Request) -> str | None:
    classes = getattr(request.model_class, "__mro__", ())
    packages = {it.__module__.partition(".")[0] for it in classes}
    return next((library for library in _LOADERS if library in packages), None)


def _library_of(request: Request) -> str:
    asked = _asked_library(request)
    if asked in ("peft", "sentence_transformers"):
        return asked
    if (request.folder / "adapter_config.json").exists() and _is_only_an_adapter(request):
        return "peft"
    if request.model_class is not None:
        return asked or "transformers"
    config = {}
    with suppress(FormatError):  # transformers explains what is wrong with it.
        config = request.read_json("config.json")
    is_diffusers = "_class_name" in config or (request.folder / "model_index.json").exists()
    return "diffusers" if is_diffusers and not config.get("architectures") else "transformers"


def _is_only_an_adapter(request: Request) -> bool:
    """Some trainers save the base's config.json beside an adapter."""
    if not (request.folder / "config.json").exists():
        return True
    with request.open() as checkpoint:
        names = checkpoint.info.tensors
    return {name.startswith(("base_model.", "prompt_embeddings")) for name in names} == {True}


def _parse_optional(value: object) -> list[str]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    patterns: list[Any] = [] if value is None else [*value] if several else [value]  # type: ignore[misc]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise OptionError(f"optional must be a list of glob patterns, not {quote(value)}")
    return patterns
