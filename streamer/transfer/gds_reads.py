"""Carrying out a load's reads with GPUDirect Storage, for as long as that works."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from streamer.devices.copies import bytes_reached
from streamer.devices.gds import PAGE, Gds, pages_around
from streamer.errors import BudgetError
from streamer.formats.index import Checksum
from streamer.planning.blocks import Block
from streamer.planning.reads import Read, Step
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.sources.local import FileSource

from .allocation import Allocator
from .copy_worker import runs_of
from .tracker import Ledger


def why_not_eligible(blocks: Sequence[Block], checks: Sequence[Checksum]) -> str | None:
    if checks:
        return "checksums are computed on the host"
    for block in blocks:
        if block.device.is_host:
            return "tensors are bound for host memory"
        for slot in block.slots:
            if slot.nbytes and not isinstance(slot.entry.source, FileSource):
                return f"{slot.entry.source.name} is not a local file, or has to be decoded"
            if slot.dtype != slot.entry.dtype:
                return "the load casts"
    return None


class GdsReads:
    def __init__(
        self, job: Job, ledger: Ledger, allocator: Allocator, gds: Gds, handles: dict[Source, int]
    ) -> None:
        self._job = job
        self._ledger = ledger
        self._allocator = allocator
        self._gds = gds
        self._handles = handles

    def take(self, read: Read) -> Read | None:
        """Carry out the read. Returns what is left of it for the pinned path."""
        assert isinstance(read.source, FileSource)
        for number, step in enumerate(read.steps):
            if step.blocks and not (self._gds.working and self._fill(read.source, step)):
                left = read.offset + read.nbytes - step.offset
                return Read(read.source, step.offset, left, read.steps[number:])
            self._ledger.landed([step])
        return None

    def name_path(self) -> None:
        if self._handles and self._gds.working:
            self._job.meter.path = "gds"

    def _fill(self, source: FileSource, step: Step) -> bool:
        assert step.device is not None
        self._ledger.admit(step)
        start, stop = pages_around(step.offset, step.nbytes)
        runs = runs_of(step, [part.offset - start for part in step.parts], self._allocator)
        _, _, _, (first, *_) = runs[0]
        pages = bytes_reached(first)
        if not (in_place := pages.nbytes == stop - start):
            try:
                pages = _aligned(step.device.scratch(stop - start + PAGE))
            except BudgetError:
                self._gds.give_up(f"{step.device.name} has no room to align reads in")
                return False
        step.device.drain()  # cuFile waits for no stream, and queued copies may use this memory.
        needed = step.offset + step.nbytes - start
        with self._job.meter.reading:
            filled = self._gds.read(self._handles[source], start, pages[: stop - start], needed)
        source.require_unchanged()
        if not filled:
            return False
        self._job.meter.read.add(step.nbytes)
        if not in_place:
            with step.device.copying():
                step.device.scatter([(pages, runs)])
        return True


def start_gds(
    job: Job,
    held: ExitStack,
    blocks: Sequence[Block],
    checks: Sequence[Checksum],
    ledger: Ledger,
    allocator: Allocator,
) -> GdsReads | None:
    """`None` if the pinned path is to do it all. `held` is closed when the reads have ended."""
    if not blocks:
        return None
    gds = job.shared(Gds, Gds)
    if reason := why_not_eligible(blocks, checks):
        gds.give_up(reason)
        return None
    handles: dict[Source, int] = {}
    for source in {slot.entry.source for block in blocks for slot in block.slots if slot.nbytes}:
        assert isinstance(source, FileSource)
        handles[source] = held.enter_context(gds.opened(source.fd, source.name, os.O_RDONLY))
    reads = GdsReads(job, ledger, allocator, gds, handles)
    held.callback(reads.name_path)
    return reads if gds.working else None


def _aligned(memory: torch.Tensor) -> torch.Tensor:
    return memory[-memory.data_ptr() % PAGE :]
