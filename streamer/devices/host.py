"""Host memory."""

from collections.abc import Sequence

import torch

from streamer.units import KiB

from . import memory
from .base import Device, Event
from .capacity import available_memory, resident_memory
from .copies import Pair

# A mapping of its own goes back to the kernel when dropped, which malloc's memory may not.
_SMALLEST_MAPPING = 256 * KiB


class _Done:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class HostDevice(Device):
    name = "cpu"
    alignment = 64
    is_host = True

    def available(self) -> int:
        return available_memory()

    def used(self) -> int:
        return resident_memory().now

    def allocate(self, nbytes: int) -> torch.Tensor:
        if nbytes < _SMALLEST_MAPPING:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return torch.from_numpy(memory.allocate(nbytes))

    def copy(self, pairs: Sequence[Pair]) -> Event:
        for destination, staged in pairs:
            destination.copy_(staged)
        return _Done()


HOST = HostDevice()


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """A contiguous host tensor's bytes. Unlike `.numpy()`, this leaves its storage resizable."""
    return memory.bytes_at(tensor.data_ptr(), tensor.nbytes, tensor).data
