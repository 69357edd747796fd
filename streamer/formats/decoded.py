"""Plain bytes from a file that holds them deflated, encrypted, big-endian or yet to be negated."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamer.dtypes import DType
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import KiB, MiB

from .index import Index
from .parsing import skip, take

_FIXUP_BYTES = 256 * KiB
_FIXED_ENTRY_BYTES = 300


class Frame(NamedTuple):
    """`stored` bytes at `offset` that decode only together, to `size` plain bytes at `start`."""

    start: int
    size: int
    offset: int
    stored: int
    decode: Callable[[Reader], Iterable[bytes | bytearray]]
    """Consumes exactly `stored` bytes and gives exactly `size`, or raises."""


class DecodedSource(Source):
    """Its frames are in order in both files, and none is empty. The rest reads as zeros."""

    def __init__(self, job: Job, base: Source, frames: Sequence[Frame], size: int) -> None:
        self._job, self._base, self._frames = job, base, frames
        self.name, self.size, self.version = base.name, size, base.version
        self.remote, self.sequential = base.remote, base.sequential
        self.weak_version = base.weak_version

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _DecodedReader(self._decoded(offset, offset + nbytes))

    def will_read(self, offset: int, nbytes: int) -> bool:
        if not (frames := self._frames_in(offset, offset + nbytes)):
            return False
        start = frames[0].offset
        return self._base.will_read(start, frames[-1].offset + frames[-1].stored - start)

    def _frames_in(self, start: int, stop: int) -> Sequence[Frame]:
        first = bisect_right(self._frames, start, key=lambda it: it.start + it.size)
        return self._frames[first : bisect_left(self._frames, stop, key=lambda it: it.start)]

    def _decoded(self, position: int, stop: int) -> Generator[memoryview, None, None]:
        if frames := self._frames_in(position, stop):
            offset, end = frames[0].offset, frames[-1].offset + frames[-1].stored
            with self._base.reader(offset, end - offset) as reader:
                for frame in frames:
                    yield from _zeros(frame.start - position)
                    skip(self._job, reader, frame.offset - offset)
                    start = frame.start
                    for plain in frame.decode(reader):
                        self._job.raise_if_cancelled()
                        yield memoryview(plain)[max(0, position - start) :]
                        start += len(plain)
                    position, offset = start, frame.offset + frame.stored
        yield from _zeros(stop - position)


@dataclass
class _DecodedReader(Reader):
    _decoded: Generator[memoryview, None, None]
    _rest: bytes | memoryview = b""

    def fill(self, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            while buffer:
                self._rest = self._rest or next(self._decoded)
                count = min(len(buffer), len(self._rest))
                buffer[:count] = self._rest[:count]
                buffer, self._rest = buffer[count:], self._rest[count:]

    def close(self) -> None:
        self._decoded.close()


def _zeros(nbytes: int) -> Iterator[memoryview]:
    zeros = memoryview(bytes(max(0, min(nbytes, MiB))))
    return (zeros[: nbytes - done] for done in range(0, nbytes, MiB))


class Fixup(NamedTuple):
    """What turns stored elements into their values."""

    swap: bool = False
    conjugate: bool = False
    negate: bool = False


def with_fixups(job: Job, index: Index, fixups: Mapping[str, Fixup]) -> Index:
    """Fix the named tensors as they are read. Their storages must be the same, or not overlap."""
    if not fixups:
        return index
    job.claim_memory(index.files[0].name, len(fixups) * _FIXED_ENTRY_BYTES)
    entries = list(index.entries)
    groups: defaultdict[tuple[Source, DType, Fixup], list[int]] = defaultdict(list)
    for number, entry in enumerate(entries):
        if entry.name in fixups and entry.nbytes:
            groups[entry.source, entry.dtype, fixups[entry.name]].append(number)
    for (source, dtype, fixup), numbers in groups.items():
        frames = []
        for offset, nbytes in sorted({(entries[n].offset, entries[n].nbytes) for n in numbers}):
            for start in range(offset, offset + nbytes, _FIXUP_BYTES):
                size = min(_FIXUP_BYTES, offset + nbytes - start)
                decode = partial(_fixed, dtype, fixup, size)
                frames.append(Frame(start, size, start, size, decode))
        fixed = DecodedSource(job, source, frames, source.size)
        for number in numbers:
            entries[number] = entries[number]._replace(source=fixed)
    # The plan sees no tensor in the stored bytes any more, so force the checksums that cover them.
    stored = {(e.source, e.offset) for e in index.entries if e.name in fixups}
    checks = [c._replace(always=(c.source, c.start) in stored) for c in index.checks]
    return replace(index, entries=entries, checks=checks)


def _fixed(dtype: DType, fixup: Fixup, nbytes: int, reader: Reader) -> list[bytearray]:
    data = take(reader, nbytes)
    width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
    if fixup.swap:
        np.frombuffer(data, f"u{width}").byteswap(inplace=True)
    signs = np.frombuffer(data, np.uint8)[width - 1 :: width]
    if fixup.negate:
        signs ^= 0x80
    if fixup.conjugate:
        signs[1::2] ^= 0x80
    return [data]
