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
from streamer.formats.columns import Columns, column, fields_of, take
from streamer.formats.index import TensorEntry
from streamer.regions import Placed
from streamer.sources.base import Source
from streamer.units import MiB, batches

from .selection import Target

if TYPE_CHECKING:
    import torch

SLAB_BYTES = 16 * MiB
_SMALL_BYTES = 4 * MiB  # Below this, a tensor on its own would get hardly any huge pages.
_MAPPED_TENSORS = 256  # In a block, so that few pairs of a name and a tensor exist at once.
_FEWEST_IN_COLUMNS = 8  # For fewer tensors, a list for each field costs more than a record each.
_NBYTES, _SECOND = attrgetter("nbytes"), itemgetter(1)


class Slot(NamedTuple):
    """A tensor's storage within its block. Tensors that share a storage have the same `start`."""

    entry: TensorEntry
    dtype: DType
    start: int
    nbytes: int


_NO_SLOTS = Columns(Slot, (), (), (), ())


@dataclass(slots=True)
class Block:
    """One large storage, or small ones that are filled and handed out together.

    Small storages share a slab on the host. On a GPU each is an allocation of its own, since torch
    can neither send a part of an allocation to another process nor record a stream for one.
    """

    device: Device
    nbytes: int = 0
    slots: Columns[Slot] = _NO_SLOTS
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
    def source(self) -> Source:
        """The file of its first tensor."""
        source: Source = self.slots.columns[0][0].source
        return source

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
        names, shapes, views = (column(entries, field) for field in ("name", "shape", "view"))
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
    ordered = _in_file_order(targets)
    blocks: list[Block] = []
    block, last_offset, in_slab = Block(HOST), -1, False
    firsts, starts, sizes = list[int](), list[int](), list[int]()
    stored_as = "entry.dtype", "entry.offset", "entry.nbytes", "entry.view"
    rows = fields_of(ordered, *stored_as, "dtype", "device", "into")
    for number, (stored, offset, stored_bytes, view, dtype, device, into) in enumerate(rows):
        if offset == last_offset and _share(ordered[number - 1], ordered[number]):
            starts.append(starts[-1])
            sizes.append(sizes[-1])
            continue
        last_offset, nbytes = offset, stored_bytes
        if dtype is not stored:
            nbytes = nbytes // stored.itemsize * dtype.itemsize
        apart = not (device.is_host or gpu_slabs)
        small = nbytes < _SMALL_BYTES and (apart or (slabs and into is None))
        start = block.nbytes
        if not apart:
            start += -start % device.alignment
        if not (small and in_slab and start + nbytes <= SLAB_BYTES and block.device is device):
            blocks.append(block := Block(device, starts=[] if apart else None))
            firsts.append(number)
            start, in_slab = 0, small
        if block.starts is not None and nbytes:
            block.starts.append(start)
            block.has_views |= view is not None
        if into is not None:
            block.into[start] = into
        starts.append(start)
        sizes.append(nbytes)
        block.nbytes = start + nbytes
        block.stored_bytes += stored_bytes
    spans = list(pairwise([*firsts, len(starts)]))
    for block, slots in zip(blocks, _slots(ordered, starts, sizes, spans), strict=True):
        block.slots = slots
    return blocks


def lay_out_mapped(
    targets: Sequence[Target], mappings: Mapping[Source, Memory], *, slabs: bool
) -> tuple[list[Block], Sequence[Target]]:
    """Blocks of the targets that can be used where they lie, and the other targets.

    Without `slabs`, a block is one host tensor or a few GPU ones.
    """
    places = {source: "cpu" if source.gpu is None else f"cuda:{source.gpu}" for source in mappings}
    ordered = _in_file_order(targets)
    found: defaultdict[tuple[Source, Device], list[int]] = defaultdict(list)
    rest = []
    stored_as = "entry.dtype", "entry.source", "entry.offset", "entry.pieces"
    rows = fields_of(ordered, *stored_as, "dtype", "device", "into")
    for number, (stored, source, offset, pieces, dtype, device, into) in enumerate(rows):
        usable = dtype is stored and into is None and not pieces and not offset % dtype.itemsize
        if usable and places.get(source) == device.name:
            found[source, device].append(number)
        else:
            rest.append(number)
    blocks = []
    for (source, device), numbers in found.items():
        own = ordered if len(numbers) == len(ordered) else take(ordered, numbers)
        starts, sizes = column(own, "entry.offset"), column(own, "entry.nbytes")
        spans, mapping = list(_mapped_spans(starts, sizes, device, slabs)), mappings[source]
        for slots in _slots(own, starts, sizes, spans):
            nbytes = sum(map(_SECOND, set(zip(*slots.columns[2:], strict=True))))
            blocks.append(Block(device, nbytes, slots, stored_bytes=nbytes, mapping=mapping))
    return blocks, take(ordered, rest)


def _slots(
    targets: Sequence[Target],
    starts: Sequence[int],
    sizes: Sequence[int],
    spans: Sequence[tuple[int, int]],
) -> Iterator[Columns[Slot]]:
    """The slots of each block. Its span is its first target, and the one after its last."""
    entries, dtypes = column(targets, "entry"), column(targets, "dtype")
    if len(entries) < _FEWEST_IN_COLUMNS * len(spans):
        entries = list(entries)
    return (Columns(Slot, entries[a:b], dtypes[a:b], starts[a:b], sizes[a:b]) for a, b in spans)


def _mapped_spans(
    starts: Sequence[int], sizes: Sequence[int], device: Device, slabs: bool
) -> Iterable[tuple[int, int]]:
    """The first slot of each block, and the one after its last."""
    if slabs:  # Tensors that share a storage stay together.
        storages = list(compress(range(len(starts)), map(ne, starts, [-1, *starts])))
        firsts = storages[::_MAPPED_TENSORS]
    else:
        limit = 0 if device.is_host else SLAB_BYTES
        firsts = [group[0] for group in batches(range(len(sizes)), sizes.__getitem__, limit)]
    return pairwise([*firsts, len(starts)])


def _in_file_order(targets: Sequence[Target]) -> Sequence[Target]:
    entries, order, first = column(targets, "entry"), list[int](), 0
    by_source: defaultdict[Source, list[int]] = defaultdict(list)
    for source, run in groupby(column(entries, "source")):
        by_source[source] += range(first, first := first + len(list(run)))
    all_offsets = column(entries, "offset")
    for numbers in by_source.values():
        offsets = take(all_offsets, numbers)
        is_sorted = all(map(lt, offsets, offsets[1:]))
        order += numbers if is_sorted else sorted(numbers, key=lambda n: _position(entries[n]))
    return targets if all(map(lt, order, order[1:])) else take(targets, order)


def _position(entry: TensorEntry) -> tuple[object, ...]:
    """A key that makes neighbours of the tensors that can share a storage."""
    pieces = [(at, piece.offset, piece.shape, piece.view or ()) for at, piece in entry.pieces]
    return entry.offset, entry.nbytes, entry.dtype.name, pieces


def _share(first: Target, second: Target) -> bool:
    (a, a_dtype, a_device, a_into), (b, b_dtype, b_device, b_into) = first, second
    return (
        (a.source, a.nbytes, a.dtype, a.pieces) == (b.source, b.nbytes, b.dtype, b.pieces)
        and a_dtype is b_dtype
        and a_device is b_device
        and a_into is None
        and b_into is None
    )
