"""A model in a daemon's GPU memory. Importing this imports torch."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from streamer.devices import Device, open_device, vmm
from streamer.devices.copies import SMALL_BYTES
from streamer.devices.tensors import as_tensor
from streamer.sources.base import Reader, Source
from streamer.units import batches

if TYPE_CHECKING:
    import torch


class GpuResident(Source):
    """Loads to a GPU copy from its mapping, which keeps `lease` alive. Other loads read it."""

    gpu: int

    def __init__(self, gpu: int, fd: int, size: int, name: str, lease: object = None) -> None:
        self.name, self.size, self.version, self.gpu = name, size, None, gpu
        self._memory = vmm.map_descriptor(gpu, fd, size, writable=False, keep=lease)

    @cached_property
    def _device(self) -> Device:
        return open_device(self.gpu)

    def map(self) -> "torch.Tensor":
        return self._memory

    def release(self) -> None:
        """Let go of the mapping and its lease, which then last only for as long as tensors do."""
        del self._memory

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _Download(self._device, self._memory[offset : offset + nbytes])


class _Download(Reader):
    def __init__(self, device: Device, rest: "torch.Tensor") -> None:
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
        as_tensor(np.frombuffer(buffer, np.uint8)).copy_(self._rest[: len(buffer)])
        self._rest = self._rest[len(buffer) :]
