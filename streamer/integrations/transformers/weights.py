"""Reading just the weights that transformers wants, as it wants them, and handing them over."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch

from streamer import Checkpoint, Inspection, Read, TensorInfo
from streamer.errors import FormatError, quote_all

from ..request import FLOATS, Request, warn, warn_of_unused
from .builder import Built, MetaDevice, MisfitError, ModelBuilder
from .scales import is_scale, unapplied_scales, unscaled_weights

_NEVER_QUANTISED = (torch.bool, torch.int64)  # Masks and counters.
_OBSERVERS = ("transform", "progress", "group", "verify")


def load_model(request: Request, may_cast: bool = True) -> Any:
    dtype = request.options["dtype"]
    builder = ModelBuilder(request.folder, request.model_class, dtype, request.arguments)
    request.quantised = builder.quantised
    cast = dtype if may_cast and not builder.quantised else None  # A daemon would narrow scales.
    with request.open(dtype=cast) as checkpoint:
        info, file = checkpoint.info, checkpoint.info.files[0]
        _require_whole_model(builder, info)
        builder.dtype = builder.dtype or builder.config.dtype or _first_dtype(info)
        is_narrowed, built, unused = info.format == "resident" and cast, None, list[str]()
        if not is_narrowed and _may_skip_dry_run(builder, info, request):
            with suppress(MisfitError):
                built = _build(builder, checkpoint, list(map(Read, info.tensors)), exactly=True)
        if built is None:
            reads, unused = _choose(builder, info, request)
            if is_narrowed and {read.dtype for read in reads} - {cast, None}:
                # The daemon has cast layers that the model keeps in float32. Ask for them uncast.
                checkpoint.close()
                return load_model(request, may_cast=False)
            built = _build(builder, checkpoint, reads)
    model, report = built
    request.require_complete(file, model, report)
    if builder.quantised:
        missing = sorted(filter(is_scale, report["missing_keys"]))
        _refuse_scales(file, "lacks the scales", missing)
        held = model.state_dict().keys()
        unapplied = unapplied_scales(info.tensors, report["unexpected_keys"], held)
        _refuse_scales(file, "has scales that its quantization_config does not apply:", unapplied)
    # transformers would have warned of these two, but it saw neither.
    warn_of_unused(file, model, unused)
    if (request.folder / "adapter_config.json").exists():
        warn(f"the PEFT adapter beside {file} is not applied; model_class=peft.PeftModel does that")
    model.name_or_path = _FolderName(request.folder)
    origin = model.name_or_path.origin = request.origin
    # Model cards name this one, and trainers load a tokenizer from it.
    is_on_hub = "://" not in origin and not origin.startswith("/")
    model.config.name_or_path = origin if is_on_hub else str(request.folder)
    request.place(model)
    return model


def _may_skip_dry_run(builder: ModelBuilder, info: Inspection, request: Request) -> bool:
    """Whether mapping every tensor costs nothing, and nothing would notice if it is done twice."""
    options = request.options
    return (
        bool(options["mmap"] or options["via"])
        and str(options["device"]) in ("None", "cpu")
        and not (builder.quantised or builder.has_device_map or any(map(options.get, _OBSERVERS)))
        and builder.model_class.__name__ in (builder.config.architectures or ())
        and all(it.dtype == builder.dtype and not it.tied_to for it in info.tensors.values())
    )


def _build(
    builder: ModelBuilder, checkpoint: Checkpoint, reads: list[Read], *, exactly: bool = False
) -> Built:
    tensors = dict(zip((read.name for read in reads), checkpoint.read(reads), strict=True))
    try:
        state = {n: _Loaded(tensors, n, checkpoint, builder.has_device_map) for n in tensors}
        with builder.fitting_exactly() if exactly else nullcontext():
            return builder.build(state)
    finally:
        tensors.clear()  # So that a stored exception's traceback does not keep them alive.


class _FolderName(str):
    """A model's folder, which gives way to the source that it stands for when PEFT saves it.

    Programs load a tokenizer from `name_or_path`, so that is a local folder. But PEFT also takes
    it for an adapter's base, and the folder has no weights. PEFT saves a deep copy of its config.
    """

    origin: str

    def __deepcopy__(self, _: object) -> str:
        return self.origin

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (self.origin,)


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


def _first_dtype(info: Inspection) -> torch.dtype:
    """transformers sees a pickle's tensors in their order, and a safetensors file's by name."""
    floats = [tensor for tensor in info.tensors.values() if tensor.dtype in FLOATS]
    if not info.format.startswith("torch"):
        floats.sort(key=lambda tensor: (tensor.file, tensor.name))
    return floats[0].dtype if floats else torch.float32


def _choose(
    builder: ModelBuilder, info: Inspection, request: Request
) -> tuple[list[Read], list[str]]:
    """What to read, and the names that the model has no place for."""
    devices = {}
    # Under a `device_map`, a transform and a quantiser that runs during the load get host tensors.
    needs_host = request.options["transform"] or builder.arguments.get("quantization_config")
    if builder.has_device_map and not needs_host and torch.cuda.is_available():
        devices = {name: _read_device(it) for name, it in builder.resolve_device_map().items()}
    if not builder.quantised:
        return _dry_run(builder, info, devices, request)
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
    builder: ModelBuilder, info: Inspection, devices: Mapping[str, str], request: Request
) -> tuple[list[Read], list[str]]:
    """Have transformers load the headers alone, to learn which tensors it wants and as what."""
    probes = {name: _Probe(stored) for name, stored in info.tensors.items()}
    model, report = builder.dry_run(probes, devices)
    request.require_complete(file := info.files[0], model, report)
    originals = {name: stored.tied_to or name for name, stored in info.tensors.items()}
    ties = getattr(model, "all_tied_weights_keys", {})
    reads = []
    for name, probe in probes.items():
        # A tie that the file has too is read, and transformed, under one name.
        if probe.dtype is None or originals[name] == originals.get(ties.get(name, "")):
            continue
        stored = probe.stored.dtype
        if probe.dtype in FLOATS and stored not in (*FLOATS, *_NEVER_QUANTISED):
            raise FormatError(
                f"{file} stores {name!r} as {stored}, but its config.json names no quantisation "
                "that transformers knows; fetch the config that belongs to these weights"
            )
        # Any other conversion is left to transformers, which then needs the stored values.
        dtype = probe.dtype if probe.dtype in FLOATS else stored
        reads.append(Read(name, dtype=dtype if stored in FLOATS else None, device=probe.device))
    return reads, sorted(report["unexpected_keys"])


def _require_whole_model(builder: ModelBuilder, info: Inspection) -> None:
    """Refuse what `strict=False` must not excuse either."""
    file = info.files[0]
    # PEFT puts this before the name of each tensor that it saves.
    if info.tensors and all(name.startswith("base_model.model.") for name in info.tensors):
        raise FormatError(
            f"{file} was saved by PEFT, as a LoRA adapter is, and does not hold a plain model; "
            "fetch its adapter_config.json too"
        )
    if builder.quantised:
        _refuse_scales(file, "has no scale for", unscaled_weights(info.tensors))


def _refuse_scales(file: str, fault: str, names: list[str]) -> None:
    if names:
        raise FormatError(
            f"{file} {fault} {quote_all(names)}, and a quantised weight means nothing without its "
            "scale; fetch all the weights again, with the config.json that belongs to them"
        )
