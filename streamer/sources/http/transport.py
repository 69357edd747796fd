"""Kept-alive HTTP connections whose bodies are received straight into the caller's memory.

`http.client` on threads costs a quarter of the CPU per byte of the async clients, which all
hand over each piece as a new `bytes`.
"""

import errno
import http.client
import ipaddress
import itertools
import os
import socket
import ssl
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from streamer.errors import BudgetError, DeniedError, OptionError, SourceError
from streamer.protocol.http_client import NETWORK_ERRORS, tls_context
from streamer.runtime.guard import Guard
from streamer.runtime.job import Job
from streamer.runtime.workers import raise_if_exhausted
from streamer.sources.base import OutageError, copy_across, map_errors
from streamer.units import KiB
from streamer.urls import Origin, basic_credentials, origin_of, request_target, scheme_of

from .connection import Connection
from .stalls import NoDescriptorError, ServerStats, StallDetector, TransientError, interruptibly

_Address = tuple[int, Any]
_BETWEEN_REQUESTS = 0.1
_DROPPED = (ConnectionResetError, BrokenPipeError, ssl.SSLEOFError, ssl.SSLZeroReturnError)
_HEADERS = {"Accept": "*/*", "Accept-Encoding": "identity", "User-Agent": "tensor-streamer"}
# The pools of every job, since a server counts the idle connections of them all against its cap.
_POOLS: "WeakValueDictionary[int, ConnectionPool]" = WeakValueDictionary()
os.register_at_fork(after_in_child=_POOLS.clear)


class Proxy(NamedTuple):
    origin: Origin
    headers: Mapping[str, str]


def proxy_for(server: Origin, variables: Mapping[str, str]) -> Proxy | None:
    """The proxy, if any, that `urllib.request.getproxies()` names for a server."""
    key = server.scheme if server.scheme in variables else "all"
    url = variables.get(key)
    if not url or any(_exempts(rule, server) for rule in variables.get("no", "").split(",")):
        return None
    url = url if scheme_of(url) else f"http://{url}"
    with suppress(OptionError):
        if scheme_of(url) == "http":
            origin, credentials = origin_of(url), basic_credentials(url)
            return Proxy(origin, {"Proxy-Authorization": credentials} if credentials else {})
    raise SourceError(
        f"the proxy in {key}_proxy cannot be used; write it as http://host:port, or add "
        f"{server.host} to no_proxy"
    )


def _exempts(rule: str, server: Origin) -> bool:
    rule = rule.strip().lower()
    with suppress(ValueError):
        network = ipaddress.ip_network(rule.strip("[]"), strict=False)
        return ipaddress.ip_address(server.host) in network
    domain = rule.lstrip("*.")
    names = (server.host, server.authority)
    return rule == "*" or (bool(domain) and any(f".{n}".endswith(f".{domain}") for n in names))


class ConnectionPool:
    """One job's connections to one server."""

    def __init__(
        self, job: Job, origin: Origin, ca_bundle: str | None, may_use_proxy: bool = True
    ) -> None:
        self.idle: list[Connection] = []
        self.given_back = 0.0
        """When a connection last became idle."""
        self._job = job
        self._origin = origin
        self._ca_bundle = ca_bundle
        self._proxy = proxy_for(origin, urllib.request.getproxies()) if may_use_proxy else None
        self._next_hop = self._proxy.origin if self._proxy else origin
        self._lock = threading.Lock()
        self._addresses: list[_Address] = []
        self._failed: set[_Address] = set()
        self._look_up_again = True
        self._turns = itertools.count()
        self._stats = ServerStats()
        job.add_cleanup(self._close)
        _POOLS[id(self)] = self

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        detector: StallDetector,
        body: bytes | None = None,
    ) -> "Reply":
        """Send one request. It follows no redirect, and accepts any status."""
        target = request_target(url)
        fields = {**_HEADERS, **headers}
        if self._proxy and self._origin.scheme == "http":
            target = f"http://{self._origin.authority.removesuffix(':80')}{target}"
            fields.update(self._proxy.headers)
        while True:
            try:
                connection, reused = self.idle.pop(), True
            except IndexError:
                connection, reused = Connection(), False
            try:
                connection.detector = detector
                detector.make_room = None if reused else self._make_room
                if not reused:
                    self._dial(connection)
                detector.begin(self._stats)
                response = connection.request(self._origin, method, target, fields, body)
                return Reply(self, connection, response, url, headers)
            except BaseException as error:
                connection.disconnect()
                if not isinstance(error, NETWORK_ERRORS):
                    raise
                # A server may close an idle connection at any time, so just take another.
                if not (reused and isinstance(error, _DROPPED)):
                    raise self.map_error(connection, error) from None

    def distrust(self, connection: Connection) -> None:
        """After a failure, have the next attempt ask DNS again, and prefer another address."""
        self._failed.add(connection.address)
        self._look_up_again = True
        self._close_idle()  # They may lead to the same broken server, or count against its cap.

    def map_error(self, connection: Connection, error: Exception) -> Exception:
        """Map a socket's error to ours. Its text is kept only where it cannot hold the URL."""
        try:
            raise_if_exhausted(error)
        except BudgetError as exhausted:
            self._close_idle(everywhere=True)
            return NoDescriptorError(str(error), final_error=exhausted)
        self.distrust(connection)
        server, proxy = self._origin.authority, self._proxy
        if isinstance(error, ssl.SSLCertVerificationError):
            return SourceError(
                f"the certificate of {server} is not trusted ({error.verify_message}); "
                "name its CA in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
            )
        if isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME:
            where = "proxy's variable" if proxy else "URL"
            return OutageError(f"the host {self._next_hop.host} is unknown; check the {where}")
        if proxy:
            server += f" through the proxy {proxy.origin.authority}"
        if isinstance(error, _DROPPED):
            return TransientError(f"{server} dropped the connection")
        if isinstance(error, OSError):
            return TransientError(f"{server}: {error}")
        return TransientError(f"{server} sent broken HTTP ({type(error).__name__})")

    def _dial(self, connection: Connection) -> None:
        connection.detector.begin()
        self._connect(connection)
        if self._origin.scheme != "https":
            return
        if self._proxy:
            self._tunnel(connection, self._proxy)
        try:
            with self._lock:
                context = tls_context(self._ca_bundle)
        except OSError as error:
            raise_if_exhausted(error)
            raise SourceError(f"the CA bundle {self._ca_bundle} is unusable: {error}") from None
        connection.start_tls(context, self._origin.host)

    def _connect(self, connection: Connection) -> None:
        failure = OSError("no address")
        for family, address in self._candidates():
            if not self._proxy:
                self._job.guard.check_address(str(address[0]), self._origin.host)
            try:
                return connection.connect(family, address)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise
                self._failed.add((family, address))
                failure = error
            except TransientError:
                self._failed.add((family, address))
                raise
        raise failure

    def _candidates(self) -> list[_Address]:
        """The addresses to try, rotated so that connections spread over all of them."""
        with self._lock:
            if self._look_up_again or self._failed.issuperset(self._addresses):
                if self._proxy:
                    self._guard_proxied()
                try:
                    self._addresses = self._look_up(self._next_hop)
                except socket.gaierror:
                    if not self._addresses:  # Otherwise, the last answer is still worth a try.
                        raise
                self._look_up_again = False
                if self._failed.issuperset(self._addresses):
                    self._failed.clear()
            addresses = self._addresses
        turn = next(self._turns) % len(addresses)
        return sorted(
            addresses[turn:] + addresses[:turn],
            key=lambda address: (address in self._failed, address[0] != addresses[0][0]),
        )

    def _guard_proxied(self) -> None:
        """The proxy resolves the name, so show the guard its local addresses, if it has any."""
        if type(self._job.guard) is not Guard:
            with suppress(socket.gaierror):
                for _, address in self._look_up(self._origin):
                    self._job.guard.check_address(str(address[0]), self._origin.host)

    def _look_up(self, origin: Origin) -> list[_Address]:
        query = partial(socket.getaddrinfo, origin.host, origin.port, type=socket.SOCK_STREAM)
        try:
            ipaddress.ip_address(origin.host)
        except ValueError:  # Only a name needs DNS, which may hang.
            query = partial(interruptibly, self._job, query)
        return [(family, address) for family, _, _, _, address in query()]

    def _tunnel(self, connection: Connection, proxy: Proxy) -> None:
        target = self._origin.authority
        headers = {"Host": target, **proxy.headers}
        response = connection.request(self._origin, "CONNECT", target, headers)
        response.close()
        if response.status == 200:
            return
        cause = f"the proxy {proxy.origin.authority} answered HTTP {response.status} for {target}"
        if response.status >= 500 or response.status == 429:
            raise TransientError(cause, throttled=response.status == 429)
        kind = DeniedError if response.status in (403, 407) else SourceError
        raise kind(f"{cause}; check https_proxy and its credentials, or use no_proxy")

    def _make_room(self) -> None:
        """Spare our own while they are only between two requests, since TLS is slow to set up."""
        is_busy = time.monotonic() < self.given_back + _BETWEEN_REQUESTS
        self._close_idle(spare_own=is_busy)

    def _close_idle(self, *, everywhere: bool = False, spare_own: bool = False) -> None:
        """Close this process's idle connections to the server, or to every server."""
        for reference in _POOLS.valuerefs():
            pool = None if spare_own and reference() is self else reference()
            if pool and (everywhere or pool._origin == self._origin):
                pool._close()

    def _close(self) -> None:
        with suppress(IndexError):  # None is left.
            while True:
                self.idle.pop().disconnect()


@dataclass(repr=False)
class Reply(AbstractContextManager["Reply"]):
    """A response whose body is yet to be read. `url` and `sent` are those of its request."""

    _pool: ConnectionPool
    _connection: Connection
    _response: http.client.HTTPResponse
    url: str
    sent: Mapping[str, str]
    redirected_to: str = ""
    """`url` without its signature, if a redirect led to it."""

    def __post_init__(self) -> None:
        self.status, self.headers = self._response.status, self._response.headers
        self.length = self._unread = self._response.length
        self._buffered = self._connection.tell() - self._response.fp.tell()
        self._connection.detector.answered(self.length or 0)

    def receive(self, buffers: Sequence[memoryview]) -> int:
        """Put the body's next bytes in `buffers` and count them. Zero means that it has ended.

        No buffer is empty, and together they are no longer than the rest of a body of known length.
        """
        with map_errors(partial(self._pool.map_error, self._connection), *NETWORK_ERRORS):
            if self._unread is None:
                piece = self._response.read1(min(len(buffers[0]), 256 * KiB))
                return copy_across([memoryview(piece)], buffers)
            if self._buffered:
                # Not `readinto`, which would hold the GIL while the kernel zeroes a huge page.
                piece = self._response.fp.read(min(self._buffered, len(buffers[0])))
                count = copy_across([memoryview(piece)], buffers)
                self._buffered -= count
            else:
                count = self._connection.receive(buffers)
        if not count:
            self._pool.distrust(self._connection)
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
        if self._response.closed:
            return
        if self._unread is None:
            ended = self._response.isclosed()
        else:
            ended = not self._unread and not self._buffered
        self._response.close()
        if failed := self.status >= 500 or self.status in (408, 429):
            self._pool.distrust(self._connection)
        if ended and not failed and not self._response.will_close:
            self._pool.given_back = time.monotonic()
            self._pool.idle.append(self._connection)
        else:
            self._connection.disconnect()

    def __exit__(self, *_: object) -> None:
        self.close()
