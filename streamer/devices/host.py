"""Host memory, as numpy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamer.runtime.capacity import available_memory, resident_memory
from streamer.units import KiB

from . import casts, memory
from .base import Device, Event, Scatter, StridedCopy
from .memory import Bytes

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

    def allocate(self, nbytes: int) -> Bytes:
        if nbytes >= _SMALLEST_MAPPING:
            return memory.allocate(nbytes)
        room = np.empty(nbytes + self.alignment, np.uint8)
        start = -memory.address_of(room) % self.alignment
        return room[start : start + nbytes]

    def bytes_of(self, tensor: Any) -> Bytes:
        if isinstance(tensor, np.ndarray):
            return tensor
        # Not `.numpy()`, which would make the tensor's storage unresizable.
        return memory.bytes_at(tensor.data_ptr(), tensor.nbytes, tensor)

    def scatter(self, buffers: Sequence[Scatter]) -> Event:
        for buffer, runs in buffers:
            for start, nbytes, cast, (destination,) in runs:
                source = buffer[start : start + nbytes]
                if cast is None:
                    destination[:] = source
                else:
                    stored, final = (_element_type(dtype.itemsize) for dtype in cast)
                    casts.cast(destination.view(final), source.view(stored), cast)
        return _Done()

    def gather(self, copies: Sequence[StridedCopy]) -> Event:
        for destination, source, region, cast in copies:
            sizes, strides, steps = zip(*region.axes or [(1, 0, 0)], strict=True)
            stored = _element_type(region.itemsize)
            final = _element_type(cast[1].itemsize) if cast else stored
            into = np.ndarray(sizes, final, destination, region.start, steps)
            elements = np.ndarray(sizes, stored, source, region.offset, strides)
            if cast is None:
                into[...] = elements
            else:
                casts.cast(into, elements, cast)
        return _Done()


HOST = HostDevice()


def _element_type(itemsize: int) -> str:
    """One whose copies keep every bit."""
    return f"i{itemsize}" if itemsize <= 8 else f"V{itemsize}"
