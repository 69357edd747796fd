"""Who the peers are."""

import logging
import socket
from collections.abc import Sequence
from typing import NamedTuple

from streamer.runtime.job import Job
from streamer.urls import origin_of

from ..logs import event

_LOOKUPS_AT_ONCE = 32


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

    async def find(self, job: Job) -> list[Peer]:
        """Each load calls this at its start, and then every few seconds."""
        found = await job.map(self._look_up, self.urls, _LOOKUPS_AT_ONCE)
        return [peer for peers in found for peer in peers]

    def _look_up(self, url: str) -> list[Peer]:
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
