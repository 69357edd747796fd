"""The peers that hold a model as one source, which lasts for as long as any of them does."""

import itertools
import logging
import random
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from streamer.errors import SourceError
from streamer.resident.filling import Layout, OpenReplica, table_of
from streamer.runtime.job import Job
from streamer.runtime.meter import Counter
from streamer.sources.base import Reader, Source

from ..logs import event
from ..store.model import Facts
from .link import FAULTS, Link, NotHeldError, Peer, Wanted, peers_at
from .protocol import etag_of

_ASKED = 32  # At random among all, so that the cost of a load does not grow with the fleet.


class Peers:
    def __init__(self, urls: Sequence[str], token: str | None) -> None:
        self._urls = urls
        self._token = token

    def replica_of(self, facts: Facts, layout: Layout) -> OpenReplica | None:
        return partial(self._open, facts, layout) if self._urls and layout.size else None

    @asynccontextmanager
    async def _open(self, facts: Facts, layout: Layout, job: Job) -> AsyncIterator[Source | None]:
        etag = await job.run(lambda: etag_of(facts.id, table_of(layout)))
        wanted = Wanted(facts.id, etag, facts.verified, self._token)
        found = await job.map(_addresses, self._urls, _ASKED)
        known = list({str(peer): peer for peers in found for peer in peers}.values())
        asked = random.sample(known, min(len(known), _ASKED))
        answers = await job.map(partial(_holds, job, wanted), asked, _ASKED)
        holders = list(itertools.compress(asked, answers))
        if not holders:
            yield None
            return
        yield (source := PeerSource(job, wanted, holders, layout.size))
        event("taken_from_peers", id=facts.id, bytes=source.taken.value, complete=not job.stopped)


class PeerSource(Source):
    """A segment that peers hold. A faster peer's links are idle sooner, so it serves more."""

    remote = True

    def __init__(self, job: Job, wanted: Wanted, holders: list[Peer], size: int) -> None:
        self.name, self.size, self.version = f"the peers of {wanted.model_id}", size, wanted.etag
        self.taken = Counter()
        self._job = job
        self._wanted = wanted
        self._holders = holders
        self._turns = itertools.count()
        self._idle: deque[Link] = deque()

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _PeerReader(self, offset)

    def fill(self, offset: int, buffers: Sequence[memoryview]) -> None:
        while True:
            link = self._link()
            try:
                link.fill(offset, buffers)
            except FAULTS as fault:
                link.close()
                self._job.raise_if_cancelled()
                with suppress(ValueError):  # Another reader has dropped it already.
                    self._holders.remove(link.peer)
                    _report(str(link.peer), fault)
            else:
                self._idle.append(link)
                return self.taken.add(sum(map(len, buffers)))

    def _link(self) -> Link:
        with suppress(IndexError):
            while (link := self._idle.pop()).peer not in self._holders:
                link.close()
            return link
        if not (holders := self._holders[:]):
            raise SourceError(f"{self.name} have all failed")
        link = Link(self._job, holders[next(self._turns) % len(holders)], self._wanted)
        self._job.add_cleanup(link.close)
        return link


@dataclass
class _PeerReader(Reader):
    source: PeerSource
    offset: int

    def fill(self, buffers: Sequence[memoryview]) -> None:
        if nbytes := sum(map(len, buffers)):
            self.source.fill(self.offset, buffers)
            self.offset += nbytes


def _addresses(url: str) -> list[Peer]:
    try:
        return peers_at(url)
    except OSError as fault:  # As for a headless Service with no pod ready yet.
        _report(url, fault)
        return []


def _holds(job: Job, wanted: Wanted, peer: Peer) -> bool:
    try:
        with Link(job, peer, wanted) as link:
            link.fill(0, [memoryview(bytearray(1))])
    except FAULTS as fault:
        job.raise_if_cancelled()
        if not isinstance(fault, NotHeldError):
            _report(str(peer), fault)
        return False
    return True


def _report(peer: str, fault: Exception) -> None:
    cause = str(fault) if isinstance(fault, OSError) else f"broken HTTP ({type(fault).__name__})"
    event("peer_failed", logging.WARNING, peer=peer, message=cause)
