"""Pure: the arithmetic of strides, and of copies between strided regions of memory."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .dtypes import DType


class View(NamedTuple):
    """Where a tensor sits in its storage, counted in elements."""

    offset: int
    stride: tuple[int, ...]


Placed = tuple[str, DType, tuple[int, ...], int, int, View | None]
"""A tensor's name, dtype and shape, its storage's start and length in some memory, and its view."""


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides[:-1]))


def is_row_major(shape: Sequence[int], stride: Sequence[int]) -> bool:
    axes = zip(shape, stride, row_major(shape), strict=True)
    return 0 in shape or all(size == 1 or step == usual for size, step, usual in axes)


def extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements of storage from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


class Axis(NamedTuple):
    """One dimension of a copy, with its strides in bytes."""

    size: int
    stride: int
    """In the source."""
    step: int
    """In the destination."""


class StridedRegion(NamedTuple):
    """Evenly spaced elements of a source, and where they go. Make one with `strided_region`."""

    offset: int
    """Of the first element, in the source."""
    start: int
    """Of the first element, in the destination."""
    axes: tuple[Axis, ...]
    itemsize: int
    """In the source."""

    @property
    def nbytes(self) -> int:
        return math.prod(axis.size for axis in self.axes) * self.itemsize

    @property
    def stop(self) -> int:
        return self.offset + sum((a.size - 1) * a.stride for a in self.axes) + self.itemsize

    def rows(self, first: int, stop: int) -> "StridedRegion":
        """The elements with these indices on the first axis."""
        _, stride, step = self.axes[0]
        kept = (Axis(stop - first, stride, step),) if stop - first > 1 else ()
        offset, start = self.offset + first * stride, self.start + first * step
        return StridedRegion(offset, start, kept + self.axes[1:], self.itemsize)

    def reversed(self) -> "StridedRegion":
        """The copy back from the destination. It must not be a cast."""
        axes = [Axis(size, step, stride) for size, stride, step in self.axes]
        return strided_region(self.start, self.offset, axes, self.itemsize)


def strided_region(offset: int, start: int, axes: Sequence[Axis], itemsize: int) -> StridedRegion:
    """Put the widest stride first, so that the region can be cut by offsets in its source."""
    ordered = sorted((axis for axis in axes if axis.size > 1), key=lambda axis: -axis.stride)
    return StridedRegion(offset, start, tuple(ordered), itemsize)


def to_row_major(offset: int, shape: Sequence[int], view: View, itemsize: int) -> StridedRegion:
    """The copy that puts a view of the storage at `offset` in order."""
    strides, steps = ([n * itemsize for n in each] for each in (view.stride, row_major(shape)))
    axes = list(map(Axis, shape, strides, steps))
    return strided_region(offset + view.offset * itemsize, 0, axes, itemsize)


def within(region: StridedRegion, start: int, stop: int) -> Iterator[StridedRegion]:
    """Its elements that lie wholly in the bytes `start:stop` of the source, as a few regions."""
    if start <= region.offset and region.stop <= stop:
        yield region
        return
    if not region.axes or not region.axes[0].stride:
        return
    size, stride, _ = region.axes[0]
    row = region.rows(0, 1)

    def rows_below(position: int, limit: int) -> int:
        return min(size, max(0, -((position - limit) // stride)))

    touched = range(rows_below(row.stop, start + 1), rows_below(row.offset, stop))
    whole = range(rows_below(row.offset, start), rows_below(row.stop, stop + 1))
    cut: Sequence[int] = touched
    if whole:
        yield region.rows(whole.start, whole.stop)
        cut = [*range(touched.start, whole.start), *range(whole.stop, touched.stop)]
    for number in cut:
        yield from within(region.rows(number, number + 1), start, stop)
