"""Loading from a model that is still arriving: each wave takes the tensors that are there."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamer.devices.memory import HUGE_PAGE
from streamer.formats.index import TensorEntry
from streamer.planning.blocks import Block
from streamer.planning.plan import Plan, make_plan
from streamer.planning.selection import Target
from streamer.protocol.arrivals import Ranges
from streamer.runtime.job import Job
from streamer.sources.resident import ArrivingResident
from streamer.transfer.destination import Release
from streamer.transfer.executor import execute

from .delivery import Consumer, TensorDestination
from .options import Options


def are_arriving(targets: Sequence[Target]) -> bool:
    source = targets[0].entry.source if targets else None
    return isinstance(source, ArrivingResident) and all(it.entry.source is source for it in targets)


class Waves(TensorDestination):
    """For targets that `are_arriving`. No tensor waits for a later one."""

    def __init__(self, targets: Sequence[Target], options: Options, consumer: Consumer) -> None:
        super().__init__(targets, options, consumer)
        self.kept = False  # That needs room for the model twice, and a wave sees only its part.
        source = targets[0].entry.source
        assert isinstance(source, ArrivingResident)
        self._targets, self._source = targets, source
        self._starts, self._stops = np.array([_span(it.entry) for it in targets], np.int64).T
        self._sizes = np.array([it.entry.nbytes for it in targets], np.int64)
        self._left = np.arange(len(targets))
        self._unreleased: list[threading.Event] = []

    async def run(self, job: Job) -> None:
        self._count(job, self._left, 1)
        while len(self._left):
            await execute(job, await job.run(self._next_wave, job), self)

    def receive(self, block: Block, memory: list[Any], release: Release) -> None:
        released = threading.Event()
        if self.bounded:
            self._unreleased.append(released)

        def release_both() -> None:
            release()
            released.set()

        super().receive(block, memory, release_both)

    def _next_wave(self, job: Job) -> Plan:
        while self._unreleased:  # Each wave has a window of its own, and they must not add up.
            job.raise_if_cancelled()
            if self._unreleased[-1].wait(0.05):
                self._unreleased.pop()
        self._source.arrivals.wait_until(lambda ranges: bool(self._within(ranges).any()))
        there = self._within(self._source.arrivals.ranges)
        wave, self._left = self._left[there], self._left[~there]
        start = int(self._starts[wave].min()) // HUGE_PAGE * HUGE_PAGE
        window = self._source.map_window(start, int(self._stops[wave].max()))
        targets = [self._targets[number] for number in wave.tolist()]
        plan = make_plan(targets, (), job.config, slabs=self.slabs, mappings={self._source: window})
        for block in plan.blocks:
            if block.mapping is not None:
                block.start = -start
        self._count(job, wave, -1)  # The plan counts them again.
        return plan

    def _within(self, ranges: Ranges) -> Any:
        """For each target that is left, whether it lies in one of the ranges."""
        starts, stops = self._starts[self._left], self._stops[self._left]
        firsts, ends = np.array([(-1, -1), *ranges], np.int64).T
        return (stops <= ends[np.searchsorted(firsts, starts, "right") - 1]) | (starts == stops)

    def _count(self, job: Job, numbers: Any, sign: int) -> None:
        job.meter.total_bytes += sign * int(self._sizes[numbers].sum())
        job.meter.total_tensors += sign * len(numbers)


def _span(entry: TensorEntry) -> tuple[int, int]:
    parts = [piece.entry for piece in entry.pieces] or [entry]
    return min(it.offset for it in parts), max(it.offset + it.nbytes for it in parts)
