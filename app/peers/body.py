"""The bytes of one reply, drawn from a segment. Calls block."""

import os
from collections.abc import Iterator
from functools import cached_property

import torch

from streamer import memory
from streamer.devices.host import host_bytes
from streamer.formats import checksums
from streamer.share.segments import GpuSegment, Segment
from streamer.sizes import MiB

from .files import File, Run, Strided

_COPY_BYTES = MiB
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Body:
    def __init__(self, segment: Segment, file: File, wanted: range) -> None:
        self.fd = segment.fd
        self.nbytes = len(wanted)
        self._segment = segment
        self._file = file
        self._wanted = wanted

    def pieces(self) -> Iterator[memoryview | range]:
        """Bytes, or a range of `fd` that the kernel can send by itself."""
        for part, wanted in self._file.slices(self._wanted):
            if isinstance(part, memoryview):
                yield part[wanted.start : wanted.stop]
            elif isinstance(part, Strided):
                yield from (self._gather(part, step) for step in _steps(wanted))
            elif isinstance(self._segment, GpuSegment):
                for step in _steps(wanted):
                    yield host_bytes(self._bytes(Run(part.start + step.start, len(step))).cpu())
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
    def _mapping(self) -> torch.Tensor:
        if isinstance(self._segment, GpuSegment):
            return self._segment.readable()
        return torch.from_numpy(memory.map_private(self.fd, self._segment.size))

    def _bytes(self, run: Run) -> torch.Tensor:
        return self._mapping[run.start : run.start + run.nbytes]

    def _gather(self, part: Strided, wanted: range) -> memoryview:
        flat = self._bytes(part.storage).view(_INTEGERS[part.itemsize])
        tensor = flat[part.view.offset :].as_strided(part.shape, part.view.stride)
        first, skipped = divmod(wanted.start, part.itemsize)
        elements = torch.arange(first, -(-wanted.stop // part.itemsize), device=flat.device)
        return host_bytes(tensor.take(elements).cpu())[skipped : skipped + len(wanted)]


def _steps(whole: range) -> Iterator[range]:
    return (whole[start : start + _COPY_BYTES] for start in range(0, len(whole), _COPY_BYTES))
