"""Counting the memory that weights take, from a load's admission until its last user lets go."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from streamer.devices import HOST, Device
from streamer.resident.segments import Segment
from streamer.runtime.capacity import cgroups, resident_memory
from streamer.units import GiB

_CARD_HEADROOM = GiB  # The daemon's CUDA context, and the inputs of casts.
_SWEEP_SECONDS = 1.0


@dataclass(eq=False, kw_only=True)
class Holding:
    """One copy of one model's weights, in one tier."""

    device: Device
    nbytes: int
    """What counts against the budget."""
    size: int
    """The same with padding: what the segment takes."""
    scratch: bool = False
    """Not weights, but memory that a load is about to take for its own work."""
    segment: Segment | None = None
    table: bytes = b""
    """Where its tensors lie. Empty until it is filled and sealed."""
    users: int = 0
    released: bool = False
    """No model has it any more, so it goes with its last user."""

    @property
    def tier(self) -> str:
        return "host" if self.device.is_host else "gpu"

    @property
    def in_use(self) -> bool:
        return self.users > 0 or (self.segment is not None and self.segment.is_lent())


class Holdings:
    """The budgets, one for the host and one for each card, and all that counts against them."""

    def __init__(
        self,
        host_budget: int,
        gpu_budget: int | None,
        host_free: Callable[[], int],
        folder_free: Callable[[], int] | None,
    ) -> None:
        self._budgets = {HOST.name: host_budget}
        self._gpu_budget = gpu_budget
        self._host_free = host_free
        self._folder_free = folder_free
        self._held: set[Holding] = set()
        self._closing: dict[Holding, asyncio.Task[None]] = {}

    def budget(self, device: Device) -> int:
        # A card is first asked when it is first wanted, since asking makes a context on it.
        if device.name not in self._budgets:
            whole = max(0, device.available() + device.used() - _CARD_HEADROOM)
            self._budgets[device.name] = whole if self._gpu_budget is None else self._gpu_budget
        return self._budgets[device.name]

    def on(self, device_name: str) -> list[Holding]:
        return [it for it in (*self._held, *self._closing) if it.device.name == device_name]

    def used(self, device_name: str) -> int:
        return sum(holding.nbytes for holding in self.on(device_name))

    def obtainable(self, wanted: Holding) -> int:
        """What the machine can really still give. A budget knows nothing of other processes."""
        device = wanted.device
        pending = [it for it in self.on(device.name) if not it.table and not it.released]
        if not device.is_host:
            return device.available() - _promised(pending)
        free = self._host_free() - _promised(pending)
        if self._folder_free is None or wanted.scratch:
            return free
        return min(free, self._folder_free() - _promised([it for it in pending if not it.scratch]))

    def by_tier(self) -> dict[str, dict[str, int] | None]:
        def total(names: list[str]) -> dict[str, int]:
            return {
                "budget": sum(self._budgets[name] for name in names),
                "used": sum(map(self.used, names)),
            }

        cards = [name for name in self._budgets if name != HOST.name]
        return {"host": total([HOST.name]), "gpu": total(cards) if cards else None}

    def add(self, holding: Holding) -> Holding:
        self._held.add(holding)
        return holding

    @contextmanager
    def using(self, holding: Holding) -> Iterator[Segment]:
        """Keep a filled holding open and counted, whatever becomes of its model."""
        assert holding.segment is not None and holding in self._held
        holding.users += 1
        try:
            yield holding.segment
        finally:
            holding.users -= 1
            if holding.released:
                self._sweep()

    def release(self, holding: Holding) -> None:
        holding.released = True
        self._sweep()

    async def settle(self) -> None:
        """Wait until all that can be freed has been."""
        self._sweep()
        if self._closing:
            await asyncio.wait(list(self._closing.values()))

    async def keep_sweeping(self) -> None:
        """An earlier daemon's clients let go without a word."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._sweep()

    def _sweep(self) -> None:
        for holding in [it for it in self._held if it.released and not it.in_use]:
            self._held.remove(holding)
            segment, holding.segment = holding.segment, None
            if segment is not None:
                self._closing[holding] = asyncio.create_task(self._close(holding, segment))

    async def _close(self, holding: Holding, segment: Segment) -> None:
        try:
            # Giving gigabytes back to the kernel takes too long for the loop.
            await asyncio.to_thread(segment.close)
        finally:
            del self._closing[holding]


def _promised(pending: list[Holding]) -> int:
    return sum(it.size - (it.segment.allocated() if it.segment else 0) for it in pending)


def default_host_budget(headroom: int) -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = min([machine, *(group.limit for group in cgroups())])
    return max(0, limit - resident_memory().now - headroom)
