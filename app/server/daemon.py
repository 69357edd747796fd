"""Starting and stopping the daemon."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import stat
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import uvicorn
import uvloop

from streamer.errors import DaemonError

from ..logs import event, start_logging
from ..peers.sending import Connection
from .attach import serve_attachments
from .renewal import Renewed
from .routes import make_app
from .services import build_services
from .settings import Settings
from .tls import listening_context, read_certificate, require_authorities
from .tokens import Keyring


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # Leave signals to `_run`, which cancels the loads that open requests are waiting for.
        yield

    async def take_over(self, connection: socket.socket, head: bytes) -> None:
        """Serve HTTP on a connection that was accepted elsewhere, and has sent `head`."""
        protocol = partial(_Begun, head, self.config, self.server_state, {})
        owned = socket.socket(fileno=connection.detach())
        await asyncio.get_running_loop().connect_accepted_socket(protocol, owned)


class _Begun(Connection):
    def __init__(self, head: bytes, *arguments: object) -> None:
        super().__init__(*arguments)
        self._head = head

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.data_received(self._head)


def serve(settings: Settings, warnings: Sequence[str] = ()) -> None:
    """Log the warnings, and run until SIGTERM or SIGINT."""
    keyring, certificate = Keyring(settings), None
    if settings.tls_cert and settings.tls_key:
        certificate = read_certificate(settings.tls_cert, settings.tls_key)
    if settings.peer_ca:
        require_authorities(settings.peer_ca)
    start_logging(settings.log_level)
    for message in warnings:
        event("warning", logging.WARNING, message=message)
    with suppress(ValueError, OSError):  # Every lease and every shard is a descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _listen_tcp(settings.host, settings.port) as http:
        path = settings.socket or _default_socket_path(http.getsockname()[1])
        with _listen_unix(path.absolute()) as attach:
            uvloop.run(_run(settings, keyring, certificate, http, attach))


async def _run(
    settings: Settings,
    keyring: Keyring,
    certificate: Renewed[ssl.SSLContext] | None,
    http: socket.socket,
    attach: socket.socket,
) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    loop.set_default_executor(ThreadPoolExecutor(1))  # For aiofiles.
    services = await build_services(settings, keyring)
    registry, services.swarm.port = services.registry, http.getsockname()[1]
    config = uvicorn.Config(
        make_app(services, attach.getsockname()),
        interface="asgi3",
        http=Connection,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=2,
    )
    config.load()
    config.ssl = listening_context(certificate) if certificate else None
    server = _HttpServer(config)
    gc.freeze()  # Keep the imported modules out of full collections, which would stall probes.
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"{'https' if certificate else 'http'}://{host}:{http.getsockname()[1]}"
    message = f"listening on {url} and {attach.getsockname()}"
    event("started", message=message, host_memory=registry.budget.by_tier()["host"])
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([http]))
        background = [
            tasks.create_task(serve_attachments(services, attach, server.take_over)),
            tasks.create_task(registry.budget.keep_sweeping()),
            tasks.create_task(services.loader.evictor.keep_reserve()),
            tasks.create_task(services.preloads.run()),
            *(tasks.create_task(it.keep_fresh()) for it in (*keyring.files, certificate) if it),
        ]
        services.followers.resume()
        await stopping.wait()
        services.stopping.set()
        server.should_exit = True
        for task in background:
            task.cancel()
        await services.followers.close()
        await services.loader.close()
    # Ready models need no closing: their memory goes with the process, or stays in --state-dir.
    await registry.wait_until_saved()
    await registry.wait_until_freed()
    event("stopped")


def _listen_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # `::` then takes IPv4 too.
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=2048, dualstack_ipv6=both
        )
    except OSError as error:
        raise DaemonError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _default_socket_path(port: int) -> Path:
    """A path in a folder that only this user can enter."""
    folder = Path(tempfile.gettempdir(), f"streamer-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise DaemonError(f"{folder} is not private to this user; remove it, or pass --socket")
    return folder / f"{port}.sock"


@contextmanager
def _listen_unix(path: Path) -> Iterator[socket.socket]:
    """Let in whoever can enter the socket's folder, since a client may run as another user."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_if_stale(path)
            listener.bind(str(path))
            path.chmod(0o666)
            listener.listen(1024)
        except OSError as error:
            raise DaemonError(
                f"cannot listen on {path}: {error.strerror or error}; choose another --socket"
            ) from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _remove_if_stale(path: Path) -> None:
    if path.exists() and stat.S_ISSOCK(path.lstat().st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()
