"""Running a plan's reads in order, on as many readers as add speed."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence

from streamer.planning.reads import Read
from streamer.runtime.job import Job

from .growth import Growth

# A reader that is this quick takes its next read itself, since a trip to the loop costs 0.1 ms.
_TURN_SECONDS = 0.02


async def schedule(
    job: Job, reads: Sequence[Read], fetch: Callable[[Read], None], growth: Growth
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

    async def reader() -> None:
        while waiting:
            if growth.after_read(*await job.run(take_turn)) and waiting:
                job.spawn(readers, reader())

    async with asyncio.TaskGroup() as readers:
        for _ in range(min(growth.readers, len(reads))):
            job.spawn(readers, reader())
            await asyncio.sleep(0)  # Starting a thread blocks, and the loop has others to serve.
    job.raise_if_cancelled()
