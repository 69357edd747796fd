"""Talking to one peer. Calls block.

This is not the library's transport, which would take the token through a proxy, and would retry
where another peer or the origin is the better answer.
"""

import http.client
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from streamer.formats.safetensors import checksums
from streamer.runtime.job import Job
from streamer.urls import origin_of

from .protocol import CHECKSUM, ROUTE

FAULTS = (OSError, http.client.HTTPException)

_CONNECT_SECONDS = 2.0
_SILENT_SECONDS = 5.0


class Peer(NamedTuple):
    url: str
    address: str
    """One of those that the URL's host has."""

    def __str__(self) -> str:
        return f"{self.address} port {origin_of(self.url).port}"


@dataclass(frozen=True)
class Wanted:
    model_id: str
    etag: str
    checked: bool
    token: str | None = field(repr=False)


class NotHeldError(OSError):
    """The peer is well, but has no such model ready."""


def peers_at(url: str) -> list[Peer]:
    _, host, port = origin_of(url)
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [Peer(url, address) for address in {str(it[4][0]) for it in found}]


class Link(ExitStack):
    """One kept-alive connection, opened on first use. Raises `FAULTS`."""

    def __init__(self, job: Job, peer: Peer, wanted: Wanted) -> None:
        super().__init__()
        self._job = job
        self.peer = peer
        self._wanted = wanted
        self._origin = origin_of(peer.url)
        self._http = http.client.HTTPConnection(self._origin.host, self._origin.port)
        self.callback(self._http.close)

    def fill(self, start: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers in turn with the segment's bytes from `start` on."""
        deadline, nbytes = time.monotonic() + self._job.config.timeout, sum(map(len, buffers))
        hasher = checksums.hasher()
        with self._ask(f"{start}-{start + nbytes - 1}", nbytes) as reply:
            for buffer in buffers:
                rest = buffer
                while rest:
                    count = reply.fp.readinto1(rest)
                    if not count:
                        raise OSError(f"it hung up with {nbytes} bytes still due")
                    if time.monotonic() > deadline:
                        raise OSError(f"it took over {self._job.config.timeout:g} s for one range")
                    rest, nbytes = rest[count:], nbytes - count
                if self._wanted.checked:
                    hasher.update(buffer)
        if self._wanted.checked and hasher.digest().hex() != reply.headers[CHECKSUM]:
            raise OSError(f"its bytes at {start} were damaged on the way")

    def _ask(self, span: str, nbytes: int) -> http.client.HTTPResponse:
        wanted = self._wanted
        headers = {"Range": f"bytes={span}", "If-Match": wanted.etag}
        if wanted.token:
            headers["Authorization"] = f"Bearer {wanted.token}"
        if wanted.checked:
            headers[CHECKSUM] = "?1"
        if self._http.sock is None:
            self._http.sock = self._connect()
        prefix = urlsplit(self.peer.url).path.rstrip("/")
        self._http.request("GET", prefix + ROUTE.format(model_id=wanted.model_id), headers=headers)
        reply = self._http.getresponse()
        given = (reply.status, reply.headers["ETag"], reply.length)
        ranged = reply.headers.get("Content-Range", "").startswith(f"bytes {span}/")
        if ranged and given == (206, wanted.etag, nbytes):
            return reply
        reply.close()
        if reply.status in (404, 409):
            raise NotHeldError("it does not hold the model")
        if reply.status == 401:
            raise OSError("it refused the token; give every peer the same one")
        raise OSError(f"it answered HTTP {reply.status}, and not with that range of that model")

    def _connect(self) -> socket.socket:
        sock = socket.create_connection((self.peer.address, self._origin.port), _CONNECT_SECONDS)
        self.callback(sock.close)
        if self._origin.scheme == "https":
            context = self._job.shared(Link, ssl.create_default_context)
            sock = self.enter_context(context.wrap_socket(sock, server_hostname=self._origin.host))
        sock.settimeout(_SILENT_SECONDS)

        def interrupt() -> None:
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # Past any TLS layer.

        self.enter_context(self._job.on_cancel(interrupt))
        return sock
