"""Pure: laying tensors out in blocks, the units in which memory is allocated and handed out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, groupby, pairwise
from operator import attrgetter, itemgetter, lt, ne
from typing import TYPE_CHECKING, NamedTuple

from streamer.devices import HOST, Device
from streamer.devices.memory import Memory
from streamer.dtypes import UINT8, DType
from streamer.formats.index import TensorEntry
from streamer.regions import Placed
from streamer.sources.base import Source
from streamer.units import MiB, batches

from .columns import Columns
from .selection import Target

if TYPE_CHECKING:
    import torch

SLAB_BYTES = 16 * MiB
_SMALL_BYTES = 4 * MiB  # Below this, a tensor on its own would get hardly any huge pages.
_MAPPED_TENSORS = 256  # In a block, so that few pairs of a name and a tensor exist at once.
_NAME, _SHAPE, _VIEW = attrgetter("name"), attrgetter("shape"), attrgetter("view")
_SOURCE, _OFFSET, _NBYTES = attrgetter("source"), attrgetter("offset"), attrgetter("nbytes")
_SECOND = itemgetter(1)
_Fields = tuple[TensorEntry, DType, Device, object]  # Those of a `Target`.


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
    slots: Columns[Slot] = field(default_factory=lambda: Columns(Slot, [], [], [], []))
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
        entries, dtypes, starts, sizes = self.slots.columns
        names, shapes, views = map(_NAME, entries), map(_SHAPE, entries), map(_VIEW, entries)
        return zip(
            names, dtypes, shapes, map(self.start.__add__, starts), sizes, views, strict=True
        )


def raw_block(device: Device, ranges: Iterable[tuple[Source, int, int, int]]) -> Block:
    """A block of plain bytes. Each range is a source, an offset, a length and a start, in order."""
    slots = [
        Slot(TensorEntry("", UINT8, (nbytes,), source, offset, nbytes), UINT8, start, nbytes)
        for source, offset, nbytes, start in ranges
    ]
    stored_bytes = sum(map(_NBYTES, slots))
    nbytes = slots[-1].start + slots[-1].nbytes
    return Block(device, nbytes, Columns.of(Slot, slots), stored_bytes=stored_bytes)


def lay_out(
    targets: Sequence[Target], *, slabs: bool = True, gpu_slabs: bool = False
) -> list[Block]:
    """Blocks in the order in which their bytes are read."""
    blocks: list[Block] = []
    block: Block | None = None
    last: _Fields | None = None
    last_offset, in_slab = -1, False
    entries, dtypes, starts, sizes = Block(HOST).slots.columns
    for target in zip(*_in_file_order(Columns.of(Target, targets)).columns, strict=True):
        entry, dtype, device, into = target
        _, stored, _, _, offset, stored_bytes, view, _ = entry
        if offset == last_offset and last and _share(last, target):
            entries.append(entry)
            for column in (dtypes, starts, sizes):
                column.append(column[-1])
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
            entries, dtypes, starts, sizes = block.slots.columns
            start, in_slab = 0, small
        if block.starts is not None and nbytes:
            block.starts.append(start)
            block.has_views |= view is not None
        if into is not None:
            block.into[start] = into
        entries.append(entry)
        dtypes.append(dtype)
        starts.append(start)
        sizes.append(nbytes)
        block.nbytes = start + nbytes
        block.stored_bytes += stored_bytes
    return blocks


def lay_out_mapped(
    targets: Sequence[Target], mappings: Mapping[Source, Memory], *, slabs: bool
) -> tuple[list[Block], Sequence[Target]]:
    """Blocks of the targets that can be used where they lie, and the other targets.

    Without `slabs`, a block is one host tensor or a few GPU ones.
    """
    places = {source: "cpu" if source.gpu is None else f"cuda:{source.gpu}" for source in mappings}
    ordered = _in_file_order(Columns.of(Target, targets))
    found: defaultdict[tuple[Source, Device], list[int]] = defaultdict(list)
    rest = []
    for number, (entry, dtype, device, into) in enumerate(zip(*ordered.columns, strict=True)):
        _, stored, _, source, offset, _, _, pieces = entry
        usable = dtype is stored and into is None and not pieces and not offset % dtype.itemsize
        if usable and places.get(source) == device.name:
            found[source, device].append(number)
        else:
            rest.append(number)
    blocks = []
    for (source, device), numbers in found.items():
        entries, dtypes, _, _ = ordered.take(numbers).columns
        starts, sizes = list(map(_OFFSET, entries)), list(map(_NBYTES, entries))
        slots = Columns(Slot, entries, dtypes, starts, sizes)
        for first, stop in _mapped_spans(starts, sizes, device, slabs):
            nbytes = sum(map(_SECOND, set(zip(starts[first:stop], sizes[first:stop], strict=True))))
            own, mapping = slots[first:stop], mappings[source]
            blocks.append(Block(device, nbytes, own, stored_bytes=nbytes, mapping=mapping))
    return blocks, ordered.take(rest)


def _mapped_spans(
    starts: list[int], sizes: list[int], device: Device, slabs: bool
) -> Iterable[tuple[int, int]]:
    """The first slot of each block, and the one after its last."""
    if slabs:  # Tensors that share a storage stay together.
        storages = list(compress(range(len(starts)), map(ne, starts, [-1, *starts])))
        firsts = storages[::_MAPPED_TENSORS]
    else:
        limit = 0 if device.is_host else SLAB_BYTES
        firsts = [group[0] for group in batches(range(len(sizes)), sizes.__getitem__, limit)]
    return pairwise([*firsts, len(starts)])


def _in_file_order(targets: Columns[Target]) -> Columns[Target]:
    entries, order, first = targets.columns[0], list[int](), 0
    by_source: defaultdict[Source, list[int]] = defaultdict(list)
    for source, run in groupby(map(_SOURCE, entries)):
        by_source[source] += range(first, first := first + len(list(run)))
    for numbers in by_source.values():
        offsets = list(map(_OFFSET, map(entries.__getitem__, numbers)))
        is_sorted = all(map(lt, offsets, offsets[1:]))
        order += numbers if is_sorted else sorted(numbers, key=lambda n: _position(entries[n]))
    return targets if all(map(lt, order, order[1:])) else targets.take(order)


def _position(entry: TensorEntry) -> tuple[object, ...]:
    """A key that makes neighbours of the tensors that can share a storage."""
    pieces = [(at, piece.offset, piece.shape, piece.view or ()) for at, piece in entry.pieces]
    return entry.offset, entry.nbytes, entry.dtype.name, pieces


def _share(first: _Fields, second: _Fields) -> bool:
    (a, a_dtype, a_device, a_into), (b, b_dtype, b_device, b_into) = first, second
    return (
        (a.source, a.nbytes, a.dtype, a.pieces) == (b.source, b.nbytes, b.dtype, b.pieces)
        and a_dtype is b_dtype
        and a_device is b_device
        and a_into is None
        and b_into is None
    )
