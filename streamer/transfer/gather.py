"""The gather stage: passing bundles among the ranks, and copying out of them into blocks."""

import queue
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from streamer.devices import HOST, Device
from streamer.devices.base import StridedCopy
from streamer.devices.memory import Memory
from streamer.planning.blocks import Block, raw_block
from streamer.planning.partition import Bundle, bundle_size
from streamer.planning.plan import Plan
from streamer.planning.sizing import most_read_ahead
from streamer.runtime.job import Job
from streamer.units import power_of_two_above

from .allocation import Allocator, staging_device
from .destination import Destination, Release
from .pool import Pool, open_pool
from .tracker import BlockTracker


class Exchange(Protocol):
    """The other ranks of a collective load."""

    device: Device
    """Where the bytes lie while they are exchanged."""

    def exchange(self, buffers: Mapping[int, Memory]) -> None:
        """Fill each buffer from the rank that is its key."""


class Gatherer(Destination):
    """The destination of this rank's bundles, which are read ahead as a plan of their own."""

    bounded, counted, has_memory = True, False, True

    def __init__(
        self,
        job: Job,
        plan: Plan,
        tracker: BlockTracker,
        allocator: Allocator,
        exchange: Exchange | None,
    ) -> None:
        assert plan.route is not None
        self._job, self._blocks, self._route = job, plan.blocks, plan.route
        self._tracker, self._allocator, self._exchange = tracker, allocator, exchange
        route, gathered = plan.route, [block for block in plan.blocks if block.gathered]
        # With no other rank, read the bundles straight to the tensors' device, if there is one.
        devices = {block.device for block in gathered}
        device = exchange.device if exchange else devices.pop() if len(devices) == 1 else HOST
        self._device = device
        self._window = most_read_ahead(plan.config)
        self._width = route.bundles_at_once(plan.config)
        self._arrivals: queue.SimpleQueue[tuple[int, tuple[Memory, Release]] | None]
        self._arrivals = queue.SimpleQueue()
        self._early: dict[int, tuple[Memory, Release]] = {}
        sources = list(route.sources)
        self._ops = route.gather_ops(plan.blocks)
        blocks = [
            raw_block(device, [(sources[n], a, b - a, at) for n, a, b, at in bundle])
            for bundle in route.assignments[route.rank].bundles
        ]
        self.bundles = Plan(route.reading_config(plan.config), blocks, route.checks)
        for each in {block.device for block in gathered if block.into}:
            each.follow_caller()  # Memory that is filled in place may still be in use.
        receiving = self._width if len(route.assignments) > 1 and route.ranges else 0
        self._inbox = [device.scratch(route.bundle_bytes) for _ in range(receiving)]
        device.drain()  # Collectives do not wait for the copies that last used this memory.

    def memory_for(self, block: Block) -> Memory:
        return block.device.scratch(block.nbytes)

    def receive(self, block: Block, memory: list[Memory], release: Release) -> None:
        self._arrivals.put((id(block), (memory[0], release)))

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self._job.on_cancel(lambda: self._arrivals.put(None)):
                yield
        finally:
            self._inbox.clear()
            self._early.clear()
            self._arrivals = queue.SimpleQueue()

    def run(self) -> None:
        """In each turn, every rank that has a bundle left sends one."""
        counts = [len(assignment.bundles) for assignment in self._route.assignments]
        buffer_bytes = power_of_two_above(min(self._route.bundle_bytes, self._window // 2))
        with open_pool(self._job, staging_device(self._blocks), buffer_bytes, 1) as pool:
            for turn in range(max(counts)):
                senders = [rank for rank, count in enumerate(counts) if turn < count]
                for first in range(0, len(senders), self._width):
                    self._tracker.wait_for_consumer(self._window)
                    self._pass_round(turn, senders[first : first + self._width], pool)

    def _pass_round(self, turn: int, senders: Sequence[int], pool: Pool) -> None:
        bundles = {rank: self._route.assignments[rank].bundles[turn] for rank in senders}
        data = {
            rank: buffer[: bundle_size(bundles[rank])]
            for rank, buffer in zip(senders, self._inbox, strict=False)
        }
        release = None
        if self._route.rank in bundles:
            data[self._route.rank], release = self._wait_for(self.bundles.blocks[turn])
        if self._exchange is not None:
            self._exchange.exchange(data)
        for rank, bundle in bundles.items():
            self._job.raise_if_cancelled()
            # Count them only once the call has dropped its references to the blocks' memory.
            self._tracker.advance([self._unpack(bundle, data.pop(rank), pool)])
        if release is not None:
            release()

    def _wait_for(self, block: Block) -> tuple[Memory, Release]:
        while id(block) not in self._early:
            arrival = self._arrivals.get()
            self._job.raise_if_cancelled()
            assert arrival is not None
            self._early[arrival[0]] = arrival[1]
        return self._early.pop(id(block))

    def _unpack(self, bundle: Bundle, data: Memory, pool: Pool) -> Counter[int]:
        """Copy out of a bundle and wait for that. Returns the bytes that each block got."""
        filled: Counter[int] = Counter()
        by_device = defaultdict(list)
        for op in self._route.ops_in(bundle, self._ops):
            by_device[self._blocks[op.block].device].append(op)
            filled[op.block] += op.region.nbytes
        self._tracker.make_room(filled)
        self._allocator.allocate(filled)
        for device, ops in by_device.items():
            memory = [self._allocator.memory_of(op.block)[op.allocation] for op in ops]
            with device.copying():
                near = self._moved(data, device, pool)
                pairs = zip(map(device.bytes_of, memory), ops, strict=True)
                device.gather([StridedCopy(into, near, op.region, op.cast) for into, op in pairs])
        return filled

    def _moved(self, data: Any, device: Device, pool: Pool) -> Any:
        """A bundle on `device`. It is moved whole, which saves a copy for each region."""
        if device.name == self._device.name:
            return data
        if device.is_host:
            return self._device.to_host(data)
        near: Any = device.scratch(len(data))
        return pool.upload(near, data) if self._device.is_host else near.copy_(data)
