"""The peers that hold a model, as one source that lasts for as long as any of them does.

It does not use the library's HTTP transport, which would send the token through a proxy, and would
retry where another peer or the origin is the better choice.
"""

import itertools
import logging
import random
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPResponse
from typing import NamedTuple

from streamer.errors import SourceError
from streamer.formats.safetensors import checksums
from streamer.protocol.http_client import NETWORK_ERRORS, DirectConnection
from streamer.resident.filling import Layout, table_of
from streamer.runtime.job import Job
from streamer.runtime.meter import Counter
from streamer.sources.base import PROBE_BYTES, Reader, Source
from streamer.urls import origin_of

from ..logs import event
from ..store.model import ModelInfo
from . import CHECKSUM, ROUTE, etag_of

_MAX_ASKED = 32  # Chosen at random, so that the cost of a load does not grow with the fleet.


class Peer(NamedTuple):
    url: str
    address: str
    """One of the addresses that the URL's host resolves to."""

    def __str__(self) -> str:
        return f"{self.address} port {origin_of(self.url).port}"

    def connect(self, job: Job) -> DirectConnection:
        return DirectConnection(job, self.url, address=self.address, connect_timeout=2, timeout=5)


class _NotHeldError(OSError):
    """The peer works, but has no such model ready."""


@asynccontextmanager
async def open_peers(
    urls: Sequence[str], token: str | None, info: ModelInfo, layout: Layout, job: Job
) -> AsyncIterator[Source | None]:
    """Ask the peers at `urls` for a model. Gives `None` if none of them holds it."""
    etag = await job.run(lambda: etag_of(info.id, table_of(layout)))
    source = PeerSource(job, info.id, etag, layout.size, token, verify=info.verified)
    found = await job.map(peers_at, urls, _MAX_ASKED)
    known = list({str(peer): peer for peers in found for peer in peers}.values())
    asked = random.sample(known, min(len(known), _MAX_ASKED))
    source.holders += itertools.compress(asked, await job.map(source.is_held_by, asked, _MAX_ASKED))
    if layout.weak_version:
        del source.holders[1:]  # Two peers may hold two contents under that one id.
    if not source.holders:
        yield None
        return
    yield source
    event("taken_from_peers", id=info.id, bytes=source.received.value, complete=not job.stopped)


def peers_at(url: str) -> list[Peer]:
    _, host, port = origin_of(url)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:  # As for a headless Service with no pod ready yet.
        _log_failure(url, error)
        return []
    return [Peer(url, address) for address in {str(it[4][0]) for it in found}]


class PeerSource(Source):
    """A segment that peers hold. A faster peer's connections are idle sooner, so it serves more."""

    remote = True

    def __init__(
        self, job: Job, model_id: str, etag: str, size: int, token: str | None, *, verify: bool
    ) -> None:
        self.name, self.size, self.version = f"the peers of {model_id}", size, etag
        self.holders: list[Peer] = []
        self.received = Counter()
        self._job, self._verify, self._path = job, verify, ROUTE.format(model_id=model_id)
        self._headers = {"If-Match": etag} | ({CHECKSUM: "?1"} if verify else {})
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._round_robin = itertools.count()
        self._idle: deque[tuple[Peer, DirectConnection]] = deque()
        self._connections = ExitStack()
        job.add_cleanup(self._connections.close)

    @cached_property
    def head(self) -> bytes:  # type: ignore[override]
        """Fetched on first use, since copying a segment does not need it."""
        self.fill(0, [head := memoryview(bytearray(min(self.size, PROBE_BYTES)))])
        return bytes(head)

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _PeerReader(self, offset)

    def is_held_by(self, peer: Peer) -> bool:
        try:
            with peer.connect(self._job) as connection:
                self._receive(connection, 0, [memoryview(bytearray(1))])
        except NETWORK_ERRORS as error:
            self._job.raise_if_cancelled()
            if not isinstance(error, _NotHeldError):
                _log_failure(peer, error)
            return False
        return True

    def fill(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers from any holder. One that fails is dropped, and the next is tried."""
        while True:
            peer, connection = self._take_connection()
            try:
                self._receive(connection, offset, buffers)
            except NETWORK_ERRORS as error:
                connection.close()
                self._job.raise_if_cancelled()
                with suppress(ValueError):  # Another reader has dropped it already.
                    self.holders.remove(peer)
                    _log_failure(peer, error)
            else:
                self._idle.append((peer, connection))
                return self.received.add(sum(map(len, buffers)))

    def _take_connection(self) -> tuple[Peer, DirectConnection]:
        with suppress(IndexError):  # No idle one is left.
            while True:
                peer, connection = self._idle.pop()
                if peer in self.holders:
                    return peer, connection
                connection.close()
        if not (holders := self.holders[:]):
            raise SourceError(f"{self.name} have all failed")
        peer = holders[next(self._round_robin) % len(holders)]
        return peer, self._connections.enter_context(peer.connect(self._job))

    def _receive(self, http: DirectConnection, start: int, buffers: Sequence[memoryview]) -> None:
        timeout, due = self._job.config.timeout, sum(map(len, buffers))
        deadline, hasher = time.monotonic() + timeout, checksums.hasher()
        span = f"{start}-{start + due - 1}"
        headers = self._headers | {"Range": f"bytes={span}"}
        http.request("GET", http.prefix + self._path, headers=headers)
        with http.getresponse() as reply:
            self._require_range(reply, span, due)
            for buffer in buffers:
                rest = buffer
                while rest:
                    if not (count := reply.fp.readinto1(rest)):
                        raise OSError(f"it hung up with {due} bytes still due")
                    if time.monotonic() > deadline:
                        raise OSError(f"it took over {timeout:g} s for one range")
                    rest, due = rest[count:], due - count
                    self._job.meter.received(count)
                if self._verify:
                    hasher.update(buffer)
        if self._verify and hasher.digest().hex() != reply.headers[CHECKSUM]:
            raise OSError(f"its bytes at {start} were damaged on the way")

    def _require_range(self, reply: HTTPResponse, span: str, nbytes: int) -> None:
        if reply.status in (404, 409):
            raise _NotHeldError("it does not hold the model")
        if reply.status == 401:
            raise OSError("it refused the token; give every peer the same one")
        given = (reply.status, reply.headers["ETag"], reply.length)
        ranged = reply.headers.get("Content-Range", "").startswith(f"bytes {span}/")
        if not ranged or given != (206, self.version, nbytes):
            raise OSError(f"it answered HTTP {reply.status}, and not with that range of that model")


@dataclass
class _PeerReader(Reader):
    source: PeerSource
    offset: int

    def fill(self, buffers: Sequence[memoryview]) -> None:
        if nbytes := sum(map(len, buffers)):
            self.source.fill(self.offset, buffers)
            self.offset += nbytes


def _log_failure(peer: Peer | str, error: Exception) -> None:
    cause = str(error) if isinstance(error, OSError) else f"broken HTTP ({type(error).__name__})"
    event("peer_failed", logging.WARNING, peer=str(peer), message=cause)
