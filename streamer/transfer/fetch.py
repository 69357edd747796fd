"""Carrying out one read, on a worker thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from streamer.devices.host import host_bytes
from streamer.devices.memory import HUGE_PAGE
from streamer.planning.reads import NOWHERE, Read, Step
from streamer.resident.source import GpuResident
from streamer.runtime.job import Job
from streamer.sources.base import Reader
from streamer.sources.local import FileSource
from streamer.units import PAGE

from .allocation import Allocator
from .checksums import Checker
from .copy_worker import Copier, Filled
from .gds_reads import GdsReads
from .tracker import Ledger

Prefault = Callable[[int, int], None]
"""Given an address and a length, readies that host memory just before it is read into."""


def buffered_steps(reads: Sequence[Read]) -> list[Step]:
    """Those that take a pool buffer."""
    on_gpus = {it for it in {read.source for read in reads} if isinstance(it, GpuResident)}
    return [
        step
        for read in reads
        for step in read.steps
        if step.staged and not (read.source in on_gpus and _is_for_gpu(step))
    ]


def _is_for_gpu(step: Step) -> bool:
    return step.device is not None and not step.device.is_host


@dataclass(frozen=True)
class Fetcher:
    job: Job
    ledger: Ledger
    allocator: Allocator
    checker: Checker
    copier: Copier | None
    prefault: Prefault | None
    gds: GdsReads | None

    def fetch(self, read: Read) -> None:
        if self.gds is not None:
            if (left := self.gds.take(read)) is None:
                return
            read = left
        source = read.source
        file = source if isinstance(source, FileSource) else None
        if file is None and isinstance(source, GpuResident):
            for step in read.steps:
                if _is_for_gpu(step):
                    self._forward(source, step)
                else:
                    self._take(source.reader(step.offset, step.nbytes), step, None)
        elif file and file.direct:
            for step in read.steps:  # Each finds its own place, since some bypass the reader.
                # The caller's tensors may overlap one another, or be shared with another process.
                if not step.staged and self.ledger.fills_callers_memory(step):
                    self._take(file.exact_reader(step.offset, step.nbytes), step, file)
                else:
                    self._take(file.reader(step.offset, step.nbytes), step, file)
        else:
            with source.reader(read.offset, read.nbytes) as reader:
                for step in read.steps:
                    self._take(reader, step, file)

    def _forward(self, source: GpuResident, step: Step) -> None:
        """Queue copies straight from a resident model's GPU memory."""
        assert self.copier is not None
        self.ledger.admit(step)
        starts = [part.offset for part in step.parts]
        self.job.meter.read.add(step.nbytes)
        # A view for each step, since the meter tells copies apart by their sources.
        self.copier.submit(Filled(step, source.mapping()[:], starts, origin=source.device))

    def _take(self, reader: Reader, step: Step, file: FileSource | None) -> None:
        self.ledger.admit(step)
        if self.prefault is not None and step.device is not None and step.device.is_host:
            addresses = _addresses(step, self._host_memory(step))
            if file and file.cached and not step.staged:
                reader = _Prefaulting(reader, self.prefault, addresses)
            else:
                for part, address in zip(step.parts, addresses, strict=True):
                    if address is not None:
                        self.prefault(address, part.size)
        if step.staged:
            self._stage(reader, step, file if file and file.direct else None)
        else:
            self._place(reader, step)

    def _host_memory(self, step: Step) -> dict[int, torch.Tensor]:
        """A block on the host is one allocation."""
        return {number: self.allocator.memory_of(number)[0] for number in step.blocks}

    def _place(self, reader: Reader, step: Step) -> None:
        """Read straight into the blocks."""
        blocks = {number: host_bytes(block) for number, block in self._host_memory(step).items()}
        views = [
            np.empty(nbytes, np.uint8).data
            if block == NOWHERE
            else blocks[block][start : start + nbytes]
            for _, nbytes, block, start, _ in step.parts
        ]
        with self.job.meter.reading:
            reader.fill(views)
        self._account(step, views)
        self.ledger.landed([step])

    def _stage(self, reader: Reader, step: Step, cold: FileSource | None) -> None:
        """Read into a pool buffer, and queue its copies."""
        assert self.copier is not None
        buffer = self.copier.pool.acquire()
        view = buffer.view
        with self.job.meter.reading:
            places = _as_on_disk(step) if cold else None
            if cold and places and cold.read_pages(view, step.offset, step.nbytes):
                views = _views(view, step, places)
            else:
                reader.fill(views := _views(view, step, places := step.places))
        self._account(step, views)
        self.copier.submit(Filled(step, buffer.tensor, places, buffer))

    def _account(self, step: Step, views: list[memoryview]) -> None:
        self.job.meter.read.add(step.nbytes)
        if step.shares:
            self.checker.feed(step, views)


@dataclass
class _Prefaulting(Reader):
    """Fills one step, readying a page at a time, so that the copy finds it in the CPU's cache."""

    reader: Reader
    prefault: Prefault
    addresses: list[int | None]

    def fill(self, buffers: Sequence[memoryview]) -> None:
        batch, nbytes = [], 0
        for buffer, address in zip(buffers, self.addresses, strict=True):
            for start in range(0, len(buffer), HUGE_PAGE):
                batch.append(piece := buffer[start : start + HUGE_PAGE])
                nbytes += len(piece)
                if address is not None:
                    self.prefault(address + start, len(piece))
                if nbytes >= HUGE_PAGE:
                    self.reader.fill(batch)
                    batch, nbytes = [], 0
        self.reader.fill(batch)


def _addresses(step: Step, memory: dict[int, torch.Tensor]) -> list[int | None]:
    return [
        None if part.block == NOWHERE else memory[part.block].data_ptr() + part.start
        for part in step.parts
    ]


def _views(buffer: memoryview, step: Step, places: Sequence[int]) -> list[memoryview]:
    return [buffer[at : at + part.nbytes] for at, part in zip(places, step.parts, strict=True)]


def _as_on_disk(step: Step) -> list[int] | None:
    """Where a direct read leaves a step's parts. `None` if that is too misaligned to cast from."""
    if any(part.cast and part.offset % part.cast[0].itemsize for part in step.parts):
        return None
    first = step.offset - step.offset % PAGE
    return [part.offset - first for part in step.parts]
