"""`assemble` and `narrow` against torch's own slicing, on seeded random tilings."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

from streamer.dtypes import DTYPES
from streamer.errors import FormatError
from streamer.formats.index import Piece, TensorEntry
from streamer.formats.pieces import assemble, narrow
from streamer.regions import View, row_major

each_seed = pytest.mark.parametrize("seed", range(5))


def tiling(rng, box):
    """Boxes that cover `box` exactly once."""
    dims = [dim for dim, indices in enumerate(box) if len(indices) > 1]
    if not dims or rng.random() < 0.25:
        return [box]
    dim = rng.choice(dims)
    cut = rng.randrange(1, len(box[dim]))
    halves = (box[dim][:cut], box[dim][cut:])
    return [part for half in halves for part in tiling(rng, [*box[:dim], half, *box[dim + 1 :]])]


def sliced(tensor, box):
    return tensor[tuple(slice(it.start, it.stop, it.step) for it in box)]


def random_pieces(rng, least_rank=0):
    """A tensor and its pieces, each in a file of its own and in any order of dimensions."""
    shape = [rng.randint(1, 7) for _ in range(rng.randint(least_rank, 4))]
    whole, pieces = torch.arange(math.prod(shape)).view(shape), []
    for box in tiling(rng, list(map(range, shape))):
        part, order = sliced(whole, box), rng.sample(range(len(shape)), len(shape))
        stored, skipped = part.permute(order).contiguous(), rng.randrange(3)
        file = SimpleNamespace(
            name="f", data=torch.cat([torch.full((skipped,), -1), stored.view(-1)])
        )
        view = View(skipped, tuple(stored.stride(order.index(dim)) for dim in range(len(shape))))
        entry = TensorEntry(
            "p", DTYPES["int64"], tuple(part.shape), file, 0, file.data.nbytes, view
        )
        pieces.append(Piece(tuple(indices.start for indices in box), entry))
    rng.shuffle(pieces)
    return whole, pieces


def values(entry):
    """What an entry means, read only from the bytes that it claims."""
    if not entry.pieces:
        storage = entry.source.data[entry.offset // 8 : (entry.offset + entry.nbytes) // 8].clone()
        offset, stride = entry.view or View(0, row_major(entry.shape))
        return storage.as_strided(entry.shape, stride, offset)
    result = torch.zeros(entry.shape, dtype=torch.int64)
    for corner, piece in entry.pieces:
        box = [range(start, start + size) for start, size in zip(corner, piece.shape, strict=True)]
        sliced(result, box).add_(values(piece) + 1)  # A gap or an overlap would show.
    return result - 1


@each_seed
def test_slices_of_slices_match_torch(seed):
    rng = random.Random(seed)
    for _ in range(60):
        expected, pieces = random_pieces(rng)
        entry = assemble("w", tuple(expected.shape), pieces)
        assert torch.equal(values(entry), expected)
        for _ in range(2):
            box = [
                range(n)[rng.randint(0, n // 2) : rng.randint(n // 2, n) + 1 : rng.randint(1, 3)]
                for n in entry.shape
            ]
            entry, expected = narrow(entry, box), sliced(expected, box)
            assert (entry.name, entry.nbytes) == ("w", expected.numel() * 8)
            assert torch.equal(values(entry), expected)


def test_an_empty_slice_has_no_bytes():
    whole, pieces = random_pieces(random.Random(0), least_rank=2)
    entry = assemble("w", tuple(whole.shape), pieces)
    empty = narrow(entry, [range(0), *map(range, whole.shape[1:])])
    assert (empty.shape, empty.nbytes, empty.pieces) == (whole[:0].shape, 0, ())


@each_seed
def test_gaps_overlaps_and_mixed_dtypes_are_refused(seed):
    rng = random.Random(seed)
    for _ in range(60):
        whole, (first, *rest) = random_pieces(rng, least_rank=1)
        dim = rng.randrange(whole.dim())
        moved = tuple(at + rng.choice((-1, 1)) * (n == dim) for n, at in enumerate(first.corner))
        wrong = [[first, first, *rest], [first._replace(corner=moved), *rest]]
        if rest:
            other = first._replace(entry=first.entry._replace(dtype=DTYPES["float64"]))
            wrong += [rest, [other, *rest], [rest[0], *rest]]
        for pieces in wrong:
            with pytest.raises(FormatError, match="exactly once"):
                assemble("w", tuple(whole.shape), pieces)
