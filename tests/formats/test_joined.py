"""A joined source gives its segments' bytes, however a range is cut into fills and buffers."""

import random
from itertools import pairwise

import pytest

from streamer.formats.joined import JoinedSource
from streamer.sources.base import Reader, Source


class File(Source, Reader):
    """Its own reader, which holds each request to its range."""

    def __init__(self, data, opened):
        self.name, self.data, self.opened = "file", data, opened

    def reader(self, offset, nbytes):
        assert not self.opened, "a second connection could wait for the first"
        self.opened.append(self)
        self.left = self.data[offset : offset + nbytes]
        return self

    def fill(self, buffers):
        for buffer in buffers:
            buffer[:], self.left = self.left[: len(buffer)], self.left[len(buffer) :]

    def close(self):
        assert not self.left
        self.opened.remove(self)


@pytest.mark.parametrize("seed", range(4))
def test_any_range_in_any_fills(seed):
    rng, opened = random.Random(seed), []
    files = [File(rng.randbytes(30_000), opened) for _ in range(3)]
    joined, expected = JoinedSource(files[0]), b""
    for _ in range(40):
        file, offset, nbytes = rng.choice(files), rng.randrange(29_000), rng.randint(1, 99)
        assert joined.append(file, offset, nbytes) == len(expected)
        expected += file.data[offset : offset + nbytes]
    for _ in range(200):
        start, stop = sorted(rng.sample(range(joined.size + 1), 2))
        got = memoryview(bytearray(stop - start))
        cuts = sorted([0, len(got), *(rng.randint(0, len(got)) for _ in range(rng.randrange(12)))])
        buffers = [got[a:b] for a, b in pairwise(cuts)]
        with joined.reader(start, len(got)) as reader:
            while buffers:
                reader.fill(buffers[: (count := rng.randint(1, 3))])
                del buffers[:count]
        assert got == expected[start:stop] and not opened
