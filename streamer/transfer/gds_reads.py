"""Carrying out a load's reads with GPUDirect Storage, for as long as that works."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from streamer.devices.gds import PAGE, Gds, pages_around
from streamer.devices.tensors import as_tensor, bytes_reached
from streamer.errors import BudgetError
from streamer.planning.plan import Plan
from streamer.planning.reads import Chunk, RangeRead
from streamer.runtime.job import Job
from streamer.sources.base import Source

from .allocation import Allocator
from .copy_worker import runs_of
from .tracker import BlockTracker

Fetch = Callable[[RangeRead], None]


def start_gds(
    job: Job, held: ExitStack, plan: Plan, tracker: BlockTracker, allocator: Allocator, rest: Fetch
) -> Fetch:
    """A way to fetch that leaves to `rest` what cuFile cannot do. Close `held` after the reads."""
    gds = job.shared(Gds, Gds)
    if reason := _why_not_eligible(plan):
        gds.give_up(reason)
        return rest
    handles = {
        source: held.enter_context(gds.opened(source.fd, source.name, os.O_RDONLY))
        for source in {read.source for read in plan.reads[1]}
        if source.fd is not None
    }

    @held.callback
    def name_path() -> None:
        if gds.working:
            job.meter.path = "gds"

    return _GdsFetcher(job, tracker, allocator, gds, handles, rest).fetch


def _why_not_eligible(plan: Plan) -> str | None:
    if plan.checks:
        return "checksums are computed on the host"
    for block in (block for block in plan.blocks if block.is_read):
        if block.device.is_host:
            return "tensors are bound for host memory"
        for slot in block.slots:
            if slot.nbytes and slot.entry.source.fd is None:
                name = slot.entry.source.name
                return f"{name} is not a local file that stays open and is read as it lies"
            if slot.dtype is not slot.entry.dtype:
                return "the load casts"
    return None


@dataclass(frozen=True)
class _GdsFetcher:
    job: Job
    tracker: BlockTracker
    allocator: Allocator
    gds: Gds
    handles: dict[Source, int]
    rest: Fetch

    def fetch(self, read: RangeRead) -> None:
        for number, chunk in enumerate(read.chunks):
            if chunk.filled and not (self.gds.working and self._fill(read.source, chunk)):
                left = read.offset + read.nbytes - chunk.offset
                return self.rest(RangeRead(read.source, chunk.offset, left, read.chunks[number:]))
            self.tracker.advance([chunk.filled])

    def _fill(self, source: Source, chunk: Chunk) -> bool:
        assert chunk.device is not None
        self.tracker.admit(chunk)
        start, stop = pages_around(chunk.offset, chunk.nbytes)
        runs = runs_of(chunk, [op.offset - start for op in chunk.ops], self.allocator)
        _, _, _, (first, *_) = runs[0]
        pages = bytes_reached(first)
        if not (in_place := pages.nbytes == stop - start):
            try:
                room = as_tensor(chunk.device.scratch(stop - start + PAGE))
                pages = room[-room.data_ptr() % PAGE :]
            except BudgetError:
                self.gds.give_up(f"{chunk.device.name} has no room to align reads in")
                return False
        chunk.device.drain()  # cuFile waits for no stream, and queued copies may use this memory.
        needed = chunk.offset + chunk.nbytes - start
        with self.job.meter.reading:
            filled = self.gds.read(self.handles[source], start, pages[: stop - start], needed)
        source.require_unchanged()
        if not filled:
            return False
        self.job.meter.read.add(chunk.nbytes)
        if not in_place:
            with chunk.device.copying():
                chunk.device.scatter([(pages, runs)])
        return True
