"""Kept-alive HTTP connections whose bodies are received straight into the caller's memory.

`http.client` on threads costs a quarter of the CPU per byte of the async clients, which all
hand over each piece as a new `bytes`.
"""

import http.client
import socket
import ssl
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from streamer.errors import SourceError
from streamer.protocol.http_client import NETWORK_ERRORS
from streamer.runtime.job import Job
from streamer.sources.base import OutageError, map_errors
from streamer.units import KiB
from streamer.urls import Origin, request_target

from .connection import Connection
from .dialer import Dialer
from .stalls import ServerStats, StallDetector, TransientError

_DROPPED = (ConnectionResetError, BrokenPipeError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class ConnectionPool:
    """One job's connections to one server."""

    def __init__(self, job: Job, origin: Origin, ca_bundle: str | None) -> None:
        self.idle: list[Connection] = []
        self._origin = origin
        self._dialer = Dialer(job, origin, ca_bundle)
        self._stats = ServerStats()
        job.add_cleanup(self._close)

    def request(
        self, method: str, url: str, headers: Mapping[str, str], detector: StallDetector
    ) -> "Reply":
        """Send one request. It follows no redirect, and accepts any status."""
        target = request_target(url)
        fields = {"Accept-Encoding": "identity", "User-Agent": "tensor-streamer", **headers}
        if self._dialer.proxy and self._origin.scheme == "http":
            target = f"http://{self._origin.authority.removesuffix(':80')}{target}"
            fields.update(self._dialer.proxy.headers)
        while True:
            try:
                connection, reused = self.idle.pop(), True
            except IndexError:
                with map_errors(self.map_error, *NETWORK_ERRORS):
                    connection, reused = self._dialer.dial(detector), False
            try:
                connection.detector = detector
                detector.begin(self._stats)
                response = connection.request(self._origin, method, target, fields)
                return Reply(self, connection, response, url, headers)
            except BaseException as error:
                connection.disconnect()
                if not isinstance(error, NETWORK_ERRORS):
                    raise
                # A server may close an idle connection at any time, so just take another.
                if not (reused and isinstance(error, _DROPPED)):
                    raise self.map_error(error) from None

    def map_error(self, error: Exception) -> Exception:
        """Map a socket's error to ours. Its text is kept only where it cannot hold the URL."""
        server, proxy = self._origin.authority, self._dialer.proxy
        if isinstance(error, ssl.SSLCertVerificationError):
            return SourceError(
                f"the certificate of {server} is not trusted ({error.verify_message}); "
                "name its CA in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
            )
        if isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME:
            host, where = (proxy.origin, "proxy's variable") if proxy else (self._origin, "URL")
            return OutageError(f"the host {host.host} is unknown; check the {where}")
        if proxy:
            server += f" through the proxy {proxy.origin.authority}"
        if isinstance(error, _DROPPED):
            return TransientError(f"{server} dropped the connection")
        if isinstance(error, OSError):
            return TransientError(f"{server}: {error}")
        return TransientError(f"{server} sent broken HTTP ({type(error).__name__})")

    def _close(self) -> None:
        while self.idle:
            self.idle.pop().disconnect()


class Reply(AbstractContextManager["Reply"]):
    """A response whose body is yet to be read. `url` and `sent` are those of its request."""

    def __init__(
        self,
        pool: ConnectionPool,
        connection: Connection,
        response: http.client.HTTPResponse,
        url: str,
        sent: Mapping[str, str],
    ) -> None:
        self.status = response.status
        self.headers = response.headers
        self.length = response.length
        self.url = url
        self.sent = sent
        self.redirected = False
        self._pool = pool
        self._connection = connection
        self._response = response
        self._closed = False
        self._unread = response.length
        self._buffered = response.fp.raw.tell() - response.fp.tell()
        connection.detector.answered(self.length or 0)

    def receive(self, buffers: Sequence[memoryview]) -> int:
        """Put the body's next bytes in `buffers` and count them. Zero means that it has ended.

        No buffer is empty, and together they are no longer than the rest of a body of known length.
        """
        with map_errors(self._pool.map_error, *NETWORK_ERRORS):
            if self._unread is None:
                piece = self._response.read1(min(len(buffers[0]), 256 * KiB))
                buffers[0][: len(piece)] = piece
                return len(piece)
            if self._buffered:
                count = self._response.fp.readinto(buffers[0][: self._buffered])
                self._buffered -= count
            else:
                count = self._connection.receive(buffers)
        if not count:
            raise TransientError(f"the connection closed with {self._unread} bytes still due")
        self._unread -= count
        return count

    def body(self, limit: int) -> bytes:
        """The body, or its first `limit` bytes."""
        limit = limit if self._unread is None else min(limit, self._unread)
        body = bytearray()
        piece = memoryview(bytearray(min(limit, 256 * KiB)))
        while len(body) < limit and (count := self.receive([piece[: limit - len(body)]])):
            body += piece[:count]
        return bytes(body)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._unread is None:
            ended = self._response.isclosed()
        else:
            ended = not self._unread and not self._buffered
        self._response.close()
        if ended and not self._response.will_close:
            self._pool.idle.append(self._connection)
        else:
            self._connection.disconnect()

    def __exit__(self, *_: object) -> None:
        self.close()
