"""Making connections: addresses, proxies and TLS."""

import http.client
import ipaddress
import itertools
import socket
import ssl
import threading
import urllib.request
from contextlib import suppress
from functools import partial
from typing import Any, cast

from streamer.errors import DeniedError, SourceError
from streamer.protocol.http_client import tls_context
from streamer.runtime.guard import Guard
from streamer.runtime.job import Job
from streamer.urls import Origin

from .connection import Wire
from .proxies import Proxy, proxy_for
from .stalls import TransientError, Watch, interruptibly

_Address = tuple[int, Any]


class Dialer:
    """Connects one job to one server."""

    def __init__(self, job: Job, server: Origin, ca_bundle: str | None) -> None:
        self._job = job
        self._server = server
        self._ca_bundle = ca_bundle
        self.proxy = proxy_for(server, urllib.request.getproxies())
        self._lock = threading.Lock()
        self._addresses: list[_Address] = []
        self._failed: set[_Address] = set()
        self._turns = itertools.count()

    def dial(self, watch: Watch) -> Wire:
        watch.begin()
        wire = self._connect(watch)
        try:
            if self._server.scheme == "https":
                if self.proxy:
                    self._tunnel(wire, self.proxy)
                wire.secure(self._tls_context(), self._server.host)
        except BaseException:
            wire.hang_up()
            raise
        return wire

    def _tls_context(self) -> ssl.SSLContext:
        try:
            with self._lock:
                return tls_context(self._ca_bundle)
        except OSError as error:
            raise SourceError(f"the CA bundle {self._ca_bundle} is unusable: {error}") from None

    def _connect(self, watch: Watch) -> Wire:
        failure = OSError("no address")
        for family, address in self._candidates():
            if not self.proxy:
                self._job.guard.check_address(str(address[0]), self._server.host)
            try:
                return Wire(family, address, watch)
            except OSError as error:
                self._failed.add((family, address))
                failure = error
            except TransientError:
                self._failed.add((family, address))
                raise
        raise failure

    def _candidates(self) -> list[_Address]:
        """Each connection starts at another address, since a large store has many."""
        with self._lock:
            if self._failed.issuperset(self._addresses):
                if self.proxy:
                    self._guard_proxied()
                self._addresses = self._look_up(self.proxy.origin if self.proxy else self._server)
                self._failed.clear()
            addresses = self._addresses
        turn = next(self._turns) % len(addresses)
        return sorted(
            addresses[turn:] + addresses[:turn],
            key=lambda address: (address in self._failed, address[0] != addresses[0][0]),
        )

    def _guard_proxied(self) -> None:
        """The proxy resolves the name; the guard sees what it means here, if it means anything."""
        if type(self._job.guard) is not Guard:
            with suppress(socket.gaierror):
                for _, address in self._look_up(self._server):
                    self._job.guard.check_address(str(address[0]), self._server.host)

    def _look_up(self, origin: Origin) -> list[_Address]:
        query = partial(socket.getaddrinfo, origin.host, origin.port, type=socket.SOCK_STREAM)
        found = query() if _is_address(origin.host) else interruptibly(self._job, query)
        return [(family, address) for family, _, _, _, address in found]

    def _tunnel(self, wire: Wire, proxy: Proxy) -> None:
        target = self._server.authority
        fields = "".join(f"{name}: {value}\r\n" for name, value in proxy.headers.items())
        wire.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{fields}\r\n".encode())
        with http.client.HTTPResponse(cast(socket.socket, wire), method="CONNECT") as response:
            response.begin()
        if response.status == 200:
            return
        cause = f"the proxy {proxy.origin.authority} answered HTTP {response.status} for {target}"
        if response.status >= 500 or response.status == 429:
            raise TransientError(cause)
        kind = DeniedError if response.status in (403, 407) else SourceError
        raise kind(f"{cause}; check https_proxy and its credentials, or use no_proxy")


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
