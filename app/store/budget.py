"""Counting the memory that weights take, from a load's admission until its last user is done."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from streamer.devices import HOST, Device
from streamer.devices.memory import HUGE_PAGE
from streamer.errors import BudgetError
from streamer.resident.segments import HostSegment, Segment
from streamer.runtime.capacity import cgroups, resident_memory
from streamer.units import GiB, MiB

from ..logs import event
from .reserve import Reserve

_GPU_HEADROOM = GiB  # The daemon's CUDA context, and the inputs of casts.
_SWEEP_SECONDS = 1.0
_REFILL_BYTES = 16 * MiB  # At a time, since a load that takes the reserve waits for the step.
_REFILL_SECONDS, _RETRY_SECONDS = 0.1, 30.0
_closer = ThreadPoolExecutor(1, "closer")  # Freeing gigabytes takes too long for the loop.


@dataclass(eq=False, kw_only=True)
class Allocation:
    """One copy of one model's weights, in one tier."""

    device: Device
    nbytes: int
    """What counts against the budget."""
    size: int
    """The size of the segment, which includes padding."""
    scratch: bool = False
    """True for a load's working memory, such as parsed headers, which no budget counts."""
    takes_reserve: bool = False
    room: Future[None] | None = None
    """Done once the reserve has made way for it, or has become its segment."""
    segment: Segment | None = None
    table: bytes = b""
    """Where its tensors lie. Empty until it is filled and sealed."""
    users: int = 0

    @property
    def tier(self) -> str:
        return "host" if self.device.is_host else "gpu"

    @property
    def in_use(self) -> bool:
        return self.users > 0 or (self.segment is not None and self.segment.is_lent())


@dataclass
class MemoryBudget:
    """The budgets, one for the host and one for each GPU, and all that counts against them."""

    host_limit: int
    gpu_limit: int | None
    headroom: int
    """Host memory to leave free for staging buffers and the daemon's other work."""
    folder_free: Callable[[], int] | None
    """The free space of `--state-dir`, if there is one."""
    reserve_limit: int = 0

    def __post_init__(self) -> None:
        self._limits = {HOST.name: self.host_limit}
        self._held: set[Allocation] = set()
        self._used: Counter[str] = Counter()
        # The few that a load must look at, so that its cost does not grow with the models held.
        self._filling: set[Allocation] = set()
        self._released: set[Allocation] = set()
        self._closing: dict[Allocation, asyncio.Future[None]] = {}
        self.reserve = Reserve(_closer)
        self._making_way: Future[None] | None = None

    def limit(self, device: Device) -> int:
        # Measure a GPU only once a load wants it, since that creates a CUDA context on it.
        if device.name not in self._limits:
            whole = max(0, device.available() + device.used() - _GPU_HEADROOM)
            self._limits[device.name] = whole if self.gpu_limit is None else self.gpu_limit
        return self._limits[device.name]

    def used(self, device_name: str) -> int:
        """Without the reserve, which gives way to anything else."""
        return self._used[device_name]

    def obtainable(self, wanted: Allocation) -> int:
        """What the machine can really still give. A budget knows nothing of other processes."""
        device = wanted.device
        self._filling = {it for it in self._filling if not it.table}
        filling = [it for it in self._filling if it.device.name == device.name]
        free = device.available() - _promised(filling) - (self.headroom if device.is_host else 0)
        if not device.is_host:
            return free
        if self.folder_free and not wanted.scratch:
            in_folder = [it for it in filling if not it.scratch]
            free = min(free, self.folder_free() - _promised(in_folder))
        return free + self.reserve.nbytes

    def by_tier(self) -> dict[str, dict[str, int] | None]:
        def total(names: list[str]) -> dict[str, int]:
            budget = sum(self._limits[name] for name in names)
            return {"budget": budget, "used": sum(map(self.used, names))}

        gpus = [name for name in self._limits if name != HOST.name]
        host = total([HOST.name])
        if self.reserve_limit:
            host |= {"used": host["used"] + self.reserve.nbytes, "reserve": self.reserve.nbytes}
        return {"host": host, "gpu": total(gpus) if gpus else None}

    def released_by_tier(self) -> dict[str, int]:
        """The memory that no model owns, but that is still in use."""
        released = self._released
        return {t: sum(it.nbytes for it in released if it.tier == t) for t in ("host", "gpu")}

    def add(self, allocation: Allocation) -> None:
        self._held.add(allocation)
        self._used[allocation.device.name] += allocation.nbytes
        if not allocation.table:
            self._filling.add(allocation)
        if allocation.device.is_host:
            self._make_way(allocation)

    @contextmanager
    def using(self, allocation: Allocation) -> Iterator[Segment]:
        """Keep a filled allocation open and counted, even if its model is unloaded meanwhile."""
        assert allocation.segment is not None and allocation in self._held
        allocation.users += 1
        try:
            yield allocation.segment
        finally:
            allocation.users -= 1
            self._free_if_unused(allocation)

    def release(self, allocation: Allocation) -> None:
        """Call once no model owns it. It is freed when its last user is done."""
        self._filling.discard(allocation)
        if allocation in self._held:
            self._released.add(allocation)
        self._free_if_unused(allocation)

    async def wait_until_freed(self) -> None:
        """Free every released allocation that is no longer in use, and wait for that."""
        for allocation in list(self._released):
            self._free_if_unused(allocation)
        if self._closing:
            await asyncio.wait(list(self._closing.values()))
        if self._making_way and not self._making_way.done():
            await asyncio.wait([asyncio.wrap_future(self._making_way)])

    async def keep_sweeping(self) -> None:
        """Poll, since the clients of an earlier daemon cannot tell this one when they detach."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self.wait_until_freed()

    async def keep_reserve(
        self, new_segment: Callable[[int], HostSegment], is_busy: Callable[[], bool]
    ) -> None:
        """Refill the reserve while no load runs, and shrink it if other processes want memory."""
        reserve, make_segment = self.reserve, partial(new_segment, self.reserve_limit)
        try:
            while self.reserve_limit:
                room, pause = self._room_for_reserve(), _REFILL_SECONDS
                if room < reserve.nbytes:
                    self._making_way = reserve.shrink(room)
                elif room > reserve.nbytes and not (self._filling or is_busy()):
                    try:
                        await reserve.grow(min(room, reserve.nbytes + _REFILL_BYTES), make_segment)
                        continue
                    except (BudgetError, OSError) as error:
                        event("reserve_failed", logging.WARNING, message=str(error))
                        pause = _RETRY_SECONDS
                        self._drop_reserve()
                await asyncio.sleep(pause)
        finally:
            self._drop_reserve()

    def _make_way(self, allocation: Allocation) -> None:
        reserve = self.reserve
        if allocation.takes_reserve and reserve.suits(allocation.size):
            allocation.segment, self._making_way = reserve.take(allocation.size)
        elif reserve.nbytes and (room := self._room_for_reserve()) < reserve.nbytes:
            self._making_way = reserve.shrink(room)
        elif self._making_way and self._making_way.done():
            self._making_way = None
        allocation.room = self._making_way

    def _drop_reserve(self) -> None:
        if self.reserve.nbytes:
            self._making_way = self.reserve.shrink(0)

    def _room_for_reserve(self) -> int:
        free = self.obtainable(Allocation(device=HOST, nbytes=0, size=0))
        room = min(self.reserve_limit, self.host_limit - self.used(HOST.name), free)
        return max(0, room - room % HUGE_PAGE)

    def _free_if_unused(self, allocation: Allocation) -> None:
        if allocation not in self._released or allocation.in_use:
            return
        self._held.remove(allocation)
        self._released.remove(allocation)
        segment, allocation.segment = allocation.segment, None
        if segment is None:
            return self._forget(allocation)
        closing = asyncio.get_running_loop().run_in_executor(_closer, segment.close)
        closing.add_done_callback(lambda _: self._forget(allocation))
        self._closing[allocation] = closing

    def _forget(self, allocation: Allocation) -> None:
        self._closing.pop(allocation, None)
        self._used[allocation.device.name] -= allocation.nbytes


def _promised(filling: list[Allocation]) -> int:
    """The memory that loads in flight have been granted, but have not taken yet."""
    return sum(it.size - (it.segment.allocated() if it.segment else 0) for it in filling)


def default_host_budget(headroom: int) -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = min([machine, *(group.limit for group in cgroups())])
    return max(0, limit - resident_memory().now - headroom)
