"""The read stage: running a plan's reads in order, on as many readers as add speed."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from streamer.planning.plan import Plan
from streamer.planning.reads import RangeRead
from streamer.runtime.job import Job

from .allocation import Allocator, staging_device
from .checksums import Verifier
from .copy_worker import CopyWorker
from .destination import Prefault
from .fetch import Fetcher
from .pool import open_pool
from .tracker import BlockTracker

# A reader that is this quick takes its next read itself, since a trip to the loop costs 0.1 ms.
_TURN_SECONDS = 0.02
_KEEPING_UP = 0.7


@dataclass
class ConcurrencyController:
    """Decides when to open one more connection.

    Stores such as S3 cap each connection, not the client. While reads stay about as fast as the
    fastest so far, more of them add speed. Once they slow down, they are sharing a limit.
    A server that pushes back gets fewer requests than there are readers: see `ConcurrencyLimit`.
    """

    readers: int
    most: int
    best_rate: float = 0.0

    def after_read(self, nbytes: int, seconds: float) -> bool:
        rate = nbytes / max(seconds, 1e-9)
        self.best_rate = max(self.best_rate, rate)
        grow = self.readers < self.most and rate >= _KEEPING_UP * self.best_rate
        self.readers += grow
        return grow


async def read_blocks(
    job: Job, plan: Plan, tracker: BlockTracker, allocator: Allocator, prefault: Prefault | None
) -> None:
    """Run the allocator, the readers and the copy worker, until all bytes are in their blocks."""
    sizing, reads = plan.reads
    held, verifier, worker = ExitStack(), Verifier(job), None
    try:
        held.enter_context(job.on_cancel(verifier.wake))
        if sizing.buffer_bytes:
            device = staging_device(plan.blocks)
            pool = held.enter_context(open_pool(job, device, sizing.buffer_bytes, sizing.buffers))
            if sizing.buffers:
                job.meter.path = "staged" if device.is_host else "pinned"
            worker = CopyWorker(job, pool, allocator, tracker)
            held.callback(worker.discard)
            held.enter_context(job.on_cancel(worker.finish))
        fetcher = Fetcher(job, plan.blocks, tracker, allocator, verifier, worker, prefault)
        fetch: Callable[[RangeRead], None] = fetcher.fetch
        if job.config.gds and reads and plan.blocks:
            from .gds_reads import start_gds  # It needs torch.

            fetch = await job.run(start_gds, job, held, plan, tracker, allocator, fetch)

        async def read_all() -> None:
            concurrency = ConcurrencyController(sizing.readers, sizing.most_readers)
            await _schedule(job, reads, fetch, concurrency)
            if worker is not None:
                worker.finish()

        await job.gather(
            *([job.run(allocator.run)] if allocator.ahead else []),
            read_all(),
            *([job.run(worker.run)] if worker else []),
        )
    finally:
        await job.run(held.close)


async def _schedule(
    job: Job,
    reads: Sequence[RangeRead],
    fetch: Callable[[RangeRead], None],
    concurrency: ConcurrencyController,
) -> None:
    waiting = deque(reads)

    def take_turn() -> tuple[int, float]:
        nbytes, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < _TURN_SECONDS or not nbytes:
            try:
                read = waiting.popleft()
            except IndexError:
                break
            fetch(read)
            nbytes += read.nbytes
        return nbytes, seconds

    async with asyncio.TaskGroup() as readers:
        for _ in range(min(concurrency.readers, len(reads))):
            job.spawn(readers, _reader(job, readers, waiting, take_turn, concurrency))
            await asyncio.sleep(0)  # Starting a thread blocks, and the loop has others to serve.
    job.raise_if_cancelled()


async def _reader(
    job: Job,
    readers: asyncio.TaskGroup,
    waiting: deque[RangeRead],
    take_turn: Callable[[], tuple[int, float]],
    concurrency: ConcurrencyController,
) -> None:
    """Not a closure: naming itself would make a cycle, which keeps the load's sources alive."""
    while waiting:
        if concurrency.after_read(*await job.run(take_turn)) and waiting:
            job.spawn(readers, _reader(job, readers, waiting, take_turn, concurrency))
