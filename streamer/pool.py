"""The fixed pool of staging buffers."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from . import memory
from .devices import Device
from .job import Job, Stopped


class Buffer(NamedTuple):
    """The same bytes, as a reader and as a copy see them."""

    view: memoryview
    tensor: torch.Tensor


class Pool:
    def __init__(self, job: Job, region: memory.Bytes, buffer_bytes: int) -> None:
        self._job = job
        self._free: queue.SimpleQueue[Buffer | None] = queue.SimpleQueue()
        self.count = region.nbytes // buffer_bytes
        for number in range(self.count):
            piece = region[number * buffer_bytes : (number + 1) * buffer_bytes]
            self._free.put(Buffer(piece.data, torch.from_numpy(piece)))

    def acquire(self) -> Buffer:
        try:
            buffer = self._free.get_nowait()
        except queue.Empty:
            with self._job.meter.waiting:
                buffer = self._free.get()
        if buffer is None:
            self.wake()
            raise Stopped
        return buffer

    def release(self, buffer: Buffer) -> None:
        """Only once the buffer's read and its copy have both ended."""
        self._free.put(buffer)

    def wake(self) -> None:
        self._free.put(None)

    def empty(self) -> None:
        while not self._free.empty():
            self._free.get()


@contextmanager
def open_pool(job: Job, device: Device, nbytes: int, buffer_bytes: int) -> Iterator[Pool]:
    region = memory.allocate_for_dma(nbytes)
    pool = Pool(job, region, buffer_bytes)
    try:
        with device.pinned(region), job.waking(pool.wake):
            yield pool
    finally:
        pool.empty()
