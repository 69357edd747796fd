"""A source of plain bytes over a file that holds them inflated, decrypted or otherwise altered."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import MiB

from .reading import skip

Plain = bytes | bytearray


class Segment(NamedTuple):
    """`size` plain bytes at `start`, which only decode together, from `stored` at `offset`."""

    start: int
    size: int
    offset: int
    stored: int
    decode: Callable[[Reader], Iterable[Plain]]
    """Consumes exactly `stored` bytes and gives exactly `size`, or raises."""


class DecodedSource(Source):
    """Its segments are in order in both spaces, and none is empty. The rest reads as zeros."""

    def __init__(
        self,
        job: Job,
        base: Source,
        segments: Sequence[Segment],
        size: int,
        *,
        sequential: bool = False,
    ) -> None:
        self.name = base.name
        self.size = size
        self.version = base.version
        self.remote = base.remote
        self.sequential = sequential or base.sequential
        self._job = job
        self._base = base
        self._segments = segments

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _PieceReader(self._pieces(offset, offset + nbytes))

    def _pieces(self, position: int, stop: int) -> Generator[memoryview, None, None]:
        first = bisect_right(self._segments, position, key=lambda s: s.start + s.size)
        last = bisect_left(self._segments, stop, key=lambda s: s.start)
        if segments := self._segments[first:last]:
            offset, end = segments[0].offset, segments[-1].offset + segments[-1].stored
            with self._base.reader(offset, end - offset) as reader:
                for segment in segments:
                    yield from _zeros(segment.start - position)
                    skip(self._job, reader, segment.offset - offset)
                    start = segment.start
                    for plain in segment.decode(reader):
                        self._job.raise_if_cancelled()
                        yield memoryview(plain)[max(0, position - start) :]
                        start += len(plain)
                    position, offset = start, segment.offset + segment.stored
        yield from _zeros(stop - position)


class _PieceReader(Reader):
    def __init__(self, pieces: Generator[memoryview, None, None]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def fill(self, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            while buffer:
                self._rest = self._rest or next(self._pieces)
                count = min(len(buffer), len(self._rest))
                buffer[:count] = self._rest[:count]
                buffer, self._rest = buffer[count:], self._rest[count:]

    def close(self) -> None:
        self._pieces.close()


def _zeros(nbytes: int) -> Iterator[memoryview]:
    if nbytes > 0:
        zeros = memoryview(bytes(min(nbytes, MiB)))
        for done in range(0, nbytes, MiB):
            yield zeros[: nbytes - done]
