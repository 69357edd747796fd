"""The daemon's end of the attach protocol (see `streamer.protocol.attach`)."""

import asyncio
import json
import logging
import os
import socket
from contextlib import suppress
from typing import Any

from streamer.errors import (
    ConflictError,
    DaemonError,
    StreamerError,
    UnauthorizedError,
    UnreachableError,
    quote,
)
from streamer.protocol import attach as wire

from ..logs import event
from ..store.model import Model
from .auth import Token
from .residency import Residency

_LONGEST_REQUEST = 16 * 1024
_REQUEST_SECONDS = 10.0


class AttachServer:
    def __init__(self, residency: Residency, listener: socket.socket, token: Token | None) -> None:
        self._token = token
        self._registry = residency.registry
        self._instance = residency.instance
        self._listener = listener

    async def serve(self) -> None:
        """Until cancelled."""
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        async with asyncio.TaskGroup() as clients:
            while True:
                try:
                    connection, _ = await loop.sock_accept(self._listener)
                except OSError as error:  # Out of descriptors, most likely.
                    event("accept_failed", logging.WARNING, message=str(error))
                    await asyncio.sleep(0.5)
                    continue
                clients.create_task(self._serve_client(connection))

    async def _serve_client(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with connection, suppress(OSError):
            connection.setblocking(False)
            try:
                async with asyncio.timeout(_REQUEST_SECONDS):
                    request = await _receive_request(connection)
                if request.get("instance") not in (None, self._instance):
                    raise UnreachableError(
                        "the socket here is not that of the daemon at the URL, or the daemon has "
                        "just restarted; use the URL of the daemon on this machine"
                    )
                if self._token and not self._token.matches(request.get("token")):
                    raise UnauthorizedError("attaching needs the token; pass Client(token=...)")
                await self._lease(connection, await self._model_for(request))
            except StreamerError as error:
                await loop.sock_sendall(connection, wire.error_frame(error.code, str(error)))
            except OSError:
                pass  # The client is gone.
            except Exception:  # One client must not end the others' leases.
                logging.getLogger(__name__).exception("an attach failed unexpectedly")

    async def _model_for(self, request: dict[str, Any]) -> Model:
        label = await self._registry.when_ready(request["name"])
        if request.get("id") not in (None, label.model.id):
            raise ConflictError(
                f"{quote(label.name)} is the model {label.model.id}, not {quote(request['id'])}; "
                "attach by id, or load those weights again"
            )
        return label.model

    async def _lease(self, connection: socket.socket, model: Model) -> None:
        loop = asyncio.get_running_loop()
        with self._registry.lease(model) as holding:
            assert holding.segment is not None
            manifest = wire.Manifest(
                id=model.id,
                device=model.facts.device,
                tier=holding.tier,
                size=holding.segment.size,
                gpu_uuid=model.facts.gpu_uuid,
            )
            fd = holding.segment.descriptor_for_client()
            try:
                # The socket's buffer is empty, so this small frame goes whole.
                socket.send_fds(connection, [wire.manifest_frame(manifest)], [fd])
            finally:
                os.close(fd)
            event("attached", id=model.id, clients=model.leases)
            await loop.sock_sendall(connection, wire.frame(holding.table))
            while await loop.sock_recv(connection, 4096):
                pass


async def _receive_request(connection: socket.socket) -> dict[str, Any]:
    length = int.from_bytes(await _receive(connection, wire.LENGTH_BYTES), "little")
    request = None
    if length <= _LONGEST_REQUEST:
        with suppress(ValueError, RecursionError):
            request = json.loads(await _receive(connection, length))
    if not isinstance(request, dict) or not isinstance(request.get("name"), str):
        raise DaemonError("that is not an attach request")
    if request.get("protocol") != wire.PROTOCOL:
        raise DaemonError(
            f"this daemon speaks attach protocol {wire.PROTOCOL}, not "
            f"{quote(request.get('protocol'))}; upgrade the older side"
        )
    return request


async def _receive(connection: socket.socket, nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        piece = await asyncio.get_running_loop().sock_recv(connection, nbytes - len(data))
        if not piece:
            raise ConnectionResetError
        data += piece
    return data
