"""A resident model in GPU memory, for the daemon that holds it and the clients that map it."""

import os
import socket
import threading
from collections.abc import Sequence
from functools import cached_property

import torch

from streamer.devices import Device, open_device, vmm
from streamer.devices.copies import SMALL_BYTES
from streamer.devices.memory import address_of
from streamer.errors import DeviceError
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import MiB, batches

from .segments import Segment

_COPY_BYTES = 64 * MiB


class GpuSegment(Segment):
    gpu: int

    def __init__(self, gpu: int, nbytes: int) -> None:
        self.gpu = gpu
        self.fd, self.size = vmm.create(gpu, nbytes)
        self._readable: torch.Tensor | None = None
        self._mapping = threading.Lock()

    def writable(self) -> torch.Tensor:
        return vmm.map_descriptor(self.gpu, self.fd, self.size, writable=True)

    def readable(self) -> torch.Tensor:
        """One mapping, kept until the segment is closed, serves every reader."""
        with self._mapping:
            if self._readable is None:
                self._readable = vmm.map_descriptor(self.gpu, self.fd, self.size, writable=False)
            return self._readable

    def copy_to(self, job: Job, new: Segment) -> None:
        """Fill a host segment byte for byte, so that the same table describes it."""
        source, destination = self.readable(), new.writable()
        for start in range(0, new.size, _COPY_BYTES):
            job.raise_if_cancelled()
            part = destination[start : start + _COPY_BYTES]
            new.prefault(address_of(part), len(part))
            torch.from_numpy(part).copy_(source[start : start + len(part)])

    def close(self) -> None:
        self._readable = None
        super().close()


def prove_gpu_sharing(gpu: int) -> None:
    """Write a small segment, pass it over a socket and read it back, or raise `DeviceError`."""
    pattern = torch.arange(4096, device="cpu").remainder(251).to(torch.uint8)
    segment = GpuSegment(gpu, len(pattern))
    try:
        segment.writable()[: len(pattern)].copy_(pattern)
        left, right = socket.socketpair()
        with left, right:
            socket.send_fds(left, [b"."], [segment.fd])
            _, (fd,), _, _ = socket.recv_fds(right, 1, 1)
    finally:
        segment.close()
    try:
        seen = vmm.map_descriptor(gpu, fd, segment.size, writable=False)[: len(pattern)].cpu()
    finally:
        os.close(fd)
    if not torch.equal(seen, pattern):
        raise DeviceError(f"memory shared on cuda:{gpu} read back wrong; load to cpu")


class GpuResident(Source):
    """Loads to a GPU copy from its mapping, which keeps `lease` alive. Other loads read it."""

    gpu: int

    def __init__(self, gpu: int, fd: int, size: int, name: str, lease: object = None) -> None:
        self.name, self.size, self.version, self.gpu = name, size, None, gpu
        self._memory = vmm.map_descriptor(gpu, fd, size, writable=False, keep=lease)

    @cached_property
    def _device(self) -> Device:
        return open_device(self.gpu)

    def map(self) -> torch.Tensor:
        return self._memory

    def release(self) -> None:
        """Let go of the mapping and its lease, which then last only for as long as tensors do."""
        del self._memory

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _Download(self._device, self._memory[offset : offset + nbytes])


class _Download(Reader):
    def __init__(self, device: Device, rest: torch.Tensor) -> None:
        self._device = device
        self._rest = rest

    def fill(self, buffers: Sequence[memoryview]) -> None:
        """Small neighbours come down in one copy, and are split on the host."""
        with self._device.copying():
            for batch in batches(filter(None, buffers), len, SMALL_BYTES):
                if len(batch) == 1:
                    self._download(batch[0])
                    continue
                self._download(both := memoryview(bytearray(sum(map(len, batch)))))
                for buffer in batch:
                    buffer[:], both = both[: len(buffer)], both[len(buffer) :]

    def _download(self, buffer: memoryview) -> None:
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(self._rest[: len(buffer)])
        self._rest = self._rest[len(buffer) :]
