"""Filling blocks: asyncio schedules the reads, threads carry them out."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from streamer.devices import HOST, Device
from streamer.errors import BudgetError
from streamer.formats.index import Checksum
from streamer.planning.blocks import SLAB_BYTES, Block
from streamer.planning.reads import Read, plan_reads
from streamer.planning.sizing import Sizing, fitted, size_for
from streamer.runtime.collector import collector_paused
from streamer.runtime.job import Job
from streamer.runtime.meter import Gauge
from streamer.units import format_size

from .allocation import Allocator, Memory, Supply
from .checksums import Checker
from .copy_worker import Copier
from .fetch import Fetcher, Prefault, buffered_steps
from .gds_reads import start_gds
from .growth import Growth
from .pool import open_pool
from .scheduler import schedule
from .tracker import Ledger, fresh_bytes

Receive = Callable[[Block, Memory, Callable[[], None]], None]
"""Given a complete block, its memory, and a function to call when the consumer is done with it.

It is called on one worker thread, and may block.
"""


async def transfer(
    job: Job,
    blocks: Sequence[Block],
    receive: Receive,
    *,
    checks: Sequence[Checksum] = (),
    bounded: bool = False,
    kept: bool = False,
    supply: Supply | None = None,
    prefault: Prefault | None = None,
) -> None:
    """Fill every block and hand it to `receive`.

    `bounded` keeps reading within a window of the blocks that the consumer has released.
    `kept` says that the consumer is likely to keep them all.
    `supply` gives the blocks' memory, for which the caller has then made sure of room.
    """
    sizing, reads = await job.run(_plan, job, blocks, checks, supply is None, bounded)
    ledger = Ledger(job, blocks, reads, sizing.read_ahead if bounded else None)
    allocator = Allocator(job, blocks, ledger, supply, kept)
    checker = Checker(job)

    def hand_out() -> None:
        for number in ledger.completed():
            receive(blocks[number], allocator.take(number), partial(ledger.release, number))
            job.meter.tensors.add(len(blocks[number].slots))

    held = ExitStack()
    try:
        held.callback(allocator.discard)
        for waiter in (ledger, allocator, checker):
            held.enter_context(job.on_cancel(waiter.wake))
        if not bounded and any(block.device.is_host for block in blocks):
            await job.run(allocator.map_host_blocks)
        copier = _start_staging(job, held, blocks, sizing, ledger, allocator)
        gds = None
        if job.config.gds:
            gds = await job.run(start_gds, job, held, blocks, checks, ledger, allocator)
        fetcher = Fetcher(job, ledger, allocator, checker, copier, prefault, gds)

        async def read_all() -> None:
            await schedule(job, reads, fetcher.fetch, Growth(sizing.readers, sizing.most_readers))
            if copier is not None:
                copier.finish()

        await job.gather(
            *([job.run(allocator.run)] if allocator.ahead else []),
            read_all(),
            *([job.run(copier.run)] if copier else []),
            job.run(hand_out),
        )
    finally:
        await job.run(held.close)


def watch_cards(job: Job, blocks: Sequence[Block]) -> None:
    """Start following the memory of the blocks' GPUs. Call it before any block is allocated."""
    meter = job.meter
    cards = {block.device.name: block.device for block in blocks if not block.device.is_host}
    if cards and meter.gpu is None:
        meter.gpu = Gauge(lambda: sum(card.used() for card in cards.values()))


def require_room(
    blocks: Sequence[Block], pool_bytes: int = 0, read_ahead: int | None = None
) -> None:
    """Refuse up front what would otherwise end in the OOM killer."""
    sizes: defaultdict[Device, list[int]] = defaultdict(list, {HOST: []})
    for block in blocks:
        sizes[block.device].append(fresh_bytes(block))
    for device, each in sizes.items():
        needed = sum(each)
        if read_ahead is not None and each:
            needed = min(needed, read_ahead + SLAB_BYTES + max(each))
        needed += pool_bytes if device is HOST else 0
        if needed and needed > (available := device.available()):
            name = blocks[0].slots[0].entry.source.name if blocks else "staging"
            raise BudgetError(
                f"{name} needs {format_size(needed)} ({needed} bytes) on {device.name}, which has "
                f"{format_size(available)} available; free memory, or load less with include, "
                "exclude or a narrower dtype"
            )


def _plan(
    job: Job, blocks: Sequence[Block], checks: Sequence[Checksum], allocates: bool, bounded: bool
) -> tuple[Sizing, list[Read]]:
    with collector_paused():
        sizing = size_for(blocks, checks, job.config, len(os.sched_getaffinity(0)))
        reads = plan_reads(blocks, checks, sizing.read_bytes, sizing.step_bytes)
        sizing = fitted(sizing, buffered_steps(reads))
    watch_cards(job, blocks)
    job.meter.total_tensors += sum(len(block.slots) for block in blocks)
    job.meter.total_bytes += sum(step.wanted_bytes for read in reads for step in read.steps)
    pool = stager(blocks).pool
    unpinned = max(0, sizing.buffers * sizing.buffer_bytes - (pool.nbytes if pool else 0))
    require_room(blocks if allocates else (), unpinned, sizing.read_ahead if bounded else None)
    return sizing, reads


def stager(blocks: Sequence[Block]) -> Device:
    """Whose pool the load uses. One serves all of its GPUs, so that it keeps within its budget."""
    return next((block.device for block in blocks if not block.device.is_host), HOST)


def _start_staging(
    job: Job,
    held: ExitStack,
    blocks: Sequence[Block],
    sizing: Sizing,
    ledger: Ledger,
    allocator: Allocator,
) -> Copier | None:
    if not sizing.buffer_bytes:
        return None
    device = stager(blocks)
    pool = held.enter_context(open_pool(job, device, sizing.buffer_bytes, sizing.buffers))
    if sizing.buffers:
        job.meter.path = "staged" if device.is_host else "pinned"
    copier = Copier(job, pool, allocator, ledger.landed)
    held.callback(copier.discard)
    held.enter_context(job.on_cancel(copier.finish))
    return copier
