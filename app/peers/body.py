"""The bytes of one reply, drawn from a segment. Calls block."""

import os
from collections.abc import Iterator
from functools import cached_property

import torch

from streamer.devices import memory
from streamer.devices.copies import row_major_bits
from streamer.devices.host import host_bytes
from streamer.dtypes import BITS
from streamer.formats.safetensors import checksums
from streamer.resident.segments import GpuSegment, Segment
from streamer.units import MiB

from .files import File, Run, Strided

_COPY_BYTES = MiB
_WIDEST = 16


class Body:
    def __init__(self, segment: Segment, file: File, wanted: range) -> None:
        self.fd = segment.fd
        self.nbytes = len(wanted)
        self._segment = segment
        self._file = file
        self._wanted = wanted
        self._window, self._window_start = torch.empty(0, dtype=torch.uint8), 0

    def pieces(self) -> Iterator[memoryview | range]:
        """Bytes, or a range of `fd` that the kernel can send by itself."""
        for part, wanted in self._file.slices(self._wanted):
            if isinstance(part, memoryview):
                yield part[wanted.start : wanted.stop]
            elif isinstance(part, Strided):
                yield from (self._gather(part, step) for step in _steps(wanted))
            elif isinstance(self._segment, GpuSegment):
                for step in _steps(wanted):
                    yield host_bytes(self._on_host(Run(part.start + step.start, len(step))))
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

    def _on_host(self, run: Run) -> torch.Tensor:
        """A short run. From a GPU, what follows it comes too, since that is mostly wanted next."""
        if not 0 <= run.start - self._window_start <= len(self._window) - run.nbytes:
            self._window_start = run.start - run.start % _WIDEST
            self._window = self._bytes(Run(self._window_start, _COPY_BYTES + _WIDEST)).cpu()
        return self._window[run.start - self._window_start :][: run.nbytes]

    def _gather(self, part: Strided, wanted: range) -> memoryview:
        short = part.storage.nbytes <= _COPY_BYTES
        flat = (self._on_host if short else self._bytes)(part.storage).view(BITS[part.itemsize])
        tensor = flat[part.view.offset :].as_strided(part.shape, part.view.stride)
        first, skipped = divmod(wanted.start, part.itemsize)
        boxes = _boxes(tensor, first, -(-wanted.stop // part.itemsize))
        data = torch.cat([row_major_bits(box).cpu() for box in boxes])
        return host_bytes(data)[skipped : skipped + len(wanted)]


def _boxes(tensor: torch.Tensor, first: int, stop: int) -> Iterator[torch.Tensor]:
    """A few views that hold the elements `first:stop`, counted in row-major order."""
    width = tensor.numel() // len(tensor)
    while first < stop:
        row, skipped = divmod(first, width)
        rows = 0 if skipped else (stop - first) // width
        if rows:
            yield tensor[row : row + rows]
        else:
            yield from _boxes(tensor[row], skipped, min(width, stop - row * width))
        first = (row + max(rows, 1)) * width


def _steps(whole: range) -> Iterator[range]:
    return (whole[start : start + _COPY_BYTES] for start in range(0, len(whole), _COPY_BYTES))
