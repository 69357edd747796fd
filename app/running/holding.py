"""Fetching a run's weights, lending them to the command's processes, and letting them go."""

import asyncio
import socket
import struct
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress

from streamer.devices import HOST
from streamer.errors import (
    BudgetError,
    IntegrityError,
    StreamerError,
    StreamerWarning,
    UnknownModelError,
    UnreachableError,
    quote,
)
from streamer.protocol.client import LoadFields
from streamer.resident.filling import model_id
from streamer.units import MiB

from ..server.attach import Request, accept_clients
from ..store.refreshes import family_of
from .holders import DaemonHolder, OwnHolder
from .parts import Part
from .readers import Readers
from .settings import RunSettings

_POLL_SECONDS = 0.2
_SCARCE_BYTES = 128 * MiB


class Holding:
    """Each model has a name of the run's own. A daemon keeps a model that has another name too."""

    def __init__(self, settings: RunSettings, readers: Readers) -> None:
        self._settings, self._readers = settings, readers
        self._holder = DaemonHolder(settings.daemon) if settings.daemon else self._own_holder()
        self._ids: dict[str, asyncio.Task[str | None]] = {}
        self._loading: list[str] = []

    def fetch(self, parts: Mapping[str, Part]) -> None:
        self._ids = {name: asyncio.create_task(self._fetch(name, it)) for name, it in parts.items()}

    def keep(self, name: str, model: str) -> None:
        """Keep a daemon's model for the command, even if its own name moves on meanwhile."""

        async def keep() -> str:
            with suppress(StreamerError):
                self._readers.nbytes = (await client.alias(name, model)).bytes
            return model

        self._holder = DaemonHolder(client := self._settings.client)
        self._ids = {name: asyncio.create_task(keep())}

    async def serve(self, listener: socket.socket, let_go: bool) -> None:
        await asyncio.gather(accept_clients(listener, self._lend), *[self._let_go()] * let_go)

    def _own_holder(self) -> "OwnHolder | DaemonHolder":
        return OwnHolder(self._settings.config, self._settings.host_memory)

    async def _fetch(self, name: str, part: Part) -> str | None:
        settings, spec, holder = self._settings, part.spec, self._holder
        fields = LoadFields(name=name, device="cpu", wait=False, refresh=settings.config.refresh)
        fields |= LoadFields(variant=spec.variant, verify=spec.verify, key=spec.key)
        if part.index.version is not None:
            fields["version"] = part.index.version
        try:
            status = await holder.load(part.sources, fields)
            pinned = await asyncio.to_thread(model_id, part.index, spec, "cpu")
            is_other = family_of(status.id) != family_of(pinned)
            if is_other and all(file.version for file in part.index.files):
                await holder.unload(name)
                raise IntegrityError("the fetch found another version than the folder's")
        except UnreachableError as error:
            if holder is self._holder:
                _warn(f"fetching without the daemon, since {error}")
                self._holder = self._own_holder()
            return await self._fetch(name, part)
        except StreamerError as error:
            is_ours = isinstance(error, BudgetError) and isinstance(holder, OwnHolder)
            cause = "it does not fit in host memory (see --host-memory)" if is_ours else error
            _warn(f"the command will stream {part.index.files[0].name} itself, since {cause}")
            return None
        self._readers.nbytes += status.bytes
        self._loading.append(name)
        return status.id

    async def _lend(self, connection: socket.socket, request: Request) -> None:
        if not (fetch := self._ids.get(request["name"])) or not (model := await fetch):
            raise UnknownModelError(f"this run does not hold {quote(request['name'])}")
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        with self._readers.serving(struct.unpack("3i", peer)[0]) as hear:
            await self._holder.lend(connection, request | {"name": model, "id": model}, hear)

    async def _let_go(self) -> None:
        await asyncio.gather(*self._ids.values())
        while not (self._readers.are_done(time.monotonic()) or self._is_in_the_way()):
            await asyncio.sleep(_POLL_SECONDS)
            await self._report_failures()
        for name in self._ids:
            with suppress(StreamerError):
                await self._holder.unload(name)

    def _is_in_the_way(self) -> bool:
        """Whether the command, which can stream instead, is about to run out of memory."""
        is_idle = isinstance(self._holder, OwnHolder) and not self._readers.attached
        return is_idle and HOST.available() < _SCARCE_BYTES

    async def _report_failures(self) -> None:
        for name in self._loading[:]:
            try:
                status = await self._holder.status(name)
                cause = status.error and status.error.message
            except StreamerError as error:
                cause = str(error)
            if cause:
                _warn(f"the fetch failed: {cause}")
            if cause or status.state == "ready":
                self._loading.remove(name)


def _warn(message: str) -> None:
    warnings.warn(message, StreamerWarning, stacklevel=1)
