"""A ready transformers model from any source."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

import streamer
from streamer import Checkpoint, Inspection, Read, TensorInfo
from streamer.errors import FormatError, OptionError, StreamerWarning, quote, quote_all

from .builder import FLOATS, ModelBuilder, Planned, builder_for, refuse_foreign

if TYPE_CHECKING:
    from os import PathLike

    from transformers import PreTrainedModel

_NEVER_QUANTISED = (torch.bool, torch.int64)  # Masks and counters.


def from_pretrained(
    source: "str | PathLike[str] | Iterable[str | PathLike[str]]",
    *,
    model_class: type | None = None,
    strict: bool = True,
    device: str | int | torch.device | None = None,
    dtype: torch.dtype | str | None = None,
    variant: str | None = None,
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
        options: these go to transformers, such as `attn_implementation`. The rest are `load`'s.

    Example:
        >>> model = streamer.from_pretrained("hf://HuggingFaceTB/SmolLM2-135M", device="cuda")
    """
    given = dict(locals())
    ours = {name: given.get(name) for name in inspect.signature(streamer.load).parameters}
    if isinstance(source, Iterable) and not isinstance(source, str | bytes):
        ours["source"] = list(source)  # It is used twice.
    ours["dtype"] = dtype = Read("", dtype=None if dtype == "auto" else dtype).dtype
    if options.pop("shard", None) is not None:
        raise OptionError("from_pretrained builds whole models; use load_into with shard=")
    if device is not None and options.get("device_map") is not None:
        raise OptionError("from_pretrained takes device or device_map, not both")
    refuse_foreign(options)
    builder = _builder(ours, model_class, options)
    if builder.quantised:
        ours["dtype"] = None  # A daemon would narrow the scales.
    elif callable(transform) and not inspect.iscoroutinefunction(transform):
        ours["transform"] = _keeping_floats(transform)
    model = _load(builder, ours, strict) or _load(builder, ours | {"dtype": None}, strict)
    assert model is not None
    if device is not None:
        torch.nn.Module.to(model, device)  # The buffers that transformers computes.
    return model


def _builder(ours: dict[str, Any], model_class: Any, options: dict[str, Any]) -> ModelBuilder:
    try:
        folder = streamer.model_folder(ours["source"], config=ours["config"])
        return builder_for(folder, model_class, ours["dtype"], options)
    except Exception:
        if ours["group"] is not None:
            # Fail inside a collective load, so that the other ranks do not wait in vain.
            with suppress(Exception), streamer.open(**ours):
                raise
        raise


def _load(builder: ModelBuilder, ours: dict[str, Any], strict: bool) -> "PreTrainedModel | None":
    """`None` if a daemon has narrowed layers that the model keeps in float32."""
    arrived: dict[str, torch.Tensor] = {}
    try:
        with streamer.open(**ours) as checkpoint:
            info, cast = checkpoint.info, ours["dtype"]
            reads, unused = _choose(builder, info, ours["transform"] is not None, strict)
            if info.format == "resident" and cast and {it.dtype for it in reads} - {cast, None}:
                return None
            arrived.update(zip((read.name for read in reads), checkpoint.read(reads), strict=True))
            moves = builder.has_device_map
            state = {name: _Arrived(arrived, name, checkpoint, moves) for name in arrived}
            model, report = builder.build(state)
    finally:
        arrived.clear()
    _require_complete(info.files[0], model, report, strict=strict)
    _warn_of_what_was_left(info.files[0], builder, unused)
    return model


def _choose(
    builder: ModelBuilder, info: Inspection, transforms: bool, strict: bool
) -> tuple[list[Read], list[str]]:
    """What to read, and the names that the model has no place for."""
    tensors = list(info.tensors.values())
    # transformers sees a pickle's tensors in their order, and a safetensors file's by name.
    if not info.format.startswith("torch"):
        tensors.sort(key=lambda tensor: (tensor.file, tensor.name))
    builder.resolve_dtype(tensor.dtype for tensor in tensors)
    devices = {}
    # Under a `device_map`, a transform and a quantiser that works on the way get host tensors.
    on_the_way = transforms or builder.arguments.get("quantization_config")
    if builder.has_device_map and not on_the_way and torch.cuda.is_available():
        devices = {name: _first_stop(it) for name, it in builder.resolve_device_map().items()}
    if not builder.quantised:
        return _dry_run(builder, info, devices, strict)
    # The quantiser needs real values, and knows which of them to cast.
    places = set(devices.values())
    device = places.pop() if len(places) == 1 else None
    return [Read(name, device=device) for name in info.tensors], []


def _first_stop(place: Any) -> str:
    """Where to read a weight that a `device_map` puts here. All but a GPU's go to the host."""
    if not isinstance(place, int) and not str(place).startswith("cuda"):
        return "cpu"
    index = torch.device(place).index
    return f"cuda:{torch.cuda.current_device() if index is None else index}"


class _Wanted:
    """Stands in for a tensor that has not been read, and learns what transformers wants of it.

    transformers indexes each value of a state dict with `[...]`, as it does a lazy slice of a
    safetensors file, and then calls `to`.
    """

    def __init__(self, stored: TensorInfo) -> None:
        self.stored = stored
        self.dtype: torch.dtype | None = None
        self.device: str | None = None

    def __getitem__(self, _: object) -> "_Wanted":
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        self.dtype = dtype or self.stored.dtype
        if isinstance(device, Planned):
            self.device = device.device
        return torch.empty(self.stored.shape, dtype=self.dtype, device="meta")


class _Arrived:
    """Gives its tensor away, so that the inputs of each conversion are freed as it ends."""

    def __init__(
        self, tensors: dict[str, torch.Tensor], name: str, checkpoint: Checkpoint, moves: bool
    ) -> None:
        self._tensors = tensors
        self._name = name
        self._checkpoint = checkpoint
        self._moves = moves

    def __getattr__(self, name: str) -> Any:
        # Quantisers look at its dtype and shape first.
        return getattr(self._tensors.get(self._name), name)

    def __getitem__(self, _: object) -> "_Arrived":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor = self._tensors.pop(self._name, None)
        assert tensor is not None, "transformers asked for a tensor twice"
        if not self._moves or str(tensor.device) in (str(device), f"cuda:{device}"):
            device = None
        if device is None and dtype in (None, tensor.dtype):
            return tensor
        return self._checkpoint.move(tensor, device, dtype)


def _keeping_floats(
    transform: Callable[[str, torch.Tensor], torch.Tensor],
) -> Callable[[str, torch.Tensor], torch.Tensor]:
    def checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
        was_float, result = tensor.dtype in FLOATS, transform(name, tensor)
        if was_float and type(result) is torch.Tensor and result.dtype not in FLOATS:
            raise OptionError(
                f"transform returned {str(result.dtype).removeprefix('torch.')} for {quote(name)}, "
                "which transformers would cast back without its scale; return a tensor subclass"
            )
        return result

    return checked


def _dry_run(
    builder: ModelBuilder, info: Inspection, devices: Mapping[str, str], strict: bool
) -> tuple[list[Read], list[str]]:
    """Have transformers load the headers alone, to learn which tensors it wants and as what."""
    wanted = {name: _Wanted(stored) for name, stored in info.tensors.items()}
    model, report = builder.dry_run(wanted, devices)
    _require_complete(info.files[0], model, report, strict=strict)
    originals = {name: stored.tied_to or name for name, stored in info.tensors.items()}
    ties = getattr(model, "all_tied_weights_keys", {})
    reads = []
    for name, each in wanted.items():
        # A tie that the file has too is read, and transformed, under one name.
        if each.dtype is None or originals[name] == originals.get(ties.get(name, "")):
            continue
        stored = each.stored.dtype
        if each.dtype in FLOATS and stored not in (*FLOATS, *_NEVER_QUANTISED):
            raise FormatError(
                f"{info.files[0]} stores {name!r} as {stored}, but its config.json names no "
                "quantisation that transformers knows; fetch the config that belongs to these "
                "weights"
            )
        # Any other conversion is left to transformers, which then needs the stored values.
        dtype = None if stored not in FLOATS else each.dtype if each.dtype in FLOATS else stored
        reads.append(Read(name, dtype=dtype, device=each.device))
    return reads, sorted(report["unexpected_keys"])


def _warn_of_what_was_left(file: str, builder: ModelBuilder, unused: list[str]) -> None:
    """Warn of unused tensors and of an adapter, neither of which transformers got to see."""
    if unused:
        warnings.warn(
            f"{file} has {len(unused)} tensors that {builder.model_class.__name__} has no place "
            f"for: {quote_all(unused, 5)}; unless they belong to another task's head, check that "
            "config.json belongs to these weights",
            StreamerWarning,
            stacklevel=4,
        )
    if (builder.folder / "adapter_config.json").exists():
        warnings.warn(
            f"the PEFT adapter beside {file} is not applied; model.load_adapter does that",
            StreamerWarning,
            stacklevel=4,
        )


def _require_complete(file: str, model: object, info: dict[str, Any], *, strict: bool) -> None:
    misshapen = [f"{n} is {list(a)}, not {list(b)}" for n, a, b in sorted(info["mismatched_keys"])]
    faults = {"misshapen": misshapen, "missing": sorted(info["missing_keys"]) if strict else []}
    if found := [f"{len(each)} {kind}: {quote_all(each)}" for kind, each in faults.items() if each]:
        fix = "check that config.json belongs to these weights"
        if not misshapen:
            fix += ", or pass strict=False to start the missing ones at random"
        raise FormatError(f"{file} does not fit {type(model).__name__}: {'; '.join(found)}; {fix}")
