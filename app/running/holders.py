"""Who holds a run's weights: the daemon's own parts in this process, or a daemon."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from streamer.config import Config
from streamer.devices import HOST, estimate_gpu_count
from streamer.protocol import attach as wire
from streamer.protocol.client import DaemonClient, LoadFields, off_loop
from streamer.protocol.status import ModelStatus
from streamer.units import GiB, MiB

from ..loading.loader import Loader
from ..schema import LoadRequest
from ..server.attach import Request, lend, listen_beside
from ..store.budget import MemoryBudget
from ..store.evictor import Evictor
from ..store.registry import Registry

Hear = Callable[[bytes], object]

_HEADROOM = 128 * MiB  # For this process's plans, threads and sockets.
_COMMAND_BYTES = 512 * MiB  # What importing torch takes, and so the least that a command needs.
_RANK_BYTES = 4 * GiB  # What an engine's process takes on the host, for each GPU.
_MOST_LOADS = 64


class OwnHolder:
    def __init__(self, config: Config, host_memory: int | None) -> None:
        logging.getLogger("streamer_app").addHandler(logging.NullHandler())  # A run has no log.
        limit = _room_for_a_copy() if host_memory is None else host_memory
        self._registry = Registry(MemoryBudget(limit, None, _HEADROOM, None))
        self._loader = Loader(Evictor(self._registry, None), config, None, None, _MOST_LOADS)

    async def load(self, sources: list[str], fields: LoadFields) -> ModelStatus:
        # Pin it, or one component of a pipeline would evict another.
        given: dict[str, Any] = {"source": sources, **fields, "pin": True}
        return (await self._loader.start(LoadRequest(**given), files=False)).status()

    async def status(self, name: str) -> ModelStatus:
        return self._registry.find(name).status()

    async def unload(self, name: str) -> None:
        await self._registry.unload(name, force=True)

    async def lend(self, connection: socket.socket, request: Request, hear: Hear) -> None:
        await lend(self._registry, connection, request, hear)


@dataclass
class DaemonHolder:
    """Clients attach through this process, which so sees what they read. They need no token."""

    client: DaemonClient

    async def load(self, sources: list[str], fields: LoadFields) -> ModelStatus:
        return await self.client._load(sources, fields)

    async def status(self, name: str) -> ModelStatus:
        return await self.client.status(name)

    async def unload(self, name: str) -> None:
        await self.client.unload(name, force=True)

    async def lend(self, connection: socket.socket, request: Request, hear: Hear) -> None:
        loop, model, early = asyncio.get_running_loop(), request["id"], bool(request.get("early"))
        grant = await off_loop(lambda job: self.client._request_grant(job, model, model, early))

        async def pass_on_news() -> None:
            with suppress(OSError):
                while news := await loop.sock_recv(grant.lease, 1 << 16):
                    await loop.sock_sendall(connection, news)
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

        with closing(grant.lease):
            try:
                socket.send_fds(connection, [wire.manifest_frame(grant.manifest)], [grant.fd])
            finally:
                grant.close_descriptor()
            await loop.sock_sendall(connection, wire.frame(grant.table))
            grant.lease.setblocking(False)
            await listen_beside(connection, pass_on_news(), hear)


def _room_for_a_copy() -> int:
    """Leave the command what it needs. Without a GPU, that includes weights of its own."""
    free, gpus = HOST.available(), estimate_gpu_count()
    half = max(0, free - _COMMAND_BYTES) // 2
    return max(half, free - gpus * _RANK_BYTES) if gpus else half
