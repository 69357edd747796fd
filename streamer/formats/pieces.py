"""Pure: making a tensor out of several pieces, and cutting a piece out of a tensor."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, product

from streamer.dtypes import DType
from streamer.errors import FormatError, quote
from streamer.regions import View, extent, is_row_major, row_major

from .index import Piece, TensorEntry

Box = Sequence[range]
"""The wanted indices in each dimension, in increasing order."""
Place = tuple[tuple[int, ...], tuple[int, ...]]
"""A piece's corner and its shape."""

MAX_CUT_DIMENSIONS = 6


def assemble(name: str, shape: tuple[int, ...], pieces: Sequence[Piece]) -> TensorEntry:
    """A tensor made of one or more pieces, which must have one dtype and cover it exactly once."""
    first = pieces[0].entry
    dtypes = {piece.entry.dtype for piece in pieces}
    if len(dtypes) > 1 or tiling_fault(shape, [(at, entry.shape) for at, entry in pieces]):
        raise FormatError(
            f"{first.source.name}: the pieces of {quote(name)} differ in dtype, or do not cover "
            f"{list(shape)} exactly once; fetch every file of the checkpoint from one save"
        )
    if 0 in shape:
        return TensorEntry(name, first.dtype, shape, first.source, first.offset, 0)
    filled = [Piece(at, trimmed(entry)) for at, entry in pieces if 0 not in entry.shape]
    return _entry_of(name, first.dtype, shape, filled)


def tiling_fault(shape: tuple[int, ...], places: Sequence[Place]) -> str | None:
    """Why pieces do not cover a shape exactly once, in words that follow the tensor's name."""
    if any(len(at) != len(shape) or len(size) != len(shape) for at, size in places):
        return f"has pieces whose dimensions are not those of {list(shape)}"
    places = sorted(place for place in places if 0 not in place[1])
    cut = [d for d, n in enumerate(shape) if any(at[d] or size[d] != n for at, size in places)]
    if len(cut) > MAX_CUT_DIMENSIONS:
        return f"is cut along {len(cut)} dimensions, above the limit of {MAX_CUT_DIMENSIONS}"
    covered, whole = sum(math.prod(size) for _, size in places), math.prod(shape)
    if covered == whole and (not whole or _tile(shape, places, cut)):
        return None
    if covered < whole:
        return f"has pieces that leave a hole: they hold {covered} of its {whole} elements"
    return f"has pieces that overlap, or reach outside {list(shape)}"


def narrow(entry: TensorEntry, box: Box) -> TensorEntry:
    """The part of a tensor with these indices. It is contiguous once loaded."""
    shape = tuple(map(len, box))
    if 0 in shape:
        return TensorEntry(entry.name, entry.dtype, shape, entry.source, entry.offset, 0)
    pieces = entry.pieces or [Piece((0,) * len(shape), entry)]
    kept = [part for piece in pieces for part in _intersect(piece, box)]
    return _entry_of(entry.name, entry.dtype, shape, kept)


def trimmed(entry: TensorEntry, box: Box | None = None) -> TensorEntry:
    """Only the bytes that the box reaches, with a view only if they are out of order."""
    if box is None and entry.view is None and 0 not in entry.shape:
        return entry
    box = list(map(range, entry.shape)) if box is None else box
    first, stride = entry.view or View(0, row_major(entry.shape))
    first += sum(indices.start * step for indices, step in zip(box, stride, strict=True))
    stride = tuple(indices.step * step for indices, step in zip(box, stride, strict=True))
    shape, itemsize = tuple(map(len, box)), entry.dtype.itemsize
    return entry._replace(
        shape=shape,
        offset=entry.offset + (0 if 0 in shape else first * itemsize),
        nbytes=extent(shape, stride) * itemsize,
        view=None if is_row_major(shape, stride) else View(0, stride),
    )


def _entry_of(name: str, dtype: DType, shape: tuple[int, ...], pieces: list[Piece]) -> TensorEntry:
    first = pieces[0].entry
    if len(pieces) == 1 and first.view is None:
        return first._replace(name=name)
    # Drop the pieces' names, so that tied tensors have equal pieces and go on sharing memory.
    unnamed = tuple(Piece(corner, entry._replace(name="")) for corner, entry in pieces)
    nbytes = math.prod(shape) * dtype.itemsize
    return TensorEntry(name, dtype, shape, first.source, first.offset, nbytes, None, unnamed)


def _intersect(piece: Piece, box: Box) -> Iterator[Piece]:
    """The part of a piece that lies in the box, if any does, placed within that box."""
    corner, inner = [], []
    for indices, start, size in zip(box, piece.corner, piece.entry.shape, strict=True):
        first, stop = bisect_left(indices, start), bisect_left(indices, start + size)
        if first == stop:
            return
        corner.append(first)
        inner.append(range(indices[first] - start, indices[stop - 1] - start + 1, indices.step))
    yield Piece(tuple(corner), trimmed(piece.entry, inner))


def _tile(shape: tuple[int, ...], places: Sequence[Place], cut: Sequence[int]) -> bool:
    """Whether the pieces cover the shape exactly once.

    They do if their corners, counted with alternating signs, cancel against those of the whole.
    Dimensions that no piece cuts are left out, since each doubles the number of corners.
    """
    if len(cut) == 1:  # Then the sorted pieces follow one another, which is quicker to check.
        starts, sizes = ([it[cut[0]] for it in column] for column in zip(*places, strict=True))
        return [*starts, shape[cut[0]]] == [0, *accumulate(sizes)]
    boxes = [(-1, (0,) * len(shape), shape), *((1, at, size) for at, size in places)]
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, at, size in boxes:
        for far in product((0, 1), repeat=len(cut)):
            corner = tuple(at[d] + size[d] * side for d, side in zip(cut, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())
