"""Reading just the weights that transformers wants, as it wants them, and handing them over."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Self

import torch

import streamer
from streamer import Checkpoint, Inspection, Read, TensorInfo
from streamer.errors import (
    FormatError,
    IntegrityError,
    OptionError,
    StreamerWarning,
    quote,
    quote_all,
)

from .builder import MetaDevice, ModelBuilder, read_settings
from .scales import is_scale, unapplied_scales, unscaled_weights

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # What a load casts.
_NEVER_QUANTISED = (torch.bool, torch.int64)  # Masks and counters.


def load_model(
    builder: ModelBuilder | None,
    new_builder: Callable[[Any], ModelBuilder],
    options: dict[str, Any],
    optional: Sequence[str],
    attempts: int = 3,
) -> Any:
    """`options` are the arguments of `streamer.open`. `optional` matches what may be missing.

    `new_builder` takes a source or a checkpoint. With no `builder`, the latter gives the config.
    """

    def transform(name: str, tensor: torch.Tensor) -> Any:
        if builder and builder.quantised:
            return options["transform"](name, tensor)
        return _keep_floats(options["transform"], name, tensor)

    # Each read names its dtype, so this is only for a daemon, which would narrow the scales too.
    cast = options["dtype"] if builder and not builder.quantised else None
    has_transform = options["transform"] is not None
    reading = dict[str, Any](options, dtype=cast, transform=transform if has_transform else None)
    with streamer.open(**reading) as checkpoint:
        info, file = checkpoint.info, checkpoint.info.files[0]
        builder = builder or new_builder(checkpoint)
        # A config that is the same before and after the weights were pinned belongs to them.
        if builder.settings != read_settings(streamer.model_folder(checkpoint)):
            if attempts == 1 or options["group"] is not None:  # One rank cannot start again alone.
                raise IntegrityError(
                    f"the config beside {file} changed as it was being loaded; load it again"
                )
            checkpoint.close()
            builder = new_builder(options["source"])
            return load_model(builder, new_builder, options, optional, attempts - 1)
        _require_whole_model(builder, info)
        reads, unused = _choose(builder, info, has_transform, optional)
        if info.format == "resident" and cast and {read.dtype for read in reads} - {cast, None}:
            # The daemon has narrowed layers that the model keeps in float32. Ask for them uncast.
            checkpoint.close()
            return load_model(builder, new_builder, options | {"dtype": None}, optional)
        tensors = dict(zip((read.name for read in reads), checkpoint.read(reads), strict=True))
        try:
            state = {n: _Loaded(tensors, n, checkpoint, builder.has_device_map) for n in tensors}
            model, report = builder.build(state)
        finally:
            tensors.clear()  # So that a stored exception's traceback does not keep them alive.
    _require_complete(file, model, report, optional)
    if builder.quantised:
        missing = sorted(filter(is_scale, report["missing_keys"]))
        _refuse_scales(file, "lacks the scales", missing)
        held = model.state_dict().keys()
        unapplied = unapplied_scales(info.tensors, report["unexpected_keys"], held)
        _refuse_scales(file, "has scales that its quantization_config does not apply:", unapplied)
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
    builder: ModelBuilder, info: Inspection, has_transform: bool, optional: Sequence[str]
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
        return _dry_run(builder, info, devices, optional)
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
    builder: ModelBuilder, info: Inspection, devices: Mapping[str, str], optional: Sequence[str]
) -> tuple[list[Read], list[str]]:
    """Have transformers load the headers alone, to learn which tensors it wants and as what."""
    probes = {name: _Probe(stored) for name, stored in info.tensors.items()}
    model, report = builder.dry_run(probes, devices)
    _require_complete(file := info.files[0], model, report, optional)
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


def _require_whole_model(builder: ModelBuilder, info: Inspection) -> None:
    """Refuse what `strict=False` must not excuse either."""
    file = info.files[0]
    # PEFT puts this before the name of each tensor that it saves.
    if info.tensors and all(name.startswith("base_model.model.") for name in info.tensors):
        raise FormatError(
            f"{file} was saved by PEFT, as a LoRA adapter is, and does not hold a plain model; "
            "load its base model, and then call model.load_adapter"
        )
    if builder.quantised:
        _refuse_scales(file, "has no scale for", unscaled_weights(info.tensors))


def _refuse_scales(file: str, fault: str, names: list[str]) -> None:
    if names:
        raise FormatError(
            f"{file} {fault} {quote_all(names)}, and a quantised weight means nothing without its "
            "scale; fetch all the weights again, with the config.json that belongs to them"
        )


def _require_complete(
    file: str, model: object, report: dict[str, Any], optional: Sequence[str]
) -> None:
    mismatched = sorted(report["mismatched_keys"])
    misshapen = [f"{name} is {list(found)}, not {list(own)}" for name, found, own in mismatched]
    missing = [n for n in report["missing_keys"] if not any(fnmatchcase(n, it) for it in optional)]
    faults = {"misshapen": misshapen, "missing": sorted(missing)}
    if found := [f"{len(each)} {kind}: {quote_all(each)}" for kind, each in faults.items() if each]:
        fix = "check that config.json belongs to these weights"
        if not misshapen:
            fix += (
                ", or start the missing ones at random: some with optional=, all with strict=False"
            )
        raise FormatError(f"{file} does not fit {type(model).__name__}: {'; '.join(found)}; {fix}")
