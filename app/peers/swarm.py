"""Filling a segment together with the peers that load the same model."""

import asyncio
import logging
import random
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from streamer.devices.memory import Memory
from streamer.errors import SourceError
from streamer.formats.safetensors import checksums
from streamer.planning.blocks import Block, raw_block
from streamer.planning.plan import Plan
from streamer.resident.filling import Layout, SegmentDestination, table_of
from streamer.runtime.job import Job, Stopped
from streamer.transfer.destination import Destination, Release
from streamer.transfer.executor import execute
from streamer.units import MiB

from ..logs import event
from ..store.budget import Allocation
from . import Call, etag_of
from .members import Members, Peer
from .ranges import Range, Ranges, cut
from .rendezvous import Callers
from .schedule import FIRST_ANSWER_SECONDS, Schedule
from .share import Share, new_lineage
from .source import DeclinedError, Link, PeerSource

TICK_SECONDS = 0.05
_LOOKUP_SECONDS = 2.0
_MODELS_REMEMBERED = 256
_HASHED_BYTES = 4 * MiB


@dataclass
class Swarm:
    """This daemon, as one of its peers. It is used on the event loop only."""

    members: Members
    token: Callable[[], str | None] = field(repr=False)
    ca_file: str | None = None
    """What signs the certificates of peers. Each must name the host in its `--peer`."""
    port: int = 0
    """Where it listens, so that peers can tell one another of it."""
    instance: str = field(default_factory=lambda: secrets.token_hex(8))
    shares: WeakKeyDictionary[Allocation, Share] = field(default_factory=WeakKeyDictionary)
    deltas: dict[str, Allocation] = field(default_factory=dict)
    """By the keys that stand in for ids."""
    damaged: deque[str] = field(default_factory=lambda: deque(maxlen=_MODELS_REMEMBERED))
    """The keys of deltas that gave a wrong result. They are read from the origin alone."""
    silent: set[str] = field(default_factory=set)
    """The peers that left their last question open for long. They are asked, but not waited for."""
    _callers: dict[str, Callers] = field(default_factory=dict)

    def callers(self, model_id: str) -> Callers:
        self._callers[model_id] = found = self._callers.pop(model_id, None) or Callers()
        if len(self._callers) > _MODELS_REMEMBERED:
            del self._callers[next(iter(self._callers))]
        return found

    async def fill(
        self,
        model_id: str,
        layout: Layout,
        allocation: Allocation,
        job: Job,
        segment: SegmentDestination,
    ) -> None:
        """Fill every block of the segment, from peers and from the origin."""
        may_be_cached = layout.weak_version and job.config.cache_dir is not None
        if may_be_cached and await job.run(_is_from_an_earlier_load, layout.plan):
            return await execute(job, layout.plan, segment)
        etag = await job.run(lambda: etag_of(model_id, table_of(layout)))
        ranges = await job.run(cut, layout.plan, layout.size)
        share = self.shares[allocation] = Share(etag, lineage="")
        try:
            await _Load(self, job, model_id, layout, ranges, segment, share).run()
        except BaseException:
            del self.shares[allocation]
            raise
        share.schedule, share.received, share.lineage = None, int, share.lineage or new_lineage()


class _Load:
    """Does what the schedule says, and tells it what came of that."""

    def __init__(
        self,
        swarm: Swarm,
        job: Job,
        model_id: str,
        layout: Layout,
        ranges: Ranges,
        segment: SegmentDestination,
        share: Share,
    ) -> None:
        self._swarm, self._job, self._id, self._layout = swarm, job, model_id, layout
        self._ranges, self._segment, self._share = ranges, segment, share
        self._began = time.monotonic() - (time.perf_counter() - job.meter.started)
        self._peers: dict[str, Peer] = {}
        self._members: dict[str, bool] = {}
        """Those that are listed now, as `Schedule.set_members` takes them."""
        self._links: dict[str, Link] = {}
        self._failed: set[str] = set()
        self._lanes: list[Job] = []
        """Idle jobs for taking ranges. A peer's failure ends one of these, and not the load."""
        self._changed = asyncio.Event()
        self._from_peers = self._from_origin = 0
        self._may_copy = layout.weak_version
        """It has yet to see whether a peer has a whole copy, which it would then take whole."""
        share.numbers = {it.span: number for number, it in enumerate(ranges.ranges)}
        share.received = lambda: job.meter.live_bytes()[1]
        self._start_anew()

    async def run(self) -> None:
        meter = self._job.meter
        meter.total_bytes += self._layout.stored_bytes
        meter.total_tensors += self._layout.tensors
        try:
            await self._find_peers(self._job)
            while await self._share_out():
                for span in self._share.checksums:
                    self._count(self._ranges.ranges[self._share.numbers[span]], -1)
                self._start_anew()
        finally:
            for link in self._links.values():
                link.close()
        if self._from_peers:
            sizes = {"bytes": self._from_peers, "origin_bytes": self._from_origin}
            event("taken_from_peers", id=self._id, **sizes, complete=not self._from_origin)

    def _start_anew(self) -> None:
        share, now = self._share, time.monotonic()
        own = self._id, self._swarm.instance, time.time()
        self._schedule = share.schedule = Schedule(*own, self._ranges.units, random.Random(), now)
        self._schedule.unawaited = self._swarm.silent
        share.lineage, share.checksums, share.asked = "", {}, {}
        for address in self._failed:
            self._schedule.drop(address)

    async def _share_out(self) -> bool:
        """Returns whether ranges are still missing, because the copy that it was taking is lost."""
        job, schedule = self._job, self._schedule
        talk = job.child(job.config)  # Stopping it cuts short the questions that are still open.
        self._meet_peers()
        async with asyncio.TaskGroup() as tasks:

            def start(step: Coroutine[Any, Any, None]) -> None:
                job.spawn(tasks, step)

            lookups = tasks.create_task(self._keep_finding_peers(talk))
            while schedule.wanted and not job.stopped and self._goes_on(now := time.monotonic()):
                self._changed.clear()
                for address in schedule.asks(now):
                    start(self._ask(talk, address))
                while not self._may_copy and (take := schedule.take(now)):
                    start(self._take(*take))
                numbers = [] if self._may_copy or self._share.is_copying else schedule.claim(now)
                if numbers:
                    self._share.asked |= dict.fromkeys(numbers, now)
                    start(self._fetch(numbers))
                with suppress(TimeoutError):
                    async with asyncio.timeout(TICK_SECONDS):
                        await self._changed.wait()
            talk.stop()
            lookups.cancel()
        job.raise_if_cancelled()
        return bool(schedule.wanted)

    def _goes_on(self, now: float) -> bool:
        """Begin to copy a lineage where one is on offer, and give it up once it is gone."""
        schedule, share = self._schedule, self._share
        if not (self._may_copy or share.is_copying):
            return True
        statuses = [it for it in schedule.statuses.values() if it.lineage]
        if share.is_copying:
            states = {it.state for it in statuses if it.lineage == share.lineage}
            return bool(states) and not schedule.is_starved(now, patient="ready" in states)
        if schedule.is_settled(now):
            self._may_copy = False
            if statuses:  # The lowest, so that daemons that start together choose the same one.
                share.lineage = min((it.state != "ready", it.lineage) for it in statuses)[1]
                schedule.ask_again()
        return True

    async def _find_peers(self, job: Job) -> None:
        found = {str(peer): peer for peer in await self._swarm.members.find(job)}
        self._peers |= found
        self._members = {address: peer.near for address, peer in found.items()}
        self._swarm.silent.intersection_update(found)

    def _meet_peers(self) -> None:
        callers = self._swarm.callers(self._id).loaders()
        self._schedule.set_members(self._members, callers, time.monotonic())

    async def _keep_finding_peers(self, talk: Job) -> None:
        with suppress(Stopped):
            while True:
                await asyncio.sleep(_LOOKUP_SECONDS)
                await self._find_peers(talk)
                self._meet_peers()

    def _link(self, address: str) -> Link:
        if address not in self._links:
            peer, token = self._peers[address], self._swarm.token
            self._links[address] = Link(
                peer, self._id, self._share.etag, token, self._swarm.ca_file
            )
        return self._links[address]

    def _call(self) -> Call:
        return Call(
            instance=self._swarm.instance,
            port=self._swarm.port,
            began=self._schedule.began,
            owning=self._schedule.owning and not self._share.is_copying,
            age=time.monotonic() - self._began,
            weak=self._layout.weak_version,
            lineage=self._share.lineage,
        )

    async def _ask(self, talk: Job, address: str) -> None:
        schedule, call, asked = self._schedule, self._call(), time.monotonic()
        answered = False
        try:
            status = await talk.run(self._link(address).ask, talk, call)
            self._swarm.silent.discard(address)
            answered = True
            if call.lineage == self._share.lineage:  # Or else it is asked again.
                schedule.heard(address, status, asked, time.monotonic())
        except SourceError as error:
            if not talk.stopped:
                self._drop(address, error)
        finally:
            if not answered and time.monotonic() > asked + FIRST_ANSWER_SECONDS / 2:
                self._swarm.silent.add(address)
            schedule.answered(address)
            self._changed.set()

    async def _take(self, address: str, number: int) -> None:
        job, schedule, asked = self._job, self._schedule, time.monotonic()
        wanted = self._ranges.ranges[number]
        span, lane = wanted.span, self._lanes.pop() if self._lanes else job.child(job.config)
        source = PeerSource(lane, self._link(address), self._call(), self._layout.size)
        source.sequential = True  # One request, since one checksum covers the range.
        block = raw_block(wanted.blocks[0].device, [(source, span.start, len(span), 0)])
        plan = Plan(replace(job.config, readers=1), [replace(block, start=span.start)])
        with suppress(Stopped):
            await execute(lane, plan, _Uncounted(self._segment))
        job.raise_if_cancelled()
        if source.status:
            schedule.heard(address, source.status, asked, time.monotonic())
        if (failure := lane.failure) is None:
            self._lanes.append(lane)
            self._from_peers += len(span)
            self._share.asked[number] = asked - source.age
            self._keep(wanted, source.checksum)
        elif not isinstance(failure, SourceError):
            raise failure
        elif not isinstance(failure, DeclinedError):
            self._drop(address, failure)
        schedule.took(address, number, failure is None, time.monotonic())
        self._changed.set()
        if failure:
            await lane.aclose()

    async def _fetch(self, numbers: list[int]) -> None:
        job, loop, started = self._job, asyncio.get_running_loop(), time.monotonic()
        plan = self._ranges.plan_for(numbers)
        left = {number: len(self._ranges.ranges[number].blocks) for number in numbers}
        number_at = {it.start: n for n in numbers for it in self._ranges.ranges[n].blocks}

        def finish(number: int) -> None:
            checksum = _checksum(self._segment, self._ranges.ranges[number])
            loop.call_soon_threadsafe(self._fetched, number, checksum)

        def receive(block: Block) -> None:
            left[number := number_at[block.start]] -= 1
            if not left[number]:
                finish(number)

        # A checksum may span many blocks, and no byte goes to a peer before it has passed.
        is_final = not (plan.checks or plan.route)
        await execute(job, plan, _Uncounted(self._segment, receive if is_final else None))
        for number in () if is_final else numbers:
            await job.run(finish, number)
        self._schedule.fetched(time.monotonic() - started)
        self._changed.set()

    def _fetched(self, number: int, checksum: str) -> None:
        self._from_origin += self._ranges.ranges[number].stored_bytes
        self._keep(self._ranges.ranges[number], checksum)
        self._schedule.gained(number, time.monotonic())

    def _keep(self, arrived: Range, checksum: str) -> None:
        self._share.checksums[arrived.span] = checksum
        self._count(arrived, 1)
        if not self._share.is_copying:  # Or else the origin may yet replace it.
            self._segment.announce(arrived.span)

    def _count(self, arrived: Range, sign: int) -> None:
        self._job.meter.completed.add(sign * arrived.stored_bytes)
        self._job.meter.tensors.add(sign * arrived.tensors)

    def _drop(self, address: str, error: BaseException) -> None:
        self._failed.add(address)
        if self._schedule.drop(address):
            event("peer_failed", logging.WARNING, peer=address, message=str(error))


class _Uncounted(Destination):
    """The segment's memory. Its progress is counted in ranges, wherever they come from."""

    has_memory, counted = True, False

    def __init__(
        self, segment: SegmentDestination, receive: Callable[[Block], None] | None = None
    ) -> None:
        self._segment, self._receive, self.prefault = segment, receive, segment.prefault

    def memory_for(self, block: Block) -> Memory:
        return self._segment.memory_for(block)

    def receive(self, block: Block, memory: list[Memory], release: Release) -> None:
        if self._receive:
            self._receive(block)


def _is_from_an_earlier_load(plan: Plan) -> bool:
    """Whether the disk cache has these weak files, whose bytes may then not join a peer's.

    If it has only a part, it drops that, so that every range comes from the origin.
    """
    entries = (slot.entry for block in plan.blocks for slot in block.slots)
    stored = [it for entry in entries for it in [p.entry for p in entry.pieces] or [entry]]
    kept = [it for it in stored if it.source.will_read(it.offset, it.nbytes)]
    # Ask again, since a later miss drops the earlier hits.
    return any(it.source.will_read(it.offset, it.nbytes) for it in kept)


def _checksum(segment: SegmentDestination, of: Range) -> str:
    hasher, device, span = checksums.hasher(), of.blocks[0].device, of.span
    for start in range(span.start, span.stop, _HASHED_BYTES):
        memory = segment.mapping[0][start : min(start + _HASHED_BYTES, span.stop)]
        hasher.update(device.to_host(memory).data)
    return hasher.digest().hex()
