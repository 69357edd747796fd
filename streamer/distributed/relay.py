"""Loading by way of parcels: for pieces that lie scattered, and for bytes that other ranks read.

A parcel is raw bytes of the files. It is read like any other block, so checksums see the very
bytes that are delivered, and each rank then copies what it wants out of it.
"""

import copy
import queue
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from streamer.devices import HOST
from streamer.formats.index import TensorEntry
from streamer.planning.blocks import Block, Slot
from streamer.planning.partition import Segment, parcel_bytes
from streamer.planning.route import Route
from streamer.planning.sizing import most_read_ahead
from streamer.runtime.collector import collector_paused
from streamer.runtime.job import Job
from streamer.runtime.meter import Counter
from streamer.transfer.allocation import Memory
from streamer.transfer.executor import Receive, require_room, stager, transfer, watch_cards
from streamer.transfer.gather import Assembly
from streamer.transfer.pool import Pool, open_pool
from streamer.units import MiB, power_of_two_above

from .ranks import Ranks


async def relay(
    job: Job, route: Route, ranks: Ranks | None, receive: Receive, *, bounded: bool, slabs: bool
) -> None:
    """Read this rank's parcels ahead, while passing round and unpacking those before them."""
    assembly = await job.run(Assembly, job, route.relayed, receive, slabs)
    carrier = _Carrier(job, route, ranks, assembly)
    reading = _ParcelJob(job, route.read_ahead)
    try:
        await job.run(carrier.prepare, bounded)
        with job.on_cancel(carrier.wake):
            await job.gather(
                transfer(
                    cast(Job, reading),
                    carrier.blocks,
                    carrier.arrived,
                    checks=route.checks,
                    bounded=True,
                    supply=lambda _, block: block.device.scratch(block.nbytes),
                ),
                job.run(carrier.run, bounded),
            )
        job.meter.path = reading.meter.path
    finally:
        carrier.discard()
        assembly.discard()


_Arrival = tuple[torch.Tensor, Callable[[], None]]


class _Carrier:
    def __init__(self, job: Job, route: Route, ranks: Ranks | None, assembly: Assembly) -> None:
        self._job = job
        self._assembly = assembly
        self._route = route
        self._ranks = ranks
        self._rank = ranks.rank if ranks else 0
        # Alone, a rank reads its parcels straight to where its tensors go, if that is one place.
        devices = {block.device for block in assembly.blocks}
        self._device = ranks.device if ranks else devices.pop() if len(devices) == 1 else HOST
        # What reading ahead leaves of the budget is for the parcels that come in at once.
        self._window = job.config.staging_bytes - most_read_ahead(job.config)
        self._width = min(len(route.hands), self._window // route.parcel_bytes)
        self._inbox: list[torch.Tensor] = []
        self._arrivals: queue.SimpleQueue[tuple[int, _Arrival] | None] = queue.SimpleQueue()
        self._early: dict[int, _Arrival] = {}
        self.blocks: list[Block] = []

    def prepare(self, bounded: bool) -> None:
        route, assembly = self._route, self._assembly
        with collector_paused():
            self.blocks = [self._block(parcel) for parcel in route.hands[self._rank].parcels]
            assembly.expect(route.spans, {source: n for n, source in enumerate(route.sources)})
        inbox = self._width if len(route.hands) > 1 and route.spans else 0
        ahead = min(route.read_ahead, sum(block.nbytes for block in self.blocks))
        scratch = ahead + inbox * route.parcel_bytes
        watch_cards(self._job, assembly.blocks)
        on_host = scratch if self._device.is_host else 0
        require_room(assembly.blocks, on_host, self._window if bounded else None)
        for device in {block.device for block in assembly.blocks if block.into}:
            device.follow_caller()  # Memory that is filled in place may still be in use.
        self._inbox = [self._device.scratch(route.parcel_bytes) for _ in range(inbox)]
        self._device.drain()  # Collectives do not wait for the copies that last used this memory.

    def arrived(self, block: Block, memory: Memory, release: Callable[[], None]) -> None:
        self._arrivals.put((id(block), (memory[0], release)))

    def run(self, bounded: bool) -> None:
        hands, assembly = self._route.hands, self._assembly
        buffer_bytes = power_of_two_above(min(self._route.parcel_bytes, self._window // 2))
        with open_pool(self._job, stager(assembly.blocks), buffer_bytes, 1) as pool:
            for turn in range(max(len(hand.parcels) for hand in hands)):
                due = [rank for rank, hand in enumerate(hands) if turn < len(hand.parcels)]
                for first in range(0, len(due), self._width):
                    if bounded:
                        assembly.wait_for_consumer(self._window)
                    self._pass_round(turn, due[first : first + self._width], pool)
        assembly.finish()

    def wake(self) -> None:
        self._arrivals.put(None)

    def discard(self) -> None:
        self._inbox.clear()
        self._early.clear()
        while not self._arrivals.empty():
            self._arrivals.get()

    def _pass_round(self, turn: int, senders: Sequence[int], pool: Pool) -> None:
        parcels = {rank: self._route.hands[rank].parcels[turn] for rank in senders}
        data = {
            rank: buffer[: parcel_bytes(parcels[rank])]
            for rank, buffer in zip(senders, self._inbox, strict=False)
        }
        release = None
        if self._rank in parcels:
            data[self._rank], release = self._own(turn)
        if self._ranks is not None:
            self._ranks.exchange(data)
        for rank, parcel in parcels.items():
            self._job.raise_if_cancelled()
            self._assembly.unpack(parcel, data.pop(rank), pool)
        if release is not None:
            release()

    def _own(self, turn: int) -> _Arrival:
        while id(self.blocks[turn]) not in self._early:
            arrival = self._arrivals.get()
            self._job.raise_if_cancelled()
            assert arrival is not None
            self._early[arrival[0]] = arrival[1]
        return self._early.pop(id(self.blocks[turn]))

    def _block(self, parcel: Sequence[Segment]) -> Block:
        slots = []
        for number, start, stop, position in parcel:
            source, nbytes = self._route.sources[number], stop - start
            entry = TensorEntry("", torch.uint8, (nbytes,), source, start, nbytes)
            slots.append(Slot(entry, torch.uint8, position, nbytes))
        return Block(self._device, parcel_bytes(parcel), slots)


class _ParcelJob:
    """The job as the parcels' transfer sees it: they count as read, but not as tensors loaded."""

    def __init__(self, job: Job, read_ahead: int) -> None:
        self._job = job
        # Requests short enough for many to fit in the read-ahead, and a budget shrunk to suit it.
        request_bytes = min(job.config.chunk_bytes, max(read_ahead // 32, MiB))
        budget = -(-job.config.staging_bytes * read_ahead // most_read_ahead(job.config))
        self.config = replace(job.config, chunk_bytes=request_bytes, staging_bytes=budget)
        self.meter = copy.copy(job.meter)
        self.meter.completed, self.meter.tensors = Counter(), Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._job, name)
