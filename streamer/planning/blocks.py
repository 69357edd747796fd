"""Pure: laying tensors out in blocks, the units in which memory is allocated and handed out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter, itemgetter, lt
from typing import TYPE_CHECKING, NamedTuple

from streamer.devices import Device
from streamer.devices.memory import Memory
from streamer.dtypes import UINT8, DType
from streamer.formats.index import TensorEntry
from streamer.regions import Placed
from streamer.sources.base import Source
from streamer.units import MiB, batches

from .selection import Target

if TYPE_CHECKING:
    import torch

SLAB_BYTES = 16 * MiB
_SMALL_BYTES = 4 * MiB  # Below this, a tensor on its own would get hardly any huge pages.
_NBYTES = attrgetter("nbytes")
_SOURCE = attrgetter("entry.source")
_STORAGE = itemgetter(2, 3)
_OFFSET = attrgetter("entry.offset")


class Slot(NamedTuple):
    """A tensor's storage within its block. Tensors that share a storage have the same `start`."""

    entry: TensorEntry
    dtype: DType
    start: int
    nbytes: int


@dataclass
class Block:
    """One large storage, or small ones that are filled and handed out together.

    Small storages share a slab on the host. On a GPU each is an allocation of its own, since torch
    can neither send a part of an allocation to another process nor record a stream for one.
    """

    device: Device
    nbytes: int = 0
    slots: list[Slot] = field(default_factory=list)
    starts: list[int] | None = None
    """Where each allocation starts, as if they lay end to end. `None` if the block is just one."""
    into: "dict[int, torch.Tensor]" = field(default_factory=dict)
    """The caller's tensors that are filled in place of allocations, by their starts."""
    has_views: bool = False
    stored_bytes: int = 0
    """The bytes that fill it, counted as the source stores them."""
    start: int = 0
    """Where it lies in its destination's memory, if the destination has its own."""
    gathered: bool = False
    """It is filled by way of the plan's route."""
    mapping: Memory | None = None
    """The whole of a source, in which the slots lie where they are stored."""

    @property
    def is_read(self) -> bool:
        return not self.gathered and self.mapping is None

    @property
    def fresh_bytes(self) -> int:
        """The memory that it adds, which the caller's own tensors do not."""
        return self.nbytes - sum(map(_NBYTES, self.into.values()))

    @property
    def is_plain(self) -> bool:
        """It is several tensors, each the whole of an allocation, as most small ones are."""
        return 1 < len(self.starts or ()) == len(self.slots) and not self.has_views

    def placed(self) -> Iterator[Placed]:
        """One at a time, since many small records that pile up set off the garbage collector."""
        base = self.start
        return (
            (entry.name, dtype, entry.shape, base + start, nbytes, entry.view)
            for entry, dtype, start, nbytes in self.slots
        )


def raw_block(device: Device, ranges: Iterable[tuple[Source, int, int, int]]) -> Block:
    """A block of plain bytes. Each range is a source, an offset, a length and a start, in order."""
    slots = [
        Slot(TensorEntry("", UINT8, (nbytes,), source, offset, nbytes), UINT8, start, nbytes)
        for source, offset, nbytes, start in ranges
    ]
    stored_bytes = sum(map(_NBYTES, slots))
    return Block(device, slots[-1].start + slots[-1].nbytes, slots, stored_bytes=stored_bytes)


def lay_out(
    targets: Sequence[Target], *, slabs: bool = True, gpu_slabs: bool = False
) -> list[Block]:
    """Blocks in the order in which their bytes are read."""
    blocks: list[Block] = []
    block: Block | None = None
    last: Target | None = None
    last_offset, in_slab = -1, False
    for target in _in_file_order(targets):
        entry, dtype, device, into = target
        _, stored, _, _, offset, stored_bytes, view, _ = entry
        if offset == last_offset and block and last and _share(last, target):
            block.slots.append(block.slots[-1]._replace(entry=entry))
            continue
        last, last_offset = target, offset
        nbytes = stored_bytes
        if dtype is not stored:
            nbytes = nbytes // stored.itemsize * dtype.itemsize
        apart = not (device.is_host or gpu_slabs)
        small = nbytes < _SMALL_BYTES and (apart or (slabs and into is None))
        start = block.nbytes if block else 0
        if not apart:
            start += -start % device.alignment
        fits = small and in_slab and start + nbytes <= SLAB_BYTES
        if block is None or not fits or block.device is not device:
            blocks.append(block := Block(device, starts=[] if apart else None))
            start, in_slab = 0, small
        if block.starts is not None and nbytes:
            block.starts.append(start)
            block.has_views |= view is not None
        if into is not None:
            block.into[start] = into
        # Skip the named tuple's constructor, which would take a third of this loop's time.
        block.slots.append(tuple.__new__(Slot, (entry, dtype, start, nbytes)))
        block.nbytes = start + nbytes
        block.stored_bytes += stored_bytes
    return blocks


def lay_out_mapped(
    targets: Sequence[Target], mappings: Mapping[Source, Memory], *, slabs: bool
) -> tuple[list[Block], list[Target]]:
    """Blocks of the targets that can be used where they lie, and the other targets.

    With `slabs`, a source is one block. Without, a block is one host tensor or a few GPU ones.
    """
    places = {source: "cpu" if source.gpu is None else f"cuda:{source.gpu}" for source in mappings}
    slots: defaultdict[tuple[Source, Device], list[Slot]] = defaultdict(list)
    rest = []
    for target in targets:
        entry, dtype, device, into = target
        _, stored, _, source, offset, nbytes, _, pieces = entry
        usable = dtype is stored and into is None and not pieces and not offset % dtype.itemsize
        if usable and places.get(source) == device.name:
            slots[source, device].append(tuple.__new__(Slot, (entry, dtype, offset, nbytes)))
        else:
            rest.append(target)
    blocks = []
    for (source, device), found in slots.items():
        found.sort(key=_STORAGE)
        limit = 0 if device.is_host else SLAB_BYTES
        for group in [found] if slabs else batches(found, _NBYTES, limit):
            nbytes = sum(nbytes for _, nbytes in set(map(_STORAGE, group)))
            blocks.append(
                Block(device, nbytes, group, stored_bytes=nbytes, mapping=mappings[source])
            )
    return blocks, rest


def _in_file_order(targets: Sequence[Target]) -> list[Target]:
    ordered: list[Target] = []
    by_source: defaultdict[Source, list[Target]] = defaultdict(list)
    for source, run in groupby(targets, _SOURCE):
        by_source[source] += run
    for group in by_source.values():
        offsets = list(map(_OFFSET, group))
        ordered += group if all(map(lt, offsets, offsets[1:])) else sorted(group, key=_position)
    return ordered


def _position(target: Target) -> tuple[object, ...]:
    """A key that makes neighbours of the tensors that can share a storage."""
    entry = target.entry
    pieces = [(at, piece.offset, piece.shape, piece.view or ()) for at, piece in entry.pieces]
    return entry.offset, entry.nbytes, entry.dtype.name, pieces


def _share(first: Target, second: Target) -> bool:
    a, b = first.entry, second.entry
    return (
        (a.source, a.nbytes, a.dtype, a.pieces) == (b.source, b.nbytes, b.dtype, b.pieces)
        and first.dtype is second.dtype
        and first.device is second.device
        and first.into is None
        and second.into is None
    )
