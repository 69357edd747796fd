"""A ready transformers model from any source."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch

import streamer
from streamer.errors import OptionError, quote

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Arguments of transformers that it would silently ignore, since it opens no weights here.
_REFUSED = {
    "revision": "write the source as hf://org/repo@revision",
    "subfolder": "add the subfolder to the source",
    "use_safetensors": "name the file of weights as the source",
    "gguf_file": "use transformers' own loader for GGUF",
    "adapter_kwargs": "call model.load_adapter afterwards",
    "token": "set HF_TOKEN",
    "proxies": "set https_proxy",
    "cache_dir": "see streamer.Config(cache_dir=)",
    "force_download": "leave it out",
    "local_files_only": "name a local folder as the source",
    "torch_dtype": "pass dtype=",
    **dict.fromkeys(
        ("state_dict", "output_loading_info", "ignore_mismatched_sizes"), "see strict="
    ),
    **dict.fromkeys(
        ("tp_plan", "tp_size", "device_mesh", "distributed_config"),
        "parallelise the model on meta, and use load_into",
    ),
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
) -> "PreTrainedModel":
    """Load a transformers model, in evaluation mode. Nothing from the source is executed.

    Args:
        model_class: a model class or an `Auto` class. By default, the one that the config names.
        strict: refuse a checkpoint that lacks weights, which transformers would make up at random.
        optional: glob patterns for the weights that `strict` lets be missing.
        options: these go to transformers, such as `attn_implementation`. The rest are `load`'s.

    Example:
        >>> model = streamer.from_pretrained("hf://HuggingFaceTB/SmolLM2-135M", device="cuda")
    """
    given, names = dict(locals()), inspect.signature(streamer.load).parameters
    ours: dict[str, Any] = {name: given.get(name) for name in names}
    # They are used more than once, so an iterator among them must become a list.
    ours |= {name: list(value) for name, value in ours.items() if isinstance(value, Iterator)}
    ours["dtype"] = streamer.Read("", dtype=None if dtype == "auto" else dtype).dtype
    _refuse_unsupported(options)
    excused = _parse_optional(optional)
    if device is not None and options.get("device_map") is not None:
        raise OptionError("from_pretrained takes device or device_map, not both")
    streamer.stream(**ours).close()  # This checks our options, and reads nothing.
    try:
        if find_spec("transformers") is None:
            raise OptionError(
                "from_pretrained needs transformers; install tensor-streamer's `transformers` extra"
            )
        from .builder import ModelBuilder
        from .weights import load_model

        def new_builder(of: Any) -> ModelBuilder:
            folder = streamer.model_folder(of, config=config)
            return ModelBuilder(folder, model_class, ours["dtype"], options)

        # A checkpoint that this process reads straight from the Hub gives its own commit's config.
        is_direct = via is None and not getattr(config, "cache_dir", None)
        builder = (
            None if is_direct and str(source).startswith("hf://") else new_builder(ours["source"])
        )
    except Exception:
        if group is not None:
            # Fail inside a collective load, so that the other ranks do not wait in vain.
            with suppress(Exception), streamer.open(**ours):
                raise
        raise
    model: PreTrainedModel = load_model(builder, new_builder, ours, excused if strict else ["*"])
    if device is not None and str(device) != "cpu":
        torch.nn.Module.to(model, device)  # For the buffers that transformers computes.
    return model


def _parse_optional(value: object) -> list[str]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    patterns: list[Any] = [] if value is None else [*value] if several else [value]  # type: ignore[misc]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise OptionError(f"optional must be a list of glob patterns, not {quote(value)}")
    return patterns


def _refuse_unsupported(arguments: dict[str, Any]) -> None:
    """Remove the arguments that cannot be honoured, and raise if one of them is set."""
    if arguments.pop("shard", None) is not None:
        raise OptionError("from_pretrained builds whole models; use load_into with shard=")
    if arguments.pop("trust_remote_code", None):
        raise OptionError("no code from a source is run; import the class and pass model_class=")
    for name, fix in _REFUSED.items():
        value = arguments.pop(name, None)
        if value or (name == "use_safetensors" and value is False):
            raise OptionError(f"from_pretrained does not take {name}; {fix}")
