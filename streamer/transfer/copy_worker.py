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

import torch

from streamer.devices.base import Device, Event
from streamer.devices.copies import Run, batches
from streamer.devices.cuda import cuda_faults
from streamer.devices.pinned import Buffer
from streamer.planning.reads import NOWHERE, Step
from streamer.runtime.job import Job
from streamer.units import MiB

from .allocation import Allocator
from .pool import Pool

# Buffers that are waiting share one event, up to about a millisecond of copying.
_BATCH_BYTES = 64 * MiB
_DEVICE, _NBYTES = attrgetter("step.device"), attrgetter("step.nbytes")
_ORIGIN, _STAGED = attrgetter("origin"), attrgetter("staged")


@dataclass(slots=True)
class Filled:
    step: Step
    staged: torch.Tensor
    starts: Sequence[int]
    """Where each of the step's parts lies in `staged`."""
    buffer: Buffer | None = None
    """`None` if the bytes are a resident model's, on a GPU already."""
    origin: Device | None = None
    """That GPU."""


def runs_of(step: Step, starts: Sequence[int], allocator: Allocator) -> list[Run]:
    """The copies of a step whose parts lie at `starts`. It waits for the blocks' memory."""
    return [
        (start, part.nbytes, part.cast, allocator.pieces(part))
        for part, start in zip(step.parts, starts, strict=True)
        if part.block != NOWHERE
    ]


class Copier:
    def __init__(
        self, job: Job, pool: Pool, allocator: Allocator, landed: Callable[[list[Step]], None]
    ) -> None:
        self.pool = pool
        self._job = job
        self._allocator = allocator
        self._landed = landed
        self._queue: queue.SimpleQueue[Filled | None] = queue.SimpleQueue()
        self.submit: Callable[[Filled], None] = self._queue.put
        self._in_flight: deque[tuple[Event, list[Filled]]] = deque()
        self._finished = False
        self._devices: set[Device | None] = {None}

    def finish(self) -> None:
        """No more will be submitted."""
        self._queue.put(None)

    def run(self) -> None:
        with cuda_faults(), ExitStack() as streams:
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

    def _next(self) -> list[Filled]:
        """All that has been submitted, once there is any."""
        waiting = self._queue
        # Readers may be waiting for the very buffers that are in flight.
        while self._in_flight and waiting.empty():
            self._wait()
        batch = []
        while filled := waiting.get():
            batch.append(filled)
            if waiting.empty():
                return batch
        self._finished = True
        return batch

    def _start(self, device: Device, batch: list[Filled], streams: ExitStack) -> None:
        self._job.raise_if_cancelled()
        for used in {device, *map(_ORIGIN, batch)} - self._devices:
            assert used is not None
            self._devices.add(used)
            streams.enter_context(used.copying())
        allocator = self._allocator
        while self._in_flight and not allocator.is_ready(batch[-1].step.blocks[-1]):
            self._wait()
        chunks = [(it.staged, runs_of(it.step, it.starts, allocator)) for it in batch]
        self._job.meter.copying.start(map(id, map(_STAGED, batch)))
        self._in_flight.append((device.scatter(chunks), batch))

    def _wait(self) -> None:
        self._in_flight[0][0].synchronize()
        self._reap(1)

    def _reap(self, known: int = 0) -> None:
        """Give back the buffers of all copies that have ended. The first `known` batches have."""
        in_flight, meter, ended = self._in_flight, self._job.meter, []
        while in_flight and (known > 0 or in_flight[0][0].query()):
            batch, known = in_flight.popleft()[1], known - 1
            meter.copying.end(map(id, map(_STAGED, batch)))
            ended += batch
        if ended:
            steps = [filled.step for filled in ended]
            meter.copied.add(sum([step.wanted_bytes for step in steps]))
            self.pool.release([filled.buffer for filled in ended if filled.buffer])
            self._landed(steps)
