"""Who the peers are."""

import logging
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from streamer.runtime.job import Job
from streamer.urls import origin_of

from ..logs import event
from .kubernetes import Endpoint, ServiceWatch, in_pod

_LOOKUPS_AT_ONCE = 32
_NO_NAME = re.compile(r"localhost|[\d.]+|.*:.*")


class Peer(NamedTuple):
    url: str
    address: str
    """One of the addresses that the URL's host stands for."""
    near: bool = True
    """False if it is known to be in another zone."""

    def __str__(self) -> str:
        return address_of(self.address, origin_of(self.url).port)


def address_of(host: str, port: int) -> str:
    """How daemons name a peer to one another."""
    return f"{host.removeprefix('::ffff:')} port {port}"


class Members:
    """The daemons that `--peer` names. This one may be among them."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.urls = urls
        self._failing: set[str] = set()
        origins = {url: origin_of(url) for url in urls if in_pod()}
        self._watches = {
            url: ServiceWatch(it.host, it.port)
            for url, it in origins.items()
            if not _NO_NAME.fullmatch(it.host)
        }

    async def find(self, job: Job) -> list[Peer]:
        """Each load calls this at its start, and then every few seconds."""
        found = await job.map(self._look_up, self.urls, _LOOKUPS_AT_ONCE)
        return [peer for peers in found for peer in peers]

    def _look_up(self, url: str) -> list[Peer]:
        if url in self._watches and (endpoints := self._watches[url].endpoints()) is not None:
            zone = next((it.zone for it in self._watches.values() if it.zone), None)
            return _peers_in(endpoints, url, zone)
        try:
            peers = peers_at(url)
        except OSError as error:  # As for a headless Service with no pod ready yet.
            if url not in self._failing:
                event("peer_failed", logging.WARNING, peer=url, message=str(error))
            self._failing.add(url)
            return []
        self._failing.discard(url)
        return peers


def peers_at(url: str) -> list[Peer]:
    _, host, port = origin_of(url)
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [Peer(url, address) for address in {str(it[4][0]) for it in found}]


def _peers_in(endpoints: list[Endpoint], url: str, zone: str | None) -> list[Peer]:
    parts = urlsplit(url)
    ports = {it.port for it in endpoints}
    urls = {port: parts._replace(netloc=f"{parts.hostname}:{port}").geturl() for port in ports}
    return [
        Peer(urls[it.port], it.address, near=not zone or it.zone in (None, zone))
        for it in endpoints
    ]
