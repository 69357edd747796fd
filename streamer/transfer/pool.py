"""One load's staging buffers: pinned ones from its GPU's pool, or else pageable ones of its own."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from streamer.devices import Device, memory
from streamer.devices.pinned import Buffer, Demand
from streamer.runtime.job import Job, Stopped
from streamer.runtime.workers import start_thread

# Another load may hold every pinned buffer while its source is silent.
_PATIENCE_SECONDS = 0.5


class Pool:
    """Lends at most `count` buffers at once, to any thread. It takes no memory until asked."""

    def __init__(self, job: Job, device: Device, buffer_bytes: int, count: int) -> None:
        self._job = job
        self._pinned = device.pool
        self._demand = Demand(buffer_bytes, count, job.config.staging_bytes)
        self._turns: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(count):
            self._turns.put(True)
        self._lent: dict[int, Buffer] = {}
        self._own: queue.SimpleQueue[Buffer] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._joined = self._pageable = self._warned = False
        self._grower: threading.Thread | None = None

    def acquire(self) -> Buffer:
        try:
            granted = self._turns.get_nowait()
        except queue.Empty:
            with self._job.meter.waiting:
                granted = self._turns.get()
        if not granted:
            self.wake()
            raise Stopped
        buffer = self._pinned.take_now(self._demand) if self._pinned and self._joined else None
        buffer = buffer or self._take_pinned() or self._take_pageable()
        self._lent[id(buffer)] = buffer
        return buffer

    def release(self, buffers: Sequence[Buffer]) -> None:
        """Take buffers back. Call it only once their reads and their copies have all ended."""
        # `close` may have taken some back.
        lent = [buffer for buffer in buffers if self._lent.pop(id(buffer), None)]
        if self._pinned is not None:
            self._pinned.give_back([buffer for buffer in lent if buffer.segment])
        for buffer in lent:
            if buffer.segment is None:
                self._own.put(buffer)
            self._turns.put(True)

    @contextmanager
    def borrowed(self) -> Iterator[Buffer]:
        """Lend a buffer to a body that waits for its own copies before it ends."""
        buffer = self.acquire()
        try:
            yield buffer
        finally:
            self.release([buffer])

    def upload(self, destination: Any, source: memory.Bytes) -> Any:
        """Copy host bytes to flat GPU bytes on the current stream, and wait for that."""
        size = self._demand.buffer_bytes
        with self.borrowed() as buffer:
            for start in range(0, len(source), size):
                piece = source[start : start + size]
                buffer.array[: len(piece)] = piece
                destination[start : start + size].copy_(buffer.tensor[: len(piece)])
        return destination

    def wake(self) -> None:
        self._turns.put(False)
        if self._pinned is not None:
            self._pinned.stop(self._demand)

    def close(self) -> None:
        """Call once no read or copy is running. It takes back what a failure left lent."""
        self.release(list(self._lent.values()))
        while not self._own.empty():
            self._own.get()
        if self._grower is not None:
            self._grower.join()  # So that the next such load has nothing to pin.
        if self._pinned is not None and self._joined:
            self._pinned.leave(self._demand)

    def _take_pinned(self) -> Buffer | None:
        if self._pinned is None:
            return None
        with self._lock:
            if not self._joined:
                self._joined = True
                if self._pinned.join(self._demand):
                    self._grower = start_thread(partial(self._pinned.grow, self._demand))
        if buffer := self._pinned.take(self._demand, 0):
            return buffer
        with self._job.meter.waiting:
            return None if self._pageable else self._pinned.take(self._demand, _PATIENCE_SECONDS)

    def _take_pageable(self) -> Buffer:
        self._job.raise_if_cancelled()
        with self._lock:
            self._pageable, self._job.meter.path = True, "staged"
            if self._demand.refusal is not None and not self._warned:
                self._warned = True
                self._job.warn(
                    f"copies go through pageable memory, which is slower: {self._demand.refusal}"
                )
        try:
            return self._own.get_nowait()
        except queue.Empty:
            return Buffer(memory.allocate_for_dma(self._demand.buffer_bytes))


@contextmanager
def open_pool(job: Job, device: Device, buffer_bytes: int, count: int) -> Iterator[Pool]:
    with closing(Pool(job, device, buffer_bytes, count)) as pool, job.on_cancel(pool.wake):
        yield pool
