"""Making connections: addresses, proxies and TLS."""

import ipaddress
import itertools
import socket
import ssl
import threading
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from streamer.errors import DeniedError, OptionError, SourceError
from streamer.protocol.http_client import tls_context
from streamer.runtime.guard import Guard
from streamer.runtime.job import Job
from streamer.urls import Origin, basic_credentials, origin_of, scheme_of

from .connection import Connection
from .stalls import StallDetector, TransientError, interruptibly

_Address = tuple[int, Any]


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

    def dial(self, detector: StallDetector) -> Connection:
        detector.begin()
        connection = self._connect(detector)
        try:
            if self._server.scheme == "https":
                if self.proxy:
                    self._tunnel(connection, self.proxy)
                connection.start_tls(self._tls_context(), self._server.host)
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def _tls_context(self) -> ssl.SSLContext:
        try:
            with self._lock:
                return tls_context(self._ca_bundle)
        except OSError as error:
            raise SourceError(f"the CA bundle {self._ca_bundle} is unusable: {error}") from None

    def _connect(self, detector: StallDetector) -> Connection:
        failure = OSError("no address")
        for family, address in self._candidates():
            if not self.proxy:
                self._job.guard.check_address(str(address[0]), self._server.host)
            try:
                return Connection(family, address, detector)
            except OSError as error:
                self._failed.add((family, address))
                failure = error
            except TransientError:
                self._failed.add((family, address))
                raise
        raise failure

    def _candidates(self) -> list[_Address]:
        """The addresses to try, rotated so that connections spread over all of them."""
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
        """The proxy resolves the name, so show the guard its local addresses, if it has any."""
        if type(self._job.guard) is not Guard:
            with suppress(socket.gaierror):
                for _, address in self._look_up(self._server):
                    self._job.guard.check_address(str(address[0]), self._server.host)

    def _look_up(self, origin: Origin) -> list[_Address]:
        query = partial(socket.getaddrinfo, origin.host, origin.port, type=socket.SOCK_STREAM)
        try:
            ipaddress.ip_address(origin.host)
        except ValueError:  # Only a name needs DNS, which may hang.
            query = partial(interruptibly, self._job, query)
        return [(family, address) for family, _, _, _, address in query()]

    def _tunnel(self, connection: Connection, proxy: Proxy) -> None:
        target = self._server.authority
        response = connection.request(
            self._server, "CONNECT", target, {"Host": target, **proxy.headers}
        )
        response.close()
        if response.status == 200:
            return
        cause = f"the proxy {proxy.origin.authority} answered HTTP {response.status} for {target}"
        if response.status >= 500 or response.status == 429:
            raise TransientError(cause)
        kind = DeniedError if response.status in (403, 407) else SourceError
        raise kind(f"{cause}; check https_proxy and its credentials, or use no_proxy")
