"""The daemon's end of the attach protocol (see `streamer.protocol.attach`).

`streamer run` serves it too, so it imports nothing of the HTTP server's.
"""

import asyncio
import json
import logging
import os
import re
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from streamer import errors
from streamer.errors import quote
from streamer.protocol import attach as wire
from streamer.protocol.arrivals import HEARTBEAT_SECONDS, arrivals_frame
from streamer.resident.segments import Segment

from ..logs import event
from ..store.model import Alias, Model
from ..store.registry import Registry

if TYPE_CHECKING:
    from .services import Services

Request = dict[str, Any]
Serve = Callable[[socket.socket, Request], Coroutine[Any, Any, None]]
ServeHttp = Callable[[socket.socket, bytes], Coroutine[Any, Any, None]]
"""Takes a connection for its own, with the bytes that have been read from it."""

# As a frame's length, these bytes would be far above the longest request.
_HTTP = re.compile(rb"[A-Z]{3,7} .*", re.DOTALL)
_LONGEST_REQUEST = 16 * 1024
_REQUEST_SECONDS = 10.0
_POLL_SECONDS = 0.01


async def serve_attachments(services: "Services", listener: socket.socket, http: ServeHttp) -> None:
    """Accept clients until cancelled."""
    await accept_clients(listener, partial(_serve_if_allowed, services), http)


async def accept_clients(
    listener: socket.socket, serve: Serve, http: ServeHttp | None = None
) -> None:
    """Call `serve` with each client's request, and tell the client of its errors."""
    listener.setblocking(False)
    async with asyncio.TaskGroup() as clients:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # Out of descriptors, most likely.
                event("accept_failed", logging.WARNING, message=str(error))
                await asyncio.sleep(0.5)
            else:
                clients.create_task(_serve_client(serve, http, connection))


async def _serve_client(serve: Serve, http: ServeHttp | None, connection: socket.socket) -> None:
    with connection, suppress(OSError):
        connection.setblocking(False)
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                head = await _receive(connection, wire.LENGTH_BYTES)
                if http and _HTTP.fullmatch(head):
                    return await http(connection, head)
                request = await _receive_request(connection, int.from_bytes(head, "little"))
            await serve(connection, request)
        except errors.StreamerError as error:
            frame = wire.error_frame(error.code, str(error))
            await asyncio.get_running_loop().sock_sendall(connection, frame)
        except OSError:
            pass  # The client is gone.
        except Exception:  # Raising would cancel the task group, and end every client's lease.
            logging.getLogger(__name__).exception("an attach failed unexpectedly")


async def _serve_if_allowed(
    services: "Services", connection: socket.socket, request: Request
) -> None:
    from .view import View

    if request.get("instance") not in (None, services.instance):
        raise errors.UnreachableError(
            "the socket here is not that of the daemon at the URL, or the daemon has "
            "just restarted; use the URL of the daemon on this machine"
        )
    if (rights := services.keyring.rights_of(request.get("token"))) is None:
        raise errors.UnauthorizedError("attaching needs the token; pass Client(token=...)")
    view = View(services.registry, rights)
    try:
        await lend(view, connection, request | {"name": view.own(request["name"])})
    except errors.StreamerError as error:
        raise view.shown_error(error) from None


async def lend(
    registry: Registry,
    connection: socket.socket,
    request: Request,
    hear: Callable[[bytes], object] = len,
) -> None:
    """Hand over a model, and hold its lease until the client hangs up. `hear` gets what it says."""
    loop = asyncio.get_running_loop()
    try:
        model = (alias := await _alias_for(registry, request)).model
    except errors.StreamerError:
        await registry.wait_until_saved()
        raise
    with registry.lease(alias) as allocation:
        await registry.wait_until_saved()
        segment, tier, info = allocation.segment, allocation.tier, model.info
        assert segment is not None
        table, loading = allocation.table, model.state != "ready"
        if loading and (early_table := segment.early_table):
            table = await asyncio.to_thread(early_table)
        while not table and model.loading:  # It is being sealed.
            await asyncio.sleep(_POLL_SECONDS)
        if model.error:
            raise errors.error_for(model.error.code, str(model.error))
        manifest = wire.Manifest(
            id=info.id,
            device=info.device,
            tier=tier,
            size=segment.size,
            gpu_uuid=info.gpu_uuid,
            loading=loading,
        )
        fd = segment.descriptor_for_client()
        try:
            # The socket's buffer is empty, so this small frame is sent whole.
            socket.send_fds(connection, [wire.manifest_frame(manifest)], [fd])
        finally:
            os.close(fd)
        event("attached", id=model.id, clients=model.leases)
        await loop.sock_sendall(connection, wire.frame(table or allocation.table))
        await listen_beside(
            connection, _announce(connection, model, segment) if loading else None, hear
        )


async def listen_beside(
    connection: socket.socket,
    news: Coroutine[Any, Any, None] | None,
    hear: Callable[[bytes], object],
) -> None:
    """Run `news` until the client hangs up."""
    sending = news and asyncio.create_task(news)
    try:
        while said := await asyncio.get_running_loop().sock_recv(connection, 4096):
            hear(said)
    finally:
        if sending:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)


async def _alias_for(registry: Registry, request: Request) -> Alias:
    alias = None
    if request.get("early") is True:
        alias = await _when_filling(registry, request["name"])
    alias = alias or await registry.when_ready(request["name"])
    if request.get("id") not in (None, alias.model.id):
        raise errors.ConflictError(
            f"{quote(alias.name)} is the model {alias.model.id}, not {quote(request['id'])}; "
            "attach by id, or load those weights again"
        )
    return alias


async def _when_filling(registry: Registry, name: str) -> Alias | None:
    """The name's alias once a client may have its unfinished segment. `None` if it gets ready."""
    ready = asyncio.create_task(registry.when_ready(name))
    try:
        while not ready.done():
            with suppress(errors.UnknownModelError):
                loading = (alias := registry.find(name)).model.loading
                if loading and (segment := loading.allocation.segment) and segment.early_table:
                    return alias
            await asyncio.wait([ready], timeout=_POLL_SECONDS)
        ready.result()
        return None
    finally:
        ready.cancel()


async def _announce(connection: socket.socket, model: Model, segment: Segment) -> None:
    """Say what has arrived, until the load ends. Each frame replaces the last."""
    send = partial(asyncio.get_running_loop().sock_sendall, connection)
    said, due = None, 0.0
    while model.loading:
        if (arrived := segment.arrived) is not said or time.monotonic() > due:
            await send(arrivals_frame(arrived))
            said, due = arrived, time.monotonic() + HEARTBEAT_SECONDS
        await asyncio.sleep(_POLL_SECONDS)
    await send(arrivals_frame(segment.arrived if model.error else [(0, segment.size)]))
    if model.error:
        await send(wire.error_frame(model.error.code, str(model.error)))


async def _receive_request(connection: socket.socket, length: int) -> Request:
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
