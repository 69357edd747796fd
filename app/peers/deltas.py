"""Sharing a channel's deltas with peers. Each file is shared as if it were a model of its own."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager
from functools import partial

from streamer.devices import HOST
from streamer.errors import IntegrityError
from streamer.formats.channel.source import VersionSource
from streamer.formats.index import Index
from streamer.planning.blocks import raw_block
from streamer.planning.plan import Plan
from streamer.resident.filling import Layout, fill_resident
from streamer.resident.segments import MemfdSegment, Segment
from streamer.runtime.job import Job
from streamer.runtime.meter import Meter
from streamer.sources.base import PROBE_BYTES, Source
from streamer.sources.local import FileSource

from ..store.budget import Allocation, MemoryBudget
from .swarm import Swarm

_KEPT_SECONDS = 10.0  # Followers notice a version within a second of one another.
_FILES_AT_ONCE = 4


def update_in(index: Index) -> VersionSource | None:
    """The version, if its base is on this machine, so that only its deltas must be fetched."""
    version = index.files[0]
    if not isinstance(version, VersionSource):
        return None
    return None if any(it.source and it.source.remote for it in version.extents) else version


@asynccontextmanager
async def shared_deltas(
    job: Job, swarm: Swarm, budget: MemoryBudget, version: VersionSource
) -> AsyncIterator[None]:
    """While the body runs, the version reads copies of those deltas that there was room for."""
    parts = [file for delta in version.deltas for file, _ in delta.parts]
    files = {_key(it): it for it in parts if it.remote and it.size > PROBE_BYTES}
    waiting = (key for key in files if key not in swarm.damaged)
    copies: dict[Source, Source] = {}

    async def work() -> None:
        for key in waiting:
            file = files[key]
            allocation = swarm.deltas.get(key) or await _copy(job, swarm, budget, key, file)
            if allocation and allocation.table:
                copies[file] = FileSource(
                    held.enter_context(budget.using(allocation)).fd, file.name
                )

    with ExitStack() as held:
        await job.gather(*(work() for _ in range(_FILES_AT_ONCE)))
        version.deltas = [
            delta._replace(parts=[(copies.get(file, file), start) for file, start in delta.parts])
            for delta in version.deltas
        ]
        try:
            yield
        except BaseException as error:
            if isinstance(job.failure or error, IntegrityError):
                # The origin may have sent bad bytes, which peers would hand to and fro for good.
                swarm.damaged += files
                for key in files:
                    _let_go(swarm, budget, key)
            raise


def _key(file: Source) -> str:
    """The name holds the channel's id and the version, and the file is never written again."""
    return hashlib.sha256(file.name.encode(errors="replace") + file.head).hexdigest()[:32]


def _let_go(swarm: Swarm, budget: MemoryBudget, key: str) -> None:
    if (allocation := swarm.deltas.get(key)) and allocation.table:
        budget.release(swarm.deltas.pop(key))


async def _copy(
    job: Job, swarm: Swarm, budget: MemoryBudget, key: str, file: Source
) -> Allocation | None:
    allocation = Allocation(device=HOST, nbytes=file.size, size=file.size, scratch=True)
    if file.size > min(budget.limit(HOST) - budget.used(HOST.name), budget.obtainable(allocation)):
        return None

    def make_segment() -> Segment:
        allocation.segment = MemfdSegment(file.size)
        return allocation.segment

    plan = Plan(job.config, [raw_block(HOST, [(file, 0, file.size, 0)])])
    layout = Layout(plan, file.size, file.size, 1, file.size, weak_version=False)
    copying = job.child(job.config)
    copying.meter = Meter()  # These bytes are not the model's.
    swarm.deltas[key] = allocation
    budget.add(allocation)
    try:
        async with aclosing(copying), copying.running():
            fill = partial(swarm.fill, key, layout, allocation)
            allocation.table = await fill_resident(copying, layout, make_segment, fill)
    except BaseException:
        budget.release(swarm.deltas.pop(key))
        raise
    asyncio.get_running_loop().call_later(_KEPT_SECONDS, _let_go, swarm, budget, key)
    return allocation
