"""The daemon's end of the attach protocol (see `streamer.protocol.attach`)."""

import asyncio
import json
import logging
import os
import socket
from contextlib import suppress
from typing import Any

from streamer import errors
from streamer.errors import quote
from streamer.protocol import attach as wire

from ..logs import event
from ..store.model import Model
from ..store.registry import Registry
from .auth import token_matches
from .services import Services

_LONGEST_REQUEST = 16 * 1024
_REQUEST_SECONDS = 10.0


async def serve_attachments(services: Services, listener: socket.socket) -> None:
    """Accept clients until cancelled."""
    listener.setblocking(False)
    async with asyncio.TaskGroup() as clients:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # Out of descriptors, most likely.
                event("accept_failed", logging.WARNING, message=str(error))
                await asyncio.sleep(0.5)
            else:
                clients.create_task(_serve_client(services, connection))


async def _serve_client(services: Services, connection: socket.socket) -> None:
    with connection, suppress(OSError):
        connection.setblocking(False)
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                request = await _receive_request(connection)
            await _lease(services.registry, connection, await _model_for(services, request))
        except errors.StreamerError as error:
            await services.registry.wait_until_saved()
            frame = wire.error_frame(error.code, str(error))
            await asyncio.get_running_loop().sock_sendall(connection, frame)
        except OSError:
            pass  # The client is gone.
        except Exception:  # Raising would cancel the task group, and end every client's lease.
            logging.getLogger(__name__).exception("an attach failed unexpectedly")


async def _model_for(services: Services, request: dict[str, Any]) -> Model:
    if request.get("instance") not in (None, services.instance):
        raise errors.UnreachableError(
            "the socket here is not that of the daemon at the URL, or the daemon has "
            "just restarted; use the URL of the daemon on this machine"
        )
    if services.token and not token_matches(services.token, request.get("token")):
        raise errors.UnauthorizedError("attaching needs the token; pass Client(token=...)")
    alias = await services.registry.when_ready(request["name"])
    if request.get("id") not in (None, alias.model.id):
        raise errors.ConflictError(
            f"{quote(alias.name)} is the model {alias.model.id}, not {quote(request['id'])}; "
            "attach by id, or load those weights again"
        )
    return alias.model


async def _lease(registry: Registry, connection: socket.socket, model: Model) -> None:
    """Send the model's descriptor and table, and hold the lease until the client disconnects."""
    loop, info = asyncio.get_running_loop(), model.info
    with registry.lease(model) as allocation:
        await registry.wait_until_saved()
        segment, tier = allocation.segment, allocation.tier
        assert segment is not None
        manifest = wire.Manifest(
            id=info.id, device=info.device, tier=tier, size=segment.size, gpu_uuid=info.gpu_uuid
        )
        fd = segment.descriptor_for_client()
        try:
            # The socket's buffer is empty, so this small frame is sent whole.
            socket.send_fds(connection, [wire.manifest_frame(manifest)], [fd])
        finally:
            os.close(fd)
        event("attached", id=model.id, clients=model.leases)
        await loop.sock_sendall(connection, wire.frame(allocation.table))
        while await loop.sock_recv(connection, 4096):
            pass


async def _receive_request(connection: socket.socket) -> dict[str, Any]:
    length = int.from_bytes(await _receive(connection, wire.LENGTH_BYTES), "little")
    request = None
    if length <= _LONGEST_REQUEST:
        with suppress(ValueError, RecursionError):
            request = json.loads(await _receive(connection, length))
    if not isinstance(request, dict) or not isinstance(request.get("name"), str):
        raise errors.DaemonError("that is not an attach request")
    if request.get("protocol") != wire.PROTOCOL:
        raise errors.DaemonError(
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
