"""How many loads may be accepted, read headers or move bytes at once."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cache
from weakref import WeakValueDictionary

from streamer.errors import BusyError
from streamer.units import MiB
from streamer.urls import redact, scheme_of

from ..schema import LoadRequest
from ..store.progress import Progress
from .planning import LoadPlan

MAX_TRANSFERS = 4
"""Loads in each queue that move bytes at once."""
_MAX_PLANNING = 16
_SMALL_BYTES = 16 * MiB
# Requests that wait for a shared load take memory too. Each counts as 64 names, plus its own.
_MAX_WAITING_NAMES, _NAMES_PER_REQUEST = 250_000, 64


class Limits:
    def __init__(self, max_loads: int) -> None:
        self.max_loads = max_loads
        self._loads: Counter[int] = Counter()
        self._waiting_names = 0
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def accept(self, request: LoadRequest, is_resident: Callable[[], bool]) -> Callable[[], None]:
        """Count a request until the returned function is first called, or raise `BusyError`.

        Requests for the same weights count as one load. One for a source that is resident will
        most likely join its model, so it is let in even when the limit is reached.
        """
        include, exclude = tuple(request.include or ()), tuple(request.exclude or ())
        how = request.device, request.dtype, request.variant, include, exclude, request.verify
        key = hash((request.origin, request.version, how))
        names = _NAMES_PER_REQUEST + len(request.sources) + len(include) + len(exclude)
        if self._loads.total() >= self.max_loads:
            fits = key in self._loads or len(self._loads) < self.max_loads or is_resident()
            if not fits or self._waiting_names + names > _MAX_WAITING_NAMES:
                raise self.busy()
        self._loads[key] += 1
        self._waiting_names += names

        @cache
        def end() -> None:
            self._loads -= Counter([key])
            self._waiting_names -= names

        return end

    def busy(self) -> BusyError:
        return BusyError(
            f"{self.max_loads} loads are running or queued; try again, or raise --max-loads"
        )

    @asynccontextmanager
    async def planning(self, request: LoadRequest, progress: Progress) -> AsyncIterator[None]:
        """Silent servers block no local load, and one silent server blocks no other."""
        source, cause = request.sources[0], "its turn to read headers"
        kind = "local" if scheme_of(source) in (None, "file") else "remote"
        server = "/".join(redact(source).split("/")[:3])
        async with (
            progress.turn(self._queue(f"headers at {server}", _MAX_PLANNING // 2), cause),
            progress.turn(self._queue(f"{kind} headers", _MAX_PLANNING), cause),
        ):
            yield

    def transfer(self, plan: LoadPlan, progress: Progress) -> AbstractAsyncContextManager[None]:
        """The headroom is for the buffers of the main queue. Loads that need few have their own."""
        casts_on_host = plan.spec.dtype is not None and plan.allocation.device.is_host
        if any(file.remote for file in plan.source_index.files):
            queue = "main"
        elif max(plan.layout.stored_bytes, plan.layout.size) <= _SMALL_BYTES:
            queue = "small"
        else:
            queue = "main" if casts_on_host else "local"
        cause = f"its turn, behind {MAX_TRANSFERS} running loads"
        return progress.turn(self._queue(queue, MAX_TRANSFERS), cause)

    def _queue(self, name: str, slots: int) -> asyncio.Semaphore:
        return self._slots.setdefault(name, asyncio.Semaphore(slots))
