"""How far a load has got, and what it waits for."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from streamer.runtime.job import Job
from streamer.stats import Stats

_SAMPLE_SECONDS = 0.5
_STALL_SECONDS = 3.0


class Progress:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.totals: tuple[int, int] | None = None
        """The stored bytes and the tensors to load, once the headers are read."""
        self._queue: str | None = None
        self._queued_at = 0.0
        self._silent_seconds = 0.0

    @property
    def waiting_for(self) -> str | None:
        cause = self._queue or self._job.meter.waiting_for
        if cause:
            return cause
        if self.totals is None:
            return "its headers"
        if self._silent_seconds >= _STALL_SECONDS:
            return f"its source, which has sent nothing for {self._silent_seconds:.0f} s"
        return None

    def stats(self, *, done: bool = False) -> Stats:
        stats = self._job.meter.snapshot(done=done)
        if self.totals and not stats.total_bytes:  # The meter learns them when the transfer starts.
            stats = replace(stats, total_bytes=self.totals[0], total_tensors=self.totals[1])
        if self._queue:
            stats = replace(stats, seconds=self._queued_at - self._job.meter.started)
        return stats

    @contextmanager
    def queued(self, cause: str) -> Iterator[None]:
        """Stop the load's clock while the body runs, so that its rate leaves the wait out."""
        self._queue, self._queued_at = cause, time.perf_counter()
        try:
            yield
        finally:
            self._queue = None
            self._job.meter.started += time.perf_counter() - self._queued_at

    @asynccontextmanager
    async def turn(self, slots: asyncio.Semaphore, cause: str) -> AsyncIterator[None]:
        """Hold one of the slots while the body runs."""
        with self.queued(cause):
            await slots.acquire()
        try:
            yield
        finally:
            slots.release()

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """Watch for a stall while the body runs."""
        watching = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watching.cancel()
            self._silent_seconds = 0.0

    async def _watch(self) -> None:
        seen, since = 0, time.monotonic()
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            stats = self._job.meter.snapshot()
            if (count := stats.read_bytes + stats.bytes) != seen:
                seen, since = count, time.monotonic()
            self._silent_seconds = time.monotonic() - since
