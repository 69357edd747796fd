"""Filling a segment from the peers that hold its model, for as long as any of them lasts."""

import logging
import random
import threading
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from streamer.devices.host import host_bytes
from streamer.planning.blocks import Block
from streamer.resident.filling import Layout, table_of
from streamer.runtime.job import Job
from streamer.transfer.fetch import Prefault
from streamer.transfer.pool import Pool
from streamer.units import MiB

from ..logs import event
from ..store.model import Facts
from .link import FAULTS, Link, NotHeldError, Peer, Wanted, peers_at
from .protocol import etag_of

_ASKED = 32  # At random among all, so that the cost of a load does not grow with the fleet.
_CONCURRENCY = 8
_RANGE_BYTES = 8 * MiB


class Peers:
    def __init__(self, urls: Sequence[str], token: str | None) -> None:
        self._urls = urls
        self._token = token

    async def take(
        self, job: Job, facts: Facts, layout: Layout, segment: torch.Tensor, prefault: Prefault
    ) -> Sequence[int] | None:
        """The numbers of the blocks left for the origin, or `None` if no peer holds the model."""
        if not self._urls or not layout.size:
            return None
        etag = await job.run(lambda: etag_of(facts.id, table_of(layout)))
        wanted = Wanted(facts.id, etag, facts.verified, self._token)
        found = await job.map(_addresses, self._urls, _ASKED)
        known = list({str(peer): peer for peers in found for peer in peers}.values())
        asked = random.sample(known, min(len(known), _ASKED))
        answers = await job.map(partial(_holds, job, wanted), asked, _ASKED)
        holders = [peer for peer, holds in zip(asked, answers, strict=True) if holds]
        if not holders:
            return None
        taking = await job.run(_Taking, job, layout, wanted, holders)
        buffers = min(_CONCURRENCY, len(taking.ranges))
        pool = Pool(job, layout.blocks[0].device, _RANGE_BYTES, buffers)
        try:
            # A lane may put a range back after the others have ended.
            while taking.ranges and holders:
                await job.map(
                    partial(taking.lane, segment, prefault, pool), range(_CONCURRENCY), _CONCURRENCY
                )
        finally:
            await job.run(pool.close)
        left = taking.give_up()
        taken = layout.size - sum(map(len, taking.ranges))
        event("taken_from_peers", id=facts.id, bytes=taken, complete=not left)
        return left


class _Taking:
    """One segment's ranges, which each lane takes from its peer as fast as that peer gives."""

    def __init__(self, job: Job, layout: Layout, wanted: Wanted, holders: list[Peer]) -> None:
        self._job = job
        self._layout = layout
        self._wanted = wanted
        self._holders = holders
        self._lock = threading.Lock()
        whole = range(layout.size)
        self.ranges = deque(whole[at : at + _RANGE_BYTES] for at in whole[::_RANGE_BYTES])
        self._due = Counter(number for span in self.ranges for number in self._blocks_in(span))
        self._announce(list(self._due), 1)

    def lane(self, segment: torch.Tensor, prefault: Prefault, pool: Pool, number: int) -> None:
        while holders := self._holders[:]:
            peer = holders[number % len(holders)]
            try:
                with Link(self._job, peer, self._wanted) as link:
                    return self._drain(link, segment, prefault, pool)
            except FAULTS as fault:
                self._job.raise_if_cancelled()
                with suppress(ValueError):  # Another lane has dropped it.
                    self._holders.remove(peer)
                    _report(str(peer), fault)

    def give_up(self) -> list[int]:
        """The blocks that are not complete. The transfer that fills them counts them afresh."""
        left = [number for number, due in self._due.items() if due]
        self._announce(left, -1)
        return left

    def _drain(self, link: Link, segment: torch.Tensor, prefault: Prefault, pool: Pool) -> None:
        device = self._layout.blocks[0].device
        while span := self._next():
            place = segment[span.start : span.stop]
            if device.is_host:
                prefault(place.data_ptr(), len(span))
                self._receive(link, span, host_bytes(place))
            else:
                with pool.borrowed() as buffer:
                    self._receive(link, span, buffer.view[: len(span)])
                    with device.copying():
                        device.scatter([(buffer.tensor, [(0, len(span), None, [place])])])
            self._landed(span)

    def _receive(self, link: Link, span: range, into: memoryview) -> None:
        try:
            with self._job.meter.reading:
                link.fill(span.start, into)
        except FAULTS:
            self.ranges.appendleft(span)
            raise

    def _next(self) -> range | None:
        self._job.raise_if_cancelled()
        with suppress(IndexError):
            return self.ranges.popleft()
        return None

    def _landed(self, span: range) -> None:
        meter = self._job.meter
        meter.read.add(len(span))
        with self._lock:
            for number in self._blocks_in(span):
                self._due[number] -= 1
                if not self._due[number]:
                    meter.completed.add(_stored_bytes(self._layout.blocks[number]))
                    meter.tensors.add(len(self._layout.blocks[number].slots))

    def _blocks_in(self, span: range) -> range:
        starts = self._layout.starts
        # A block of empty tensors takes no room, and goes with the range that it touches.
        first = min(bisect_left(starts, span.start), bisect_right(starts, span.start) - 1)
        last = len(starts) if span.stop == self._layout.size else bisect_left(starts, span.stop)
        return range(first, last)

    def _announce(self, numbers: Sequence[int], sign: int) -> None:
        blocks = [self._layout.blocks[number] for number in numbers]
        self._job.meter.total_bytes += sign * sum(map(_stored_bytes, blocks))
        self._job.meter.total_tensors += sign * sum(len(block.slots) for block in blocks)


def _stored_bytes(block: Block) -> int:
    return sum({slot.start: slot.entry.nbytes for slot in block.slots if slot.nbytes}.values())


def _addresses(url: str) -> list[Peer]:
    try:
        return peers_at(url)
    except OSError as fault:  # As for a headless Service with no pod ready yet.
        _report(url, fault)
        return []


def _holds(job: Job, wanted: Wanted, peer: Peer) -> bool:
    try:
        with Link(job, peer, wanted) as link:
            link.fill(0, memoryview(bytearray(1)))
    except FAULTS as fault:
        job.raise_if_cancelled()
        if not isinstance(fault, NotHeldError):
            _report(str(peer), fault)
        return False
    return True


def _report(peer: str, fault: Exception) -> None:
    cause = str(fault) if isinstance(fault, OSError) else f"broken HTTP ({type(fault).__name__})"
    event("peer_failed", logging.WARNING, peer=peer, message=cause)
