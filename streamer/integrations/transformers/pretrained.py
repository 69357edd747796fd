"""A ready transformers model from any source."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch

from streamer.api.model_folders import model_folder
from streamer.arguments import SourceArgument, parse_source
from streamer.devices import Device, cuda
from streamer.devices.caller import Caller
from streamer.dtypes import CASTABLE, dtype_name
from streamer.errors import FormatError, OptionError, StreamerWarning, quote, quote_all
from streamer.formats.index import Index, TensorEntry
from streamer.loading import pipeline
from streamer.loading.delivery import Batch
from streamer.loading.options import LoadArguments, Options, parse_options
from streamer.planning.selection import Target, targets_for
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job

from .builder import Planned, Recipe, read_recipe, refuse_foreign
from .device_maps import Uploader, open_devices

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NEVER_QUANTISED = (torch.bool, torch.int64)  # Masks and counters.
_Move = Callable[[torch.Tensor, Any], torch.Tensor]


def from_pretrained(
    source: SourceArgument, *, model_class: type | None = None, strict: bool = True, **options: Any
) -> "PreTrainedModel":
    """Load a transformers model, in evaluation mode. Nothing from the source is executed.

    Args:
        model_class: a model class or an `Auto` class. By default, the one that the config names.
        strict: refuse a checkpoint that lacks weights, which transformers would make up at random.
        options: those of `load`. Any others go to transformers, such as `attn_implementation`.
    """
    ours = {
        name: options.pop(name) for name in list(options) if name in LoadArguments.__annotations__
    }
    if ours.get("dtype") == "auto":
        del ours["dtype"]
    if ours.get("shard") is not None:
        raise OptionError("from_pretrained builds whole models; use load_into with shard=")
    if "device" in ours and options.get("device_map") is not None:
        raise OptionError("from_pretrained takes device or device_map, not both")
    refuse_foreign(options)
    sources, asked = parse_source(source), parse_options(cast(LoadArguments, ours))
    with pipeline.preparing(asked):
        folder = model_folder(sources, config=asked.config)
        recipe = read_recipe(folder, model_class, asked, options)
    if asked.transform and not recipe.quantised:
        asked = replace(asked, transform=_keeping_floats(asked.transform))
    arrived: dict[str, torch.Tensor] = {}
    file, unused = "", list[str]()

    def choose(index: Index, options: Options) -> list[Target]:
        nonlocal file, unused
        file, targets = index.files[0].name, targets_for(index, options)
        recipe.settle_dtype(entry.dtype for entry in _as_transformers_reads(index))
        devices = _devices_for(recipe, options)
        if recipe.quantised:  # Its quantiser needs real values, and knows which to cast.
            places = set(devices.values())
            device = places.pop() if len(places) == 1 else options.device
            return [target._replace(dtype=target.entry.dtype, device=device) for target in targets]
        targets, unused = _rehearse(file, recipe, targets, devices, strict=strict)
        casts = {target.dtype for target in targets} & CASTABLE
        if index.format == "resident" and options.dtype and casts - {options.dtype}:
            raise _CastTooEarly
        return targets

    def keep(batch: Batch, release: Callable[[], None]) -> None:
        arrived.update(batch)
        release()

    def load(options: Options) -> None:
        # transformers drops what it converts or quantises, and a norm would keep its whole slab.
        run_blocking(pipeline.run(sources, options, keep, slabs=False, choose=choose))

    uncast = replace(asked, dtype=None)
    try:
        try:
            # A daemon would narrow a quantised checkpoint's scales.
            load(uncast if recipe.quantised else asked)
        except _CastTooEarly:
            load(uncast)
        with closing(Job(asked.config)) as job:
            move = Uploader(job, arrived.values()).move if recipe.places else None
            state = {name: _Arrived(arrived, name, asked.caller, move) for name in arrived}
            model, info = recipe.build(state)
    finally:
        arrived.clear()
    _require_complete(file, model, info, strict=strict)
    _warn_of_what_was_left(file, recipe, unused)
    if not asked.device.is_host:
        torch.nn.Module.to(model, asked.device.name)  # The buffers that transformers computes.
    return model


class _CastTooEarly(Exception):
    """The daemon narrowed layers that the model keeps in float32, and so lost their low bits."""


class _Wanted:
    """Stands in for a tensor that has not been read, and learns what transformers wants of it.

    transformers indexes each value of a state dict with `[...]`, as it does a lazy slice of a
    safetensors file, and then calls `to`.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.dtype: torch.dtype | None = None

    def __getitem__(self, _: object) -> "_Wanted":
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        self.dtype = dtype or self.target.entry.dtype
        if isinstance(device, Planned):
            self.target = self.target._replace(device=device.device)
        return torch.empty(self.target.entry.shape, dtype=self.dtype, device="meta")


class _Arrived:
    """Gives its tensor away, so that the inputs of each conversion are freed as it ends."""

    def __init__(
        self, tensors: dict[str, torch.Tensor], name: str, caller: Caller, move: _Move | None
    ) -> None:
        self._tensors = tensors
        self._name = name
        self._caller = caller
        self._move = move

    def __getattr__(self, name: str) -> Any:
        # Quantisers look at its dtype and shape first.
        return getattr(self._tensors.get(self._name), name)

    def __getitem__(self, _: object) -> "_Arrived":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor = self._tensors.pop(self._name, None)
        assert tensor is not None, "transformers asked for a tensor twice"
        if dtype in (None, tensor.dtype) and (self._move is None or _lies_on(tensor, device)):
            return tensor
        # This is a thread of transformers', but the model is put together on the caller's.
        with self._caller.adopted():
            tensor = tensor.to(dtype or tensor.dtype)
            return self._move(tensor, device) if self._move else tensor


def _lies_on(tensor: torch.Tensor, device: Any) -> bool:
    return device is None or str(tensor.device) in (str(device), f"cuda:{device}")


def _devices_for(recipe: Recipe, options: Options) -> dict[str, Device]:
    """Where the `device_map` sends the weights. Empty if they are to arrive on the host first."""
    # Under a `device_map`, a transform and a quantiser that works on the way get host tensors.
    on_the_way = options.transform or recipe.arguments.get("quantization_config")
    if not recipe.places or on_the_way or not cuda.gpu_count():
        return {}
    with options.caller.adopted():
        return open_devices(recipe.settle_devices())


def _as_transformers_reads(index: Index) -> Sequence[TensorEntry]:
    """It sees a pickle's tensors in their order, and a safetensors file's by name."""
    if index.format.startswith("torch"):
        return index.entries
    return sorted(index.entries, key=lambda entry: (entry.source.name, entry.name))


def _keeping_floats(
    transform: Callable[[str, torch.Tensor], torch.Tensor],
) -> Callable[[str, torch.Tensor], torch.Tensor]:
    def checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
        was_float, result = tensor.dtype in CASTABLE, transform(name, tensor)
        if was_float and type(result) is torch.Tensor and result.dtype not in CASTABLE:
            raise OptionError(
                f"transform returned {dtype_name(result.dtype)} for {quote(name)}, which "
                "transformers would cast back without its scale; return a tensor subclass"
            )
        return result

    return checked


def _rehearse(
    file: str, recipe: Recipe, targets: list[Target], devices: dict[str, Device], *, strict: bool
) -> tuple[list[Target], list[str]]:
    """Have transformers load the index alone: what it wants and as what, and what surprises it."""
    wanted = {target.entry.name: _Wanted(target) for target in targets}
    model, info = recipe.rehearse(wanted, devices)
    _require_complete(file, model, info, strict=strict)
    places = {name: each.target.entry._replace(name="") for name, each in wanted.items()}
    ties = getattr(model, "all_tied_weights_keys", {})
    chosen = []
    for name, each in wanted.items():
        # A tie that the file has too is read, and transformed, under one name.
        if each.dtype is None or places[name] == places.get(ties.get(name, "")):
            continue
        stored = each.target.entry.dtype
        if each.dtype in CASTABLE and stored not in CASTABLE and stored not in _NEVER_QUANTISED:
            raise FormatError(
                f"{file} stores {name!r} as {stored}, but its config.json names no quantisation "
                "that transformers knows; fetch the config that belongs to these weights"
            )
        chosen.append(each.target._replace(dtype=each.dtype if stored in CASTABLE else stored))
    return chosen, sorted(info["unexpected_keys"])


def _warn_of_what_was_left(file: str, recipe: Recipe, unused: list[str]) -> None:
    """transformers would have named the one and applied the other, but it saw neither."""
    if unused:
        warnings.warn(
            f"{file} has {len(unused)} tensors that {recipe.model_class.__name__} has no place "
            f"for: {quote_all(unused, 5)}; unless they belong to another task's head, check that "
            "config.json belongs to these weights",
            StreamerWarning,
            stacklevel=3,
        )
    if (recipe.folder / "adapter_config.json").exists():
        warnings.warn(
            f"the PEFT adapter beside {file} is not applied; model.load_adapter does that",
            StreamerWarning,
            stacklevel=3,
        )


def _require_complete(file: str, model: object, info: dict[str, Any], *, strict: bool) -> None:
    misshapen = [f"{n} is {list(a)}, not {list(b)}" for n, a, b in sorted(info["mismatched_keys"])]
    faults = {"misshapen": misshapen, "missing": sorted(info["missing_keys"]) if strict else []}
    if found := [f"{len(each)} {kind}: {quote_all(each)}" for kind, each in faults.items() if each]:
        fix = "check that config.json belongs to these weights"
        if not misshapen:
            fix += ", or pass strict=False to start the missing ones at random"
        raise FormatError(f"{file} does not fit {type(model).__name__}: {'; '.join(found)}; {fix}")
