"""Reading just the weights that transformers wants, as it wants them, and handing them over."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch

import streamer
from streamer import Checkpoint, Inspection, Read, TensorInfo
from streamer.errors import FormatError, OptionError, StreamerWarning, quote, quote_all

from .builder import MetaDevice, ModelBuilder

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # What a load casts.
_NEVER_QUANTISED = (torch.bool, torch.int64)  # Masks and counters.


def load_model(builder: ModelBuilder, options: dict[str, Any], strict: bool) -> Any:
    """`options` are the arguments of `streamer.open`."""
    cast = None if builder.quantised else options["dtype"]  # A daemon would narrow the scales.
    transform = options["transform"]
    if transform and not builder.quantised:
        transform = partial(_keep_floats, transform)
    reading: dict[str, Any] = options | {"dtype": cast, "transform": transform}
    with streamer.open(**reading) as checkpoint:
        info, file = checkpoint.info, checkpoint.info.files[0]
        reads, unused = _choose(builder, info, transform is not None, strict)
        if info.format == "resident" and cast and {read.dtype for read in reads} - {cast, None}:
            # The daemon has narrowed layers that the model keeps in float32. Ask for them uncast.
            checkpoint.close()
            return load_model(builder, options | {"dtype": None}, strict)
        tensors = dict(zip((read.name for read in reads), checkpoint.read(reads), strict=True))
        try:
            state = {n: _Loaded(tensors, n, checkpoint, builder.has_device_map) for n in tensors}
            model, report = builder.build(state)
        finally:
            tensors.clear()  # So that a stored exception's traceback does not keep them alive.
    _require_complete(file, model, report, strict)
    # transformers would have warned of these two, but it saw neither.
    warn = partial(warnings.warn, category=StreamerWarning, stacklevel=3)
    if unused:
        warn(
            f"{file} has {len(unused)} tensors that {builder.model_class.__name__} has no "
            f"place for: {quote_all(unused, 5)}; unless they belong to another task's head, check "
            "that config.json belongs to these weights"
        )
    if (builder.folder / "adapter_config.json").exists():
        warn(f"the PEFT adapter beside {file} is not applied; model.load_adapter does that")
    return model


@dataclass
class _Probe:
    """Stands in for a tensor that has not been read, and records what transformers wants of it.

    transformers indexes each value of a state dict with `[...]`, as it does a lazy slice of a
    safetensors file, and then calls `to`.
    """

    stored: TensorInfo
    dtype: torch.dtype | None = None
    device: str | None = None

    def __getitem__(self, _: object) -> Self:
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        self.dtype = dtype or self.stored.dtype
        self.device = device.real if isinstance(device, MetaDevice) else None
        return torch.empty(self.stored.shape, dtype=self.dtype, device="meta")


@dataclass
class _Loaded:
    """Gives its tensor away in `to`, so that the inputs of each conversion are freed as it ends."""

    _tensors: dict[str, torch.Tensor]
    _name: str
    _checkpoint: Checkpoint
    _follows_device_map: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tensors.get(self._name), name)  # Quantisers ask for dtype and shape.

    def __getitem__(self, _: object) -> Self:
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor = self._tensors.pop(self._name)
        if not self._follows_device_map or str(tensor.device) in (str(device), f"cuda:{device}"):
            device = None
        if device is None and dtype in (None, tensor.dtype):
            return tensor
        return self._checkpoint.move(tensor, device, dtype)


def _choose(
    builder: ModelBuilder, info: Inspection, has_transform: bool, strict: bool
) -> tuple[list[Read], list[str]]:
    """What to read, and the names that the model has no place for."""
    # As in transformers, the dtype is the caller's, the config's, or else the first tensor's. It
    # sees a pickle's tensors in their order, and a safetensors file's by name.
    floats = [tensor for tensor in info.tensors.values() if tensor.dtype in _FLOATS]
    if not info.format.startswith("torch"):
        floats.sort(key=lambda tensor: (tensor.file, tensor.name))
    first = floats[0].dtype if floats else torch.float32
    builder.dtype = builder.dtype or builder.config.dtype or first
    devices = {}
    # Under a `device_map`, a transform and a quantiser that runs during the load get host tensors.
    needs_host = has_transform or builder.arguments.get("quantization_config")
    if builder.has_device_map and not needs_host and torch.cuda.is_available():
        devices = {name: _read_device(it) for name, it in builder.resolve_device_map().items()}
    if not builder.quantised:
        return _dry_run(builder, info, devices, strict)
    # The quantiser needs real values, and knows which of them to cast.
    places = set(devices.values())
    device = places.pop() if len(places) == 1 else None
    return [Read(name, device=device) for name in info.tensors], []


def _read_device(place: Any) -> str:
    """Where to read a weight that a `device_map` puts in `place`: its GPU, or else the host."""
    if not isinstance(place, int) and not str(place).startswith("cuda"):
        return "cpu"
    index = torch.device(place).index
    return f"cuda:{torch.cuda.current_device() if index is None else index}"


def _dry_run(
    builder: ModelBuilder, info: Inspection, devices: Mapping[str, str], strict: bool
) -> tuple[list[Read], list[str]]:
    """Have transformers load the headers alone, to learn which tensors it wants and as what."""
    probes = {name: _Probe(stored) for name, stored in info.tensors.items()}
    model, report = builder.dry_run(probes, devices)
    _require_complete(file := info.files[0], model, report, strict)
    originals = {name: stored.tied_to or name for name, stored in info.tensors.items()}
    ties = getattr(model, "all_tied_weights_keys", {})
    reads = []
    for name, probe in probes.items():
        # A tie that the file has too is read, and transformed, under one name.
        if probe.dtype is None or originals[name] == originals.get(ties.get(name, "")):
            continue
        stored = probe.stored.dtype
        if probe.dtype in _FLOATS and stored not in (*_FLOATS, *_NEVER_QUANTISED):
            raise FormatError(
                f"{file} stores {name!r} as {stored}, but its config.json names no quantisation "
                "that transformers knows; fetch the config that belongs to these weights"
            )
        # Any other conversion is left to transformers, which then needs the stored values.
        dtype = probe.dtype if probe.dtype in _FLOATS else stored
        reads.append(Read(name, dtype=dtype if stored in _FLOATS else None, device=probe.device))
    return reads, sorted(report["unexpected_keys"])


def _keep_floats(transform: Callable[..., Any], name: str, tensor: torch.Tensor) -> Any:
    was_float, result = tensor.dtype in _FLOATS, transform(name, tensor)
    if was_float and type(result) is torch.Tensor and result.dtype not in _FLOATS:
        raise OptionError(
            f"transform returned {str(result.dtype).removeprefix('torch.')} for {quote(name)}, "
            "which transformers would cast back without its scale; return a tensor subclass"
        )
    return result


def _require_complete(file: str, model: object, report: dict[str, Any], strict: bool) -> None:
    mismatched = sorted(report["mismatched_keys"])
    misshapen = [f"{name} is {list(found)}, not {list(own)}" for name, found, own in mismatched]
    faults = {"misshapen": misshapen, "missing": sorted(report["missing_keys"]) if strict else []}
    if found := [f"{len(each)} {kind}: {quote_all(each)}" for kind, each in faults.items() if each]:
        fix = "check that config.json belongs to these weights"
        if not misshapen:
            fix += ", or pass strict=False to start the missing ones at random"
        raise FormatError(f"{file} does not fit {type(model).__name__}: {'; '.join(found)}; {fix}")
