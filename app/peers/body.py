"""The bytes of one reply, drawn from a segment. Calls block."""

import os
from collections.abc import Iterator
from functools import cached_property

from streamer.devices import HOST, Device, open_device
from streamer.devices.memory import Bytes, Memory
from streamer.formats.safetensors import checksums
from streamer.regions import StridedRegion
from streamer.resident.segments import Segment
from streamer.units import MiB

from .files import File

_COPY_BYTES = MiB


class Body:
    def __init__(self, segment: Segment, file: File, wanted: range) -> None:
        self.fd = segment.fd
        self.nbytes = len(wanted)
        self._segment = segment
        self._file = file
        self._wanted = wanted
        self._window, self._window_start = HOST.allocate(0), 0

    def pieces(self) -> Iterator[memoryview | range]:
        """Bytes, or a range of `fd` that the kernel can send by itself."""
        for part, wanted in self._file.slices(self._wanted):
            if isinstance(part, memoryview):
                yield part[wanted.start : wanted.stop]
            elif isinstance(part, StridedRegion):
                yield from (self._gather(part, step).data for step in _steps(wanted))
            elif self._segment.gpu is not None:
                for step in _steps(wanted):
                    yield self._on_host(part.start + step.start, len(step)).data
            else:
                yield range(part.start + wanted.start, part.start + wanted.stop)

    def checksum(self) -> str:
        hasher = checksums.hasher()
        for piece in self.pieces():
            if isinstance(piece, memoryview):
                hasher.update(piece)
                continue
            for step in _steps(piece):
                hasher.update(memoryview(os.pread(self.fd, len(step), step.start)))
        return hasher.digest().hex()

    @cached_property
    def _mapping(self) -> Memory:
        return self._segment.readable()

    @cached_property
    def _device(self) -> Device:
        return HOST if self._segment.gpu is None else open_device(self._segment.gpu)

    def _on_host(self, start: int, nbytes: int) -> Bytes:
        """A short range. What follows it is downloaded too, since that is mostly wanted next."""
        if not 0 <= start - self._window_start <= len(self._window) - nbytes:
            self._window = self._device.to_host(self._mapping[start : start + _COPY_BYTES])
            self._window_start = start
        return self._window[start - self._window_start :][:nbytes]

    def _gather(self, region: StridedRegion, wanted: range) -> Bytes:
        reach = region.stop - region.offset
        if reach > _COPY_BYTES:
            return self._device.read_strided(self._mapping, region, wanted)
        storage = self._on_host(region.offset, reach)
        return HOST.read_strided(storage, region._replace(offset=0), wanted)


def _steps(whole: range) -> Iterator[range]:
    return (whole[start : start + _COPY_BYTES] for start in range(0, len(whole), _COPY_BYTES))
