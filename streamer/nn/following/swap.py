"""Putting a staged version into a module. `prepare` does all that can fail, and `apply` copies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import is_, methodcaller
from typing import Any

import torch
from torch import nn

from streamer.devices import HOST
from streamer.devices.copies import Pair, copy_all
from streamer.devices.cuda import synchronize
from streamer.devices.tensors import BITS, Batch, is_plain, row_major_bits, to_torch
from streamer.devices.writable import Writable
from streamer.dtypes import after_cast, from_torch
from streamer.errors import FormatError, OptionError, quote
from streamer.formats.index import TensorEntry
from streamer.formats.pieces import narrow, trimmed
from streamer.loading import pipeline
from streamer.loading.delivery import Consumer, chosen_by_options
from streamer.loading.options import Options
from streamer.planning.selection import Target
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job
from streamer.transfer.destination import Release

from ..hooks import run_post_hooks, with_loading_code
from ..matching import Match, Matcher, Rename, Report, Slot, replace_each
from ..state import DeviceMap, Weight, place, state_of
from .feeds import Staged


@dataclass(frozen=True)
class Rules:
    """The arguments that `follow` shares with `load_into`."""

    strict: bool
    optional: Sequence[str]
    rename: Rename | None
    device_map: DeviceMap
    moves: bool
    """A device was given."""
    options: Options


@dataclass(eq=False)
class Swap:
    """One version, ready to go into what `holder` saw."""

    staged: Staged
    holder: "Holder"
    values: dict[str, Any] = field(default_factory=dict)
    """What a dict is to hold, or a module's extra state."""
    destinations: list[torch.Tensor] = field(default_factory=list)
    sources: list[torch.Tensor] = field(default_factory=list)
    """The copies on the host, each between two tensors of one dtype."""
    uploads: list[Target] = field(default_factory=list)
    strided: dict[str, torch.Tensor] = field(default_factory=dict)
    """Where the uploads go that the transfer cannot put in place itself."""
    defaults: list[Pair] = field(default_factory=list)
    remaps: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    replacements: list[tuple[Weight, torch.Tensor]] = field(default_factory=list)
    written: list[torch.Tensor] = field(default_factory=list)
    gpus: set[torch.device] = field(default_factory=set)
    report: Report = field(default_factory=lambda: Report([], []))
    resurvey: bool = False
    """It changes which memory the module owns."""
    outgoing: list[object] = field(default_factory=list)
    """The old version's tensors, kept so that they are not freed within the pause."""


class Holder:
    """A dict that follows. Only `prepare` may be called from another thread than the caller's."""

    gpu: torch.device | None = None
    """Set if every weight is to lie on this GPU, and none has memory of its own."""

    def __init__(self, target: Any, rules: Rules) -> None:
        self._target, self._rules = target, rules

    def current(self) -> "Holder":
        """This, or a new one if the module's tensors are no longer those that this one saw."""
        return self

    def prepare(self, staged: Staged) -> Swap:
        chosen = chosen_by_options(staged.index, self._rules.options)
        values = {e.name: staged.tensors[e.name].to(to_torch(dtype)) for e, dtype, _, _ in chosen}
        return Swap(staged, self, values)

    def apply(self, swap: Swap) -> None:
        """Doing it twice, or again after a part of it, is the same as doing it once."""
        swap.outgoing += self._target.values()
        self._target.update(swap.values)
        for name in self._target.keys() - swap.values.keys():
            del self._target[name]

    def announce(self, swap: Swap) -> None:
        """Run the module's own code for after a load."""


class ModuleHolder(Holder):
    """A module's weights, as they were when this was made."""

    def __init__(self, module: nn.Module, rules: Rules) -> None:
        super().__init__(module, rules)
        options, writable = rules.options, Writable()
        weights, self._extra_state = state_of(module)
        place(module, weights, rules.device_map, options.device, rules.moves)
        self._weights = [weight for weight in weights if weight.names]
        for weight in self._weights:
            _require_kept(weight, options)
        self._memory = {weight: writable.alias(weight.tensor) for weight in self._weights}
        self._hooked = with_loading_code(module)
        self._matcher = Matcher(
            *(module, weights, self._extra_state, self._hooked),
            *(rules.rename, rules.strict, rules.optional, options),
        )
        self._matched: tuple[object, Match, Report] | None = None
        self._tables = [
            t for m in module.modules() for t in (m._parameters, m._buffers, m._modules)
        ]
        self._members = list(self._present())
        self._tensors = [it for weight in self._weights for it in _objects_of(weight)]
        self._addresses = self._placed()
        devices = {weight.device.name for weight in self._weights}
        sized = [memory for weight, memory in self._memory.items() if weight.tensor.numel()]
        whole = not any(weight.shard for weight in weights)
        if len(devices) == 1 and "cpu" not in devices and whole and all(it is None for it in sized):
            self.gpu = torch.device(devices.pop())

    def current(self) -> Holder:
        if self._is_current():
            return self
        new = ModuleHolder(self._target, self._rules)
        return self if self._is_current() else new  # Making it has FSDP put its shards back.

    def prepare(self, staged: Staged) -> Swap:
        found, report = self._match(staged)
        swap, mapped = Swap(staged, self, report=report), set[int]()
        entries = {entry.name: entry for entry in staged.index.entries}
        for weight in self._weights:
            # The matcher renames a stored tensor that the module's code gives to a second weight.
            stored = {
                name: found.named[name].entry.name.removesuffix(f" (as {name})")
                for name in weight.names
                if name in found.named
            }
            if stored:
                _require_equal(staged, stored)
                name = next(iter(stored.values()))
                self._add(swap, weight, staged.tensors[name], entries[name], mapped)
            elif weight in found.defaults:
                self._add(swap, weight, found.defaults[weight], None, mapped)
        swap.values = replace_each(
            Slot, lambda slot: staged.tensors[slot.target.entry.name].clone(), found.extra_state
        )
        return swap

    def apply(self, swap: Swap) -> None:
        for gpu in swap.gpus:  # A request on any stream may still be reading the old version.
            torch.cuda.synchronize(gpu)
        for name, state in swap.values.items():
            self._extra_state[name].set_extra_state(state)
        if swap.uploads:
            _upload(swap, self._rules.options)
        if swap.destinations:
            torch._foreach_copy_(swap.destinations, swap.sources)
        copy_all(swap.defaults)
        synchronize(destination for destination, _ in swap.defaults)
        for held, new in swap.remaps:
            swap.outgoing.append(held.data)
            held.data = new
        with torch.inference_mode(False):
            for weight, new in swap.replacements:
                swap.outgoing.append(weight.tensor)
                weight.replace(new)
        torch.autograd.graph.increment_version(swap.written)  # So that autograd notices.
        if swap.remaps and not swap.resurvey:
            self._addresses = self._placed()

    def announce(self, swap: Swap) -> None:
        run_post_hooks(self._hooked, Report(*map(list, swap.report)))

    def _is_current(self) -> bool:
        members = list(self._present())
        same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return same and self._placed() == self._addresses

    def _present(self) -> Iterable[object]:
        return chain.from_iterable(map(methodcaller("values"), self._tables))

    def _placed(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self._tensors))

    def _match(self, staged: Staged) -> tuple[Match, Report]:
        """Match only when the layout changes, since it runs code of a module that is in use."""
        layout = [entry[:3] for entry in staged.index.entries]
        if self._matched is None or self._matched[0] != layout:
            found, listed, _ = self._matcher.match(staged.headers())
            self._matched = layout, found, listed
        return self._matched[1:]

    def _add(
        self,
        swap: Swap,
        weight: Weight,
        value: torch.Tensor,
        entry: TensorEntry | None,
        mapped: set[int],
    ) -> None:
        """`entry` is `None` for a value of the module's own. `mapped` has the addresses in use."""
        held, memory, shard = weight.tensor, self._memory[weight], weight.shard
        dtype = to_torch(after_cast(from_torch(held.dtype), self._rules.options.spec.dtype))
        if value.shape != weight.whole.shape:  # A scalar, stored with one dimension.
            value, entry = value.reshape(()), entry and trimmed(entry)._replace(shape=())
        if shard:
            value = value[tuple(slice(it.start, it.start + len(it)) for it in shard.box)]
            entry = entry and narrow(entry, shard.box)
        swap.written.append(weight.whole)
        if memory is None:
            fits = (str(value.device), value.dtype) == (weight.device.name, dtype)
            fits = fits and value.is_contiguous() and value.data_ptr() not in mapped
            if fits and swap.staged.is_attached and entry is not None:
                mapped.add(value.data_ptr())
                return _put(swap, weight, value.data)  # Not a view, as a scalar is.
            memory = torch.empty(value.shape, dtype=dtype, device=weight.device.name)
            _put(swap, weight, memory)
            swap.resurvey = True
        if not memory.numel():
            return
        if memory.is_cpu:
            bits = BITS[dtype.itemsize]
            swap.destinations.append(memory.view(bits))
            swap.sources.append(value.to(HOST.name, dtype).view(bits))
            return
        swap.gpus.add(memory.device)
        if entry is None:
            return swap.defaults.append((memory, value))
        entry = entry._replace(name=weight.names[0])
        direct = memory.is_contiguous() and entry.view is None
        if not direct:
            swap.strided[entry.name] = memory
        into = memory if direct else None
        swap.uploads.append(Target(entry, from_torch(dtype), weight.device, into))


def _put(swap: Swap, weight: Weight, new: torch.Tensor) -> None:
    """Have the weight use this memory, and stay the same object where torch allows that."""
    # A view would go on holding its base, and so the old version.
    if weight.tensor.is_meta or weight.shard or weight.tensor._base is not None:
        swap.replacements.append((weight, new))
        swap.resurvey = True
        return
    for held in _objects_of(weight):
        # An inference tensor has no version counter, so its data must be of that kind too.
        with torch.inference_mode(held.is_inference()):
            storage, offset = new.untyped_storage(), int(new.storage_offset())
            swap.remaps.append(
                (held, new.new_empty(0).set_(storage, offset, new.shape, new.stride()))
            )


def _objects_of(weight: Weight) -> list[torch.Tensor]:
    """Tied names may each have a `Parameter` object of their own."""
    if weight.shard or len(weight.owners) == 1:
        return [weight.tensor]
    return list({id(it): it for it in (getattr(*at) for at in weight.owners.values())}.values())


def _upload(swap: Swap, options: Options) -> None:
    def deliver(batch: Batch, release: Release) -> None:
        pairs = [(swap.strided[name], it) for name, it in batch if name in swap.strided]
        copy_all(pairs)
        synchronize(destination for destination, _ in pairs)
        release()

    async def opened(_: Job) -> Any:
        return swap.staged.index

    consumer = Consumer(deliver, lambda *_: swap.uploads, streaming=bool(swap.strided))
    # No deadline, since a swap that has begun must end.
    options = replace(options, config=replace(options.config, deadline=None), via=None)
    run_blocking(pipeline.run(opened, options, consumer))


def _require_kept(weight: Weight, options: Options) -> None:
    tensor, name = weight.tensor, quote(weight.names[0])
    if nn.parameter.is_lazy(tensor):
        raise OptionError(f"{name} is lazy; call the module once before you follow")
    if not is_plain(tensor):
        raise OptionError(
            f"the module's {name} is a {type(tensor).__name__} with layout {tensor.layout}, which "
            "plain values cannot fill; follow with a dict, and convert what it is given"
        )
    dtype = from_torch(tensor.dtype)
    moved = str(tensor.device) != weight.device.name
    if not tensor.is_meta and (moved or after_cast(dtype, options.spec.dtype) is not dtype):
        raise OptionError(
            f"{name} is {dtype.name} on {tensor.device}, and keeps its memory while it follows; "
            "call module.to() first, or leave out dtype, device and device_map"
        )


def _require_equal(staged: Staged, stored: Mapping[str, str]) -> None:
    """`stored` gives the version's name for each of a tied weight's names."""
    (first, one), *others = ((name, staged.tensors[it]) for name, it in stored.items())
    for name, other in others:
        if not torch.equal(row_major_bits(one), row_major_bits(other.to(one.dtype))):
            raise FormatError(
                f"{staged.index.files[0].name} has different values for {quote(first)} and "
                f"{quote(name)}, which the module ties; untie them, or leave one out with exclude="
            )
