"""Pure: where a piece of a tensor lies in its file."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streamer.formats.index import TensorEntry, View
from streamer.units import MiB

# A new request costs about as long as one connection takes to carry this much.
_LONGEST_GAP = 4 * MiB


class Scattered(TensorEntry):
    """A piece that is not one run of bytes. It is gathered into contiguous memory of its own."""

    __slots__ = ()


class Axis(NamedTuple):
    """One dimension of a copy, with its strides in bytes."""

    size: int
    stride: int
    """In the file."""
    step: int
    """In the destination."""


class Lattice(NamedTuple):
    """Evenly spaced elements of a file, and where they go. The widest stride comes first."""

    offset: int
    start: int
    """Of the first element, in the destination."""
    axes: tuple[Axis, ...]
    itemsize: int

    @property
    def elements(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def stop(self) -> int:
        return self.offset + sum((a.size - 1) * a.stride for a in self.axes) + self.itemsize

    def rows(self, first: int, stop: int) -> "Lattice":
        """Those with these indices on the first axis."""
        _, stride, step = self.axes[0]
        kept = (Axis(stop - first, stride, step),) if stop - first > 1 else ()
        offset, start = self.offset + first * stride, self.start + first * step
        return Lattice(offset, start, kept + self.axes[1:], self.itemsize)


def narrow(entry: TensorEntry, box: Sequence[range]) -> TensorEntry:
    """The piece with these indices in each dimension."""
    shape = tuple(map(len, box))
    itemsize, count = entry.dtype.itemsize, math.prod(shape)
    if not count:
        return TensorEntry(entry.name, entry.dtype, shape, entry.source, entry.offset, 0)
    first, stride = entry.view or View(0, _row_major(entry.shape))
    first += sum(indices.start * step for indices, step in zip(box, stride, strict=True))
    named = (entry.name, entry.dtype, shape, entry.source)
    if all(n == 1 or a == b for n, a, b in zip(shape, stride, _row_major(shape), strict=True)):
        return TensorEntry(*named, entry.offset + first * itemsize, count * itemsize)
    return Scattered(*named, entry.offset, entry.nbytes, View(first, stride))


def lattice_of(entry: TensorEntry, final_itemsize: int) -> Lattice:
    """What must be copied for an entry that is not empty: its storage, unless it is scattered."""
    itemsize = entry.dtype.itemsize
    if not isinstance(entry, Scattered):
        axis = Axis(entry.nbytes // itemsize, itemsize, final_itemsize)
        return Lattice(entry.offset, 0, (axis,), itemsize)
    assert entry.view is not None
    dimensions = zip(entry.shape, entry.view.stride, _row_major(entry.shape), strict=True)
    axes = [Axis(n, a * itemsize, b * final_itemsize) for n, a, b in dimensions if n > 1]
    axes.sort(key=lambda axis: -axis.stride)
    return Lattice(entry.offset + entry.view.offset * itemsize, 0, tuple(axes), itemsize)


def ranges_of(lattice: Lattice) -> Iterator[tuple[int, int]]:
    """The byte ranges to read for it, which run through all but the longest gaps."""
    if lattice.axes:
        inner = lattice.rows(0, 1)
        if lattice.axes[0].stride - (inner.stop - inner.offset) > _LONGEST_GAP:
            for row in range(lattice.axes[0].size):
                yield from ranges_of(lattice.rows(row, row + 1))
            return
    yield lattice.offset, lattice.stop


def within(lattice: Lattice, start: int, stop: int) -> Iterator[Lattice]:
    """Its elements that lie wholly in the bytes `start:stop`, as a few lattices."""
    if start <= lattice.offset and lattice.stop <= stop:
        yield lattice
        return
    if not lattice.axes or not lattice.axes[0].stride:
        return
    size, stride, _ = lattice.axes[0]
    row = lattice.rows(0, 1)

    def rows_below(position: int, limit: int) -> int:
        return min(size, max(0, -((position - limit) // stride)))

    touched = range(rows_below(row.stop, start + 1), rows_below(row.offset, stop))
    whole = range(rows_below(row.offset, start), rows_below(row.stop, stop + 1))
    cut: Sequence[int] = touched
    if whole:
        yield lattice.rows(whole.start, whole.stop)
        cut = [*range(touched.start, whole.start), *range(whole.stop, touched.stop)]
    for number in cut:
        yield from within(lattice.rows(number, number + 1), start, stop)


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
