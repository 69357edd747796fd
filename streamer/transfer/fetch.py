"""Carrying out one read, on a worker thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamer.devices import HOST, open_device
from streamer.devices.memory import HUGE_PAGE, address_of
from streamer.planning.blocks import Block
from streamer.planning.reads import NOWHERE, Chunk, RangeRead, stays_on_gpu
from streamer.runtime.job import Job
from streamer.runtime.meter import Meter
from streamer.sources.base import Reader, Source
from streamer.units import PAGE

from .allocation import Allocator
from .checksums import Verifier
from .copy_worker import CopyWorker, StagedChunk
from .destination import Prefault
from .tracker import BlockTracker


@dataclass(frozen=True)
class Fetcher:
    job: Job
    blocks: Sequence[Block]
    tracker: BlockTracker
    allocator: Allocator
    verifier: Verifier
    worker: CopyWorker | None
    prefault: Prefault | None

    def fetch(self, read: RangeRead) -> None:
        source = read.source
        if source.gpu is None and source.fd is None:
            with self._reader(source, read.chunks, read.offset, read.nbytes) as reader:
                for chunk in read.chunks:
                    metered = self._metered(reader, chunk) if source.remote else reader
                    self._take(source, chunk, metered)
            return
        for chunk in read.chunks:  # These can seek, and most chunks need no reader.
            (self._forward if stays_on_gpu(source, chunk) else self._take)(source, chunk)

    def _metered(self, reader: Reader, chunk: Chunk) -> Reader:
        ops = chunk.ops if self.tracker.counted and not chunk.staged else ()
        in_place = [(op.offset - chunk.offset, op.nbytes) for op in ops if op.block != NOWHERE]
        return _Metered(reader, self.job.meter, chunk.nbytes, in_place)

    def _forward(self, source: Source, chunk: Chunk) -> None:
        """Queue copies straight from a resident model's GPU memory."""
        memory = source.map()
        assert self.worker is not None and memory is not None and source.gpu is not None
        self.tracker.admit(chunk)
        origin = self.job.shared(source, partial(open_device, source.gpu))
        self.job.meter.read.add(chunk.nbytes)
        # Make a view for each chunk, since the meter tells copies apart by their sources.
        starts = [op.offset for op in chunk.ops]
        self.worker.submit(StagedChunk(source, chunk, memory[:], starts, origin=origin))

    def _take(self, source: Source, chunk: Chunk, reader: Reader | None = None) -> None:
        self.tracker.admit(chunk)
        if reader is not None or chunk.staged:
            return self._read(source, chunk, reader)
        with self._reader(source, [chunk], chunk.offset, chunk.nbytes) as own:
            self._read(source, chunk, own)

    def _reader(self, source: Source, chunks: Sequence[Chunk], offset: int, nbytes: int) -> Reader:
        # The caller's tensors may overlap one another, or be shared with another process.
        in_use = any(
            self.blocks[n].into for chunk in chunks if not chunk.staged for n in chunk.filled
        )
        return (source.exact_reader if in_use else source.reader)(offset, nbytes)

    def _read(self, source: Source, chunk: Chunk, reader: Reader | None) -> None:
        if self.prefault is not None and chunk.device is HOST:
            addresses = [
                None if op.block == NOWHERE else address_of(self.allocator.destinations(op)[0])
                for op in chunk.ops
            ]
            if reader and source.cached:
                reader = _Prefaulting(reader, self.prefault, addresses)
            else:
                for op, address in zip(chunk.ops, addresses, strict=True):
                    if address is not None:
                        self.prefault(address, op.size)
        if reader is None or chunk.staged:
            self._stage(source, chunk, reader)
        else:
            self._read_in_place(reader, chunk)

    def _read_in_place(self, reader: Reader, chunk: Chunk) -> None:
        """Read straight into the blocks, each of which is one array on the host."""
        memory = {n: HOST.bytes_of(self.allocator.memory_of(n)[0]).data for n in chunk.filled}
        views = [
            np.empty(nbytes, np.uint8).data
            if block == NOWHERE
            else memory[block][start : start + nbytes]
            for _, nbytes, block, start, _ in chunk.ops
        ]
        with self.job.meter.reading:
            reader.fill(views)
        self.job.meter.read.add(chunk.nbytes)
        if chunk.checksums:
            self.verifier.feed(chunk, views)
        self.tracker.advance([chunk.filled])

    def _stage(self, source: Source, chunk: Chunk, reader: Reader | None) -> None:
        """Read into a pool buffer, and queue its copies."""
        assert self.worker is not None
        buffer = self.worker.pool.acquire()
        view = buffer.view
        with self.job.meter.reading:
            if reader is None:
                places = _read_alone(source, chunk, view)
            else:
                reader.fill(_views(view, chunk, places := chunk.places))
        self.job.meter.read.add(chunk.nbytes)
        if chunk.checksums:
            source.require_unchanged()  # A write would otherwise be reported as damage.
            self.verifier.feed(chunk, _views(view, chunk, places))
        if chunk.device is not HOST:
            self.worker.submit(StagedChunk(source, chunk, buffer.tensor, places, buffer))
        else:  # Each reader casts its own chunks, while they are in the CPU's cache.
            self.worker.copy_here(StagedChunk(source, chunk, buffer.array, places, buffer))


@dataclass
class _Metered(Reader):
    """Fills one chunk of a remote source, whose bytes show as progress while they arrive."""

    reader: Reader
    meter: Meter
    nbytes: int
    in_place: list[tuple[int, int]]

    def fill(self, buffers: Sequence[memoryview]) -> None:
        with self.meter.arriving(self.nbytes, self.in_place):
            self.reader.fill(buffers)


@dataclass
class _Prefaulting(Reader):
    """Fills one chunk, readying a page at a time, so that the copy finds it in the CPU's cache."""

    reader: Reader
    prefault: Prefault
    addresses: list[int | None]

    def fill(self, buffers: Sequence[memoryview]) -> None:
        batch, nbytes = [], 0
        for buffer, address in zip(buffers, self.addresses, strict=True):
            for start in range(0, len(buffer), HUGE_PAGE):
                batch.append(piece := buffer[start : start + HUGE_PAGE])
                nbytes += len(piece)
                if address is not None:
                    self.prefault(address + start, len(piece))
                if nbytes >= HUGE_PAGE:
                    self.reader.fill(batch)
                    batch, nbytes = [], 0
        self.reader.fill(batch)


def _read_alone(source: Source, chunk: Chunk, buffer: memoryview) -> list[int]:
    """Read one chunk of a source that can seek. Returns where each op lies in the buffer."""
    places = _as_on_disk(chunk, direct=source.cached is False)
    if places and source.read_pages(buffer, chunk.offset, chunk.nbytes):
        return places
    with source.reader(chunk.offset, chunk.nbytes) as reader:
        reader.fill(_views(buffer, chunk, chunk.places))
    return chunk.places


def _views(buffer: memoryview, chunk: Chunk, places: Sequence[int]) -> list[memoryview]:
    return [buffer[at : at + op.nbytes] for at, op in zip(places, chunk.ops, strict=True)]


def _as_on_disk(chunk: Chunk, *, direct: bool) -> list[int] | None:
    """Where `read_pages` leaves a chunk's ops. `None` if that is too misaligned to cast from."""
    first = chunk.offset - (chunk.offset % PAGE if direct else 0)
    places = []
    for offset, _, _, _, cast in chunk.ops:
        if cast and (offset - first) % cast[0].itemsize:
            return None
        places.append(offset - first)
    return places
