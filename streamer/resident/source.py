"""A resident model as a checkpoint that the pipeline can load."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch

from streamer.devices import Device, memory, open_device, vmm
from streamer.devices.copies import SMALL_BYTES, batches
from streamer.formats.index import Index, TensorEntry
from streamer.runtime.collector import collector_paused
from streamer.sources.base import Reader, Source
from streamer.sources.local import FileSource

from .table import decode_table


class ResidentSource(Source):
    """Its descriptor must stay open while it is in use. A mapping keeps `lease` alive."""

    @abstractmethod
    def mapping(self) -> torch.Tensor:
        """All its bytes, where they lie. Writing to them changes no one else's."""


class HostResident(FileSource, ResidentSource):
    """Read as a file: pinning its mapping would make a private copy of every page."""

    def __init__(self, fd: int, name: str, lease: object = None) -> None:
        super().__init__(fd, name)
        self._lease = lease

    def mapping(self) -> torch.Tensor:
        return torch.from_numpy(memory.map_private(self.fd, self.size, self._lease))


class GpuResident(ResidentSource):
    """Loads to a GPU copy from its mapping. Only those to the host read it."""

    def __init__(self, card: int, fd: int, size: int, name: str, lease: object = None) -> None:
        self.name = name
        self.size = size
        self.version = None
        self._card = card
        self._block = vmm.map_descriptor(card, fd, size, writable=False, keep=lease)

    @cached_property
    def device(self) -> Device:
        return open_device(self._card)

    def mapping(self) -> torch.Tensor:
        return self._block

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _Download(self.device, self._block[offset : offset + nbytes])


class _Download(Reader):
    def __init__(self, device: Device, rest: torch.Tensor) -> None:
        self._device = device
        self._rest = rest

    def fill(self, buffers: Sequence[memoryview]) -> None:
        """Small neighbours come down in one copy, and are parted on the host."""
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


def resident_index(source: ResidentSource, table: bytes) -> Index:
    with collector_paused():
        entries = [
            TensorEntry(name, dtype, shape, source, start, nbytes, view)
            for name, dtype, shape, start, nbytes, view in decode_table(table)
        ]
    return Index(entries, [source], "resident")
