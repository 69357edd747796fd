"""One GPU's pinned host memory, kept between loads and shared by those that run at once.

It is a list of segments, each pinned by one call, since a copy may not span two. A segment is cut
into buffers of one size, and is cut anew when it is idle and a load wants another size.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from streamer.errors import StreamerError
from streamer.units import MiB, align

from . import memory

if TYPE_CHECKING:
    import torch

_SEGMENT_BYTES = 16 * MiB


class Buffer:
    """One staging buffer. `segment` is `None` if it is not pinned."""

    def __init__(self, array: memory.Bytes, segment: "_Segment | None" = None) -> None:
        self.array = array
        self.view = array.data
        self.segment = segment

    @cached_property
    def tensor(self) -> "torch.Tensor":
        """The same bytes, for a copy to or from a GPU."""
        import torch

        return torch.from_numpy(self.array)


@dataclass(eq=False)
class Demand:
    """What one load wants of the pool."""

    buffer_bytes: int
    count: int
    limit: int
    """The most that the whole pool may hold, unless another running load allows more."""
    growing: bool = False
    refusal: str | None = None
    stopped: bool = False


@dataclass(eq=False)
class _Segment:
    memory: memory.Bytes
    buffer_bytes: int = 0
    lent: int = 0

    def cut(self, nbytes: int) -> list[Buffer]:
        self.buffer_bytes = nbytes
        stops = range(nbytes, self.memory.nbytes + 1, nbytes)
        return [Buffer(self.memory[stop - nbytes : stop], self) for stop in stops]


class PinnedPool:
    """Any thread may call it. `cpus` are those nearest to the GPU, if the machine says."""

    def __init__(
        self,
        pin: Callable[[memory.Bytes], None],
        unpin: Callable[[memory.Bytes], None],
        cpus: Set[int] = frozenset(),
    ) -> None:
        self._pin = pin
        self._unpin = unpin
        self._cpus = cpus
        self._segments: list[_Segment] = []
        self._demands: list[Demand] = []
        self._free: defaultdict[int, list[Buffer]] = defaultdict(list)
        """By size. The last to come back goes out first, as it may be in the CPU's cache."""
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._resizing = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(segment.memory.nbytes for segment in self._segments)

    def join(self, demand: Demand) -> bool:
        """Register a load, and shrink to its limit. True if the pool should now `grow` for it."""
        with self._changed:
            self._demands.append(demand)
        while self._drop(lambda _: self.nbytes > self._limit()):
            pass
        with self._changed:
            demand.growing = self._shortfall(demand) > 0
        return demand.growing

    def leave(self, demand: Demand) -> None:
        with self._changed:
            self._demands.remove(demand)

    def grow(self, demand: Demand) -> None:
        """Pin a segment at a time, while the load reads into those that are there.

        Call it on a thread that then ends. It moves the thread to the GPU's CPUs, since a page
        lies on the NUMA node that first touches it. And a refusal to pin stays the thread's last
        CUDA error, which torch would raise at its next kernel.
        """
        try:
            if near := self._cpus & os.sched_getaffinity(0):
                with suppress(OSError):
                    os.sched_setaffinity(0, near)
            with self._resizing:
                while not demand.stopped and self._grow_once(demand):
                    pass
        except StreamerError as error:
            demand.refusal = str(error)
        finally:
            with self._changed:
                demand.growing = False
                self._changed.notify_all()

    def take_now(self, demand: Demand) -> Buffer | None:
        with self._lock:
            return self._lend(demand.buffer_bytes)

    def take(self, demand: Demand, patience: float) -> Buffer | None:
        """`None` if pinning was refused, or others keep every buffer for `patience` seconds."""
        with self._changed:
            buffer = self._lend(demand.buffer_bytes)
            while buffer is None and demand.growing and not demand.stopped:
                self._changed.wait()
                buffer = self._lend(demand.buffer_bytes)
            if buffer is None and demand.refusal is None:
                found = self._changed.wait_for(
                    lambda: demand.stopped or self._lend(demand.buffer_bytes), patience
                )
                buffer = found if isinstance(found, Buffer) else None
            return buffer

    def give_back(self, buffers: Iterable[Buffer]) -> None:
        with self._lock:
            for buffer in buffers:
                assert buffer.segment is not None
                self._free[buffer.segment.buffer_bytes].append(buffer)
                buffer.segment.lent -= 1
            self._changed.notify_all()

    def stop(self, demand: Demand) -> None:
        """End the load's waits, and the growth for it."""
        with self._changed:
            demand.stopped = True
            self._changed.notify_all()

    def _lend(self, nbytes: int) -> Buffer | None:
        free = self._free[nbytes]
        if not free:
            idle = (it for it in self._segments if not it.lent and it.memory.nbytes >= nbytes)
            if (segment := next(idle, None)) is None:
                return None
            self._withdraw(segment)
            free += segment.cut(nbytes)
        buffer = free.pop()
        assert buffer.segment is not None
        buffer.segment.lent += 1
        return buffer

    def _withdraw(self, segment: _Segment) -> None:
        free = self._free[segment.buffer_bytes]
        free[:] = [buffer for buffer in free if buffer.segment is not segment]

    def _limit(self) -> int:
        return max(demand.limit for demand in self._demands)

    def _shortfall(self, demand: Demand) -> int:
        """The bytes that are missing for every running load to have all of its buffers."""
        size, limit = demand.buffer_bytes, self._limit()
        wanted = align(sum(it.count * it.buffer_bytes for it in self._demands), size)
        usable = sum(segment.memory.nbytes // size for segment in self._segments) * size
        return min(wanted, limit - limit % size) - usable

    def _grow_once(self, demand: Demand) -> bool:
        size = demand.buffer_bytes
        with self._changed:
            shortfall, room = self._shortfall(demand), self._limit() - self.nbytes
        if shortfall <= 0:
            return False
        if room < size:
            return self._drop(lambda segment: segment.memory.nbytes % size > 0)
        nbytes = min(shortfall, room, max(size, _SEGMENT_BYTES)) // size * size
        region = memory.allocate_for_dma(nbytes)
        self._pin(region)
        with self._changed:
            self._segments.append(_Segment(region))
            self._changed.notify_all()
        return True

    def _drop(self, unwanted: Callable[[_Segment], bool]) -> bool:
        """Unpin one idle segment that is `unwanted`, if there is any."""
        with self._changed:
            segment = next((it for it in self._segments if not it.lent and unwanted(it)), None)
            if segment is None:
                return False
            self._segments.remove(segment)
            self._withdraw(segment)
        self._unpin(segment.memory)
        return True


def cpus_near(pci_address: str, root: Path = Path("/sys")) -> frozenset[int]:
    """The CPUs of a PCI device's NUMA node. Empty if the machine does not say, as in most VMs."""
    try:
        node = int((root / "bus/pci/devices" / pci_address / "numa_node").read_text())
        listed = (root / f"devices/system/node/node{node}/cpulist").read_text()
    except (OSError, ValueError):
        return frozenset()
    spans = [span.split("-") for span in listed.strip().split(",") if span]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
