"""Pure: making a tensor out of several pieces, and cutting a piece out of a tensor."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from streamer.dtypes import DType
from streamer.errors import FormatError, quote
from streamer.regions import View, extent, is_row_major, row_major

from .index import Piece, TensorEntry

Box = Sequence[range]
"""The wanted indices in each dimension, in increasing order."""


def assemble(name: str, shape: tuple[int, ...], pieces: Sequence[Piece]) -> TensorEntry:
    """A tensor made of one or more pieces, which must have one dtype and cover it exactly once."""
    first = pieces[0].entry
    ranks = {len(shape)}.union(*({len(corner), len(entry.shape)} for corner, entry in pieces))
    dtypes = {piece.entry.dtype for piece in pieces}
    if len(ranks) > 1 or len(dtypes) > 1 or not _tile(shape, pieces):
        raise FormatError(
            f"{first.source.name}: the pieces of {quote(name)} differ in dtype, or do not cover "
            f"{list(shape)} exactly once; fetch every file of the checkpoint from one save"
        )
    if 0 in shape:
        return TensorEntry(name, first.dtype, shape, first.source, first.offset, 0)
    filled = [Piece(at, trimmed(entry)) for at, entry in pieces if 0 not in entry.shape]
    return _entry_of(name, first.dtype, shape, filled)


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


def _tile(shape: tuple[int, ...], pieces: Sequence[Piece]) -> bool:
    """Whether the pieces cover the shape exactly once.

    They do if their corners, counted with alternating signs, cancel against those of the whole.
    Dimensions that no piece cuts are left out, since each doubles the number of corners.
    """
    boxes = [(-1, (0,) * len(shape), shape), *((1, at, entry.shape) for at, entry in pieces)]
    cut = [d for d, n in enumerate(shape) if any(at[d] or size[d] != n for _, at, size in boxes)]
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, at, size in boxes:
        for far in product((0, 1), repeat=len(cut)):
            corner = tuple(at[d] + size[d] * side for d, side in zip(cut, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())
