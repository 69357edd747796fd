"""The one executor. asyncio schedules the stages of a plan, and threads carry them out."""

import logging
from collections.abc import Iterable
from functools import partial

from streamer.planning.plan import Plan
from streamer.runtime.claims import Claim
from streamer.runtime.job import Job

from .allocation import Allocator, require_room
from .destination import Destination
from .gather import Exchange, Gatherer
from .scheduler import read_blocks
from .tracker import BlockTracker

log = logging.getLogger(__name__)


async def execute(
    job: Job, plan: Plan, destination: Destination, exchange: Exchange | None = None
) -> None:
    """Fill every block of a plan, and give each to `destination` as it completes."""
    claim = Claim()
    job.add_cleanup(claim.release)
    tracker, allocator = await job.run(_prepare, job, plan, destination, claim)

    async def fill() -> None:
        if plan.route is not None:
            gatherer = await job.run(Gatherer, job, plan, tracker, allocator, exchange)
            with gatherer.running():
                reading = execute(job, gatherer.bundles, gatherer)
                await job.gather(reading, job.run(gatherer.run))
        await read_blocks(job, plan, tracker, allocator, destination.prefault)
        tracker.require_complete()

    def deliver(numbers: Iterable[int]) -> None:
        for number in numbers:
            block = plan.blocks[number]
            destination.receive(block, allocator.take(number), partial(tracker.release, number))
            tracker.delivered(block)

    try:
        with job.on_cancel(tracker.wake), job.on_cancel(allocator.wake):
            if tracker.to_fill or plan.checks or plan.route:
                await job.gather(fill(), job.run(deliver, tracker.completed()))
            if tracker.to_fill < len(plan.blocks):  # Last, when every checksum has passed.
                await job.run(deliver, tracker.mapped())
    except BaseException:
        await job.run(allocator.discard)
        raise
    finally:
        claim.release()


def _prepare(
    job: Job, plan: Plan, destination: Destination, claim: Claim
) -> tuple[BlockTracker, Allocator]:
    require_room(job, plan, destination, claim)
    sizing, reads = plan.reads
    for read in reads:
        if read.source.weak_version:
            read.source.will_read(read.offset, read.nbytes)
    tracker = BlockTracker(job, plan, destination, claim)
    log.debug(
        "planned %d blocks (%d gathered, %d mapped), %d checksums and %d reads, with %s",
        len(plan.blocks),
        sum(block.gathered for block in plan.blocks),
        len(plan.blocks) - tracker.to_fill,
        len(plan.checks),
        len(reads),
        sizing,
    )
    return tracker, Allocator(job, plan.blocks, tracker, destination)
