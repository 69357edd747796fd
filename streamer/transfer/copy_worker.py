"""The worker that takes filled buffers off a queue and copies them to their device.

The queue is bounded by the pool, since each item holds one of its buffers.
"""

import queue
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from streamer.devices import HOST, casts
from streamer.devices.base import Device, Event, Run
from streamer.devices.memory import Memory
from streamer.devices.pinned import Buffer
from streamer.planning.reads import NOWHERE, Chunk
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import MiB, batches

from .allocation import Allocator
from .pool import Pool
from .tracker import BlockTracker

# Buffers that are waiting share one event, up to about a millisecond of copying.
_BATCH_BYTES = 64 * MiB
_DEVICE, _NBYTES = attrgetter("chunk.device"), attrgetter("chunk.nbytes")
_ORIGIN, _MEMORY = attrgetter("origin"), attrgetter("memory")


@dataclass(slots=True)
class StagedChunk:
    source: Source
    chunk: Chunk
    memory: Memory
    starts: Sequence[int]
    """Where each of the chunk's ops lies in `memory`."""
    buffer: Buffer | None = None
    """`None` if the bytes are a resident model's, on a GPU already."""
    origin: Device | None = None
    """That GPU."""


def runs_of(chunk: Chunk, starts: Sequence[int], allocator: Allocator) -> list[Run]:
    """The copies of a chunk whose ops lie at `starts`. It waits for the blocks' memory."""
    return [
        (start, op.nbytes, op.cast, allocator.destinations(op))
        for op, start in zip(chunk.ops, starts, strict=True)
        if op.block != NOWHERE
    ]


class CopyWorker:
    def __init__(self, job: Job, pool: Pool, allocator: Allocator, tracker: BlockTracker) -> None:
        self.pool = pool
        self._job = job
        self._allocator = allocator
        self._tracker = tracker
        self._queue: queue.SimpleQueue[StagedChunk | None] = queue.SimpleQueue()
        self.submit: Callable[[StagedChunk], None] = self._queue.put
        self._in_flight: deque[tuple[Event, list[StagedChunk]]] = deque()
        self._finished = False
        self._devices: set[Device | None] = {None}

    def copy_here(self, staged: StagedChunk) -> None:
        """Copy a chunk to host memory on the calling thread, in place of `submit`."""
        with self._job.meter.copying, casts.on_one_core():
            HOST.scatter([(staged.memory, runs_of(staged.chunk, staged.starts, self._allocator))])
        self._complete([staged])

    def finish(self) -> None:
        """No more will be submitted."""
        self._queue.put(None)

    def run(self) -> None:
        with ExitStack() as streams:
            while not self._finished:
                for device, same in groupby(self._next(), _DEVICE):
                    for batch in batches(same, _NBYTES, _BATCH_BYTES):
                        self._start(device, batch, streams)
                self._reap()
            while self._in_flight:
                self._wait()

    def discard(self) -> None:
        """After `run` has ended: let go of what a failure left."""
        self._in_flight.clear()
        while not self._queue.empty():
            self._queue.get()

    def _next(self) -> list[StagedChunk]:
        """All that has been submitted, once there is any."""
        waiting = self._queue
        # Readers may be waiting for the very buffers that are in flight.
        while self._in_flight and waiting.empty():
            self._wait()
        batch = []
        while staged := waiting.get():
            batch.append(staged)
            if waiting.empty():
                return batch
        self._finished = True
        return batch

    def _start(self, device: Device, batch: list[StagedChunk], streams: ExitStack) -> None:
        self._job.raise_if_cancelled()
        for used in {device, *map(_ORIGIN, batch)} - self._devices:
            assert used is not None
            self._devices.add(used)
            streams.enter_context(used.copying())
        allocator = self._allocator
        while self._in_flight and not allocator.is_ready(max(batch[-1].chunk.filled)):
            self._wait()
        buffers = [(it.memory, runs_of(it.chunk, it.starts, allocator)) for it in batch]
        self._job.meter.copying.start(map(id, map(_MEMORY, batch)))
        self._in_flight.append((device.scatter(buffers), batch))

    def _wait(self) -> None:
        self._in_flight[0][0].synchronize()
        self._reap(1)

    def _reap(self, known: int = 0) -> None:
        """Give back the buffers of all copies that have ended. The first `known` batches have."""
        in_flight, meter, ended = self._in_flight, self._job.meter, []
        while in_flight and (known > 0 or in_flight[0][0].query()):
            batch, known = in_flight.popleft()[1], known - 1
            meter.copying.end(map(id, map(_MEMORY, batch)))
            ended += batch
        if ended:
            self._complete(ended)

    def _complete(self, ended: list[StagedChunk]) -> None:
        for source in {it.source for it in ended}:
            source.require_unchanged()  # Once for the batch, and before any block completes.
        filled = [it.chunk.filled for it in ended]
        self._job.meter.copied.add(sum([sum(each.values()) for each in filled]))
        self.pool.release([it.buffer for it in ended if it.buffer])
        self._tracker.advance(filled)
