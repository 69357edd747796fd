"""The worker that takes filled buffers off a bounded queue and copies them to their device."""

import queue
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch

from .devices.base import Device, Event
from .devices.cuda import cuda_faults
from .job import Job
from .plan import Step
from .pool import Buffer, Pool


class Filled(NamedTuple):
    step: Step
    buffer: Buffer
    device: Device
    pairs: list[tuple[torch.Tensor, torch.Tensor]]


class Copier:
    def __init__(self, job: Job, pool: Pool, landed: Callable[[Step], None]) -> None:
        self.pool = pool
        self._job = job
        self._landed = landed
        # No `put` can block: there is room for every buffer, and for `finish` and a stop.
        self._queue: queue.Queue[Filled | None] = queue.Queue(pool.count + 2)
        self._in_flight: list[tuple[Event, Filled]] = []

    def submit(self, filled: Filled) -> None:
        self._queue.put_nowait(filled)

    def finish(self) -> None:
        """No more will be submitted."""
        self._queue.put_nowait(None)

    def run(self) -> None:
        devices: set[Device] = set()
        # A copy cannot be cancelled. Its buffer and its destination must outlive it.
        with cuda_faults(), ExitStack() as drains:
            while filled := self._next():
                self._job.check()
                if filled.device not in devices:
                    devices.add(filled.device)
                    drains.callback(filled.device.drain)
                self._job.meter.copying.start(id(filled.buffer))
                self._in_flight.append((filled.device.copy(filled.pairs), filled))
                del filled  # It holds on to its destinations.
                self._reap()
            while self._in_flight:
                self._wait()

    def discard(self) -> None:
        """After `run` has ended: let go of what a failure left."""
        self._in_flight.clear()
        while not self._queue.empty():
            self._queue.get()

    def _next(self) -> Filled | None:
        # Readers may be waiting for the very buffers that are in flight.
        while self._in_flight and self._queue.empty():
            self._wait()
        return self._queue.get()

    def _wait(self) -> None:
        self._in_flight[0][0].synchronize()
        self._reap()

    def _reap(self) -> None:
        running = []
        for event, filled in self._in_flight:
            if not event.query():
                running.append((event, filled))
                continue
            self._job.meter.copying.end(id(filled.buffer))
            self._job.meter.copied.add(filled.step.wanted_bytes)
            self.pool.release(filled.buffer)
            self._landed(filled.step)
        self._in_flight = running
