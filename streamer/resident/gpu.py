"""A resident model in GPU memory, for the daemon that holds it."""

import os
import socket
import threading

import torch

from streamer.devices import vmm
from streamer.devices.memory import address_of
from streamer.errors import DeviceError
from streamer.runtime.job import Job
from streamer.units import MiB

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
