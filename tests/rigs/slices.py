"""Random reads of an open checkpoint, compared with torch's own slicing."""

import torch

from streamer import Read
from tests.rigs.tensors import assert_identical, random_tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def assert_same(got, expected):
    assert_identical(dict(enumerate(got)), dict(enumerate(expected)))


def awkward_tensors():
    generator = torch.Generator().manual_seed(0)
    return {
        "matrix": torch.randn(67, 129, generator=generator),
        "odd": random_tensor((7,), torch.uint8),
        "cube": torch.randn(9, 5, 11, generator=generator).half(),
        "four": torch.randn(3, 1, 6, 4, generator=generator).bfloat16(),
        "mask": random_tensor((5, 3), torch.bool),
        "indices": random_tensor((13, 6), torch.int64),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(3, 0),
    }


def with_views(tensors):
    """What only a pickle can hold."""
    matrix = tensors["matrix"]
    return tensors | {
        "tied": matrix,
        "transposed": matrix.T,
        "window": matrix[3:40:2, 5:90:3],
        "row": matrix[9],
        "expanded": matrix[1].expand(4, -1),
        "permuted": tensors["cube"].permute(2, 0, 1),
    }


def random_read(tensors, rng, devices):
    """A read, and what it must give."""
    name = rng.choice(list(tensors))
    tensor = tensors[name]
    if rng.random() < 0.15:
        return name, tensor

    def bounds(size):
        start = rng.choice(
            [None, None, rng.randint(-size - 2, size + 2), rng.randint(0, size // 2)]
        )
        stop = rng.choice([None, None, rng.randint(-size - 2, size + 2), -1])
        return slice(start, stop, rng.choice([None, 1, 1, 2, 3, size + 1]))

    slices = tuple(map(bounds, tensor.shape[: rng.randint(0, tensor.dim() + 1)]))
    dtype = rng.choice([None, None, *FLOATS[:3]]) if tensor.dtype in FLOATS else None
    expected, device = tensor[slices].to(dtype or tensor.dtype), rng.choice(devices)
    if rng.random() < 0.6:
        return Read(name, slices, dtype=dtype, device=device), expected
    into = torch.zeros(expected.shape, dtype=expected.dtype)
    if into.dim() > 1 and rng.random() < 0.5:
        into = into.mT.contiguous().mT
    return Read(name, slices, into.to(device)), expected


def assert_random_reads(checkpoint, tensors, rng, rounds=25, devices=(None,)):
    for _ in range(rounds):
        count = rng.choice([1, 2, 5, 20])
        reads, expected = zip(
            *(random_read(tensors, rng, devices) for _ in range(count)), strict=True
        )
        assert_same(checkpoint.read(reads), expected)
    pairs = [random_read(tensors, rng, devices) for _ in range(30)]
    named = {getattr(read, "name", read): (read, tensor) for read, tensor in pairs}
    got = dict(checkpoint.stream(read for read, _ in named.values()))
    assert_identical(got, {name: tensor for name, (_, tensor) in named.items()})
