"""Copying out of parcels into this rank's tensors, and handing those out as they complete."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from streamer.devices import Device
from streamer.devices.copies import Pair, bytes_reached, copied_as
from streamer.formats.index import TensorEntry
from streamer.planning.blocks import lay_out
from streamer.planning.partition import Segment, Span, span_before
from streamer.planning.pieces import Lattice, Scattered, lattice_of, within
from streamer.planning.selection import Target
from streamer.runtime.job import Job
from streamer.sources.base import Source

from .allocation import Memory, allocate_blocks
from .executor import Receive
from .pool import Pool
from .tracker import fresh_bytes


class _Pick(NamedTuple):
    """What one storage takes from a file. The lattice starts at its place in its allocation."""

    block: int
    allocation: int
    lattice: Lattice
    stored: torch.dtype
    final: torch.dtype


class Assembly:
    """Used by one thread, though any may release a block."""

    def __init__(self, job: Job, targets: Sequence[Target], receive: Receive, slabs: bool) -> None:
        self._job = job
        self._receive = receive
        finals, self._originals = _as_loaded(targets)
        self.blocks = lay_out(finals, slabs=slabs)
        self._picks: defaultdict[int, list[_Pick]] = defaultdict(list)
        self._spans: Sequence[Span] = ()
        self._due: Counter[int] = Counter()
        self._memory: dict[int, Memory] = {}
        self._unconsumed = 0
        self._room = threading.Condition()

    def expect(self, spans: Sequence[Span], numbers: Mapping[Source, int]) -> None:
        """Note which storages draw on each of the spans that the parcels will carry."""
        self._spans = spans
        for number, block in enumerate(self.blocks):
            storages = {slot.start: slot for slot in block.slots if slot.nbytes}.values()
            for place, (entry, dtype, start, _) in enumerate(storages):
                allocation, start = (place, 0) if block.starts else (0, start)
                original = self._originals[entry.offset]
                lattice = lattice_of(original, dtype.itemsize)._replace(start=start)
                kinds = copied_as(entry.dtype, dtype)
                source = numbers[entry.source]
                first = span_before(spans, source, lattice.offset + 1)
                for span in range(first, span_before(spans, source, lattice.stop) + 1):
                    self._picks[span].append(_Pick(number, allocation, lattice, *kinds))
                self._due[number] += lattice.elements
                self._job.meter.total_bytes += lattice.elements * lattice.itemsize
            self._job.meter.total_tensors += len(block.slots)

    def unpack(self, parcel: Sequence[Segment], data: torch.Tensor, pool: Pool) -> None:
        """Once this returns, `data` may be overwritten. `pool` is for taking it to a GPU."""
        wanted: defaultdict[Device, list[tuple[_Pick, Lattice]]] = defaultdict(list)
        counts: Counter[int] = Counter()
        nbytes = 0
        for source, start, stop, position in parcel:
            for pick in self._picks[span_before(self._spans, source, stop)]:
                for part in within(pick.lattice, start, stop):
                    in_data = part._replace(offset=position + part.offset - start)
                    wanted[self.blocks[pick.block].device].append((pick, in_data))
                    counts[pick.block] += part.elements
                    nbytes += part.elements * part.itemsize
        self._allocate(counts)
        for device, parts in wanted.items():
            with device.copying():
                near = _moved(data, device, pool)
                device.copy([self._pair(pick, part, near) for pick, part in parts])
        self._job.meter.completed.add(nbytes)
        self._due.subtract(counts)
        for number in counts:
            if not self._due[number]:
                self._hand_out(number)

    def finish(self) -> None:
        assert not any(self._due.values()), "the parcels did not cover every tensor exactly"
        for number in range(len(self.blocks)):
            if number not in self._due:  # Nothing but empty tensors.
                self._hand_out(number)

    def wait_for_consumer(self, limit: int) -> None:
        """Wait until it holds less than `limit` bytes that it has not released."""
        with self._job.on_cancel(partial(self._release, 0)), self._room:
            while self._unconsumed >= limit:
                self._job.raise_if_cancelled()
                self._room.wait()

    def discard(self) -> None:
        self._memory.clear()

    def _allocate(self, numbers: Iterable[int]) -> None:
        new = [number for number in numbers if number not in self._memory]
        memories = allocate_blocks([self.blocks[number] for number in new])
        self._memory.update(zip(new, memories, strict=True))

    def _pair(self, pick: _Pick, part: Lattice, data: torch.Tensor) -> Pair:
        sizes, strides, steps = zip(*part.axes or [(1, 0, 0)], strict=True)
        memory = bytes_reached(self._memory[pick.block][pick.allocation])
        into = _strided(memory, part.start, pick.final, sizes, steps)
        return into, _strided(data, part.offset, pick.stored, sizes, strides)

    def _hand_out(self, number: int) -> None:
        block = self.blocks[number]
        self._allocate([number])
        with self._room:
            self._unconsumed += fresh_bytes(block)
        self._receive(block, self._memory.pop(number), partial(self._release, fresh_bytes(block)))
        self._job.meter.tensors.add(len(block.slots))

    def _release(self, nbytes: int) -> None:
        with self._room:
            self._unconsumed -= nbytes
            self._room.notify_all()


def _as_loaded(targets: Sequence[Target]) -> tuple[list[Target], list[TensorEntry]]:
    """The targets as they will lie in memory. Each one's offset is the number of its original.

    So two share memory only if they take the same elements, which a true offset would not tell.
    """
    numbers: dict[object, int] = {}
    originals: list[TensorEntry] = []
    finals = []
    for target in sorted(targets, key=lambda target: target.entry.offset):
        entry = original = target.entry
        key: object = (entry.source, entry.offset, entry.nbytes, entry.dtype)
        if isinstance(entry, Scattered):
            key = (key, entry.shape, entry.view)
            entry = TensorEntry(*entry[:5], math.prod(entry.shape) * entry.dtype.itemsize)
        if key not in numbers:
            numbers[key] = len(originals)
            originals.append(original)
        finals.append(target._replace(entry=entry._replace(offset=numbers[key])))
    return finals, originals


def _strided(
    memory: torch.Tensor,
    start: int,
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    """Elements of some bytes, with `start` and `strides` counted in bytes."""
    itemsize = dtype.itemsize
    extent = sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True)) + itemsize
    flat = memory[start : start + extent].view(dtype)
    return flat.as_strided(sizes, [stride // itemsize for stride in strides])


def _moved(data: torch.Tensor, device: Device, pool: Pool) -> torch.Tensor:
    """A parcel where `device` can pick from it: moved whole, in place of a copy for each piece."""
    if device.is_host:
        return data.cpu()
    if str(data.device) == device.name:
        return data
    near = device.scratch(len(data))
    if data.is_cuda:
        return near.copy_(data)
    pool.upload(near, data)
    return near
