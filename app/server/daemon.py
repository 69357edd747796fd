"""Starting and stopping the daemon."""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import uvicorn
import uvloop

from ..logs import event, start_logging
from ..peers.sending import Connection
from .attach import AttachServer
from .auth import Token
from .listeners import default_socket_path, listen_tcp, listen_unix
from .residency import assemble
from .routes import make_app
from .settings import Settings


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would wait for requests that wait for loads. Those must be cancelled first.
        yield


def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT."""
    start_logging()
    with suppress(ValueError, OSError):  # Every lease and every shard is a descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with listen_tcp(settings.host, settings.port) as http:
        path = settings.socket or default_socket_path(http.getsockname()[1])
        with listen_unix(path.absolute()) as attach:
            uvloop.run(_run(settings, http, attach))


async def _run(settings: Settings, http: socket.socket, attach: socket.socket) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    loop.set_default_executor(ThreadPoolExecutor(1))  # It only closes segments.
    token = Token(settings.token) if settings.token else None
    residency = await assemble(settings)
    app = make_app(residency, attach.getsockname(), token)
    server = _HttpServer(
        uvicorn.Config(
            app,
            http=Connection,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
        )
    )
    gc.freeze()  # A full collection of torch's own objects would stall the probes.
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    message = f"listening on http://{host}:{http.getsockname()[1]} and {attach.getsockname()}"
    event("started", message=message, host_memory=residency.holdings.by_tier()["host"])
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([http]))
        chores = [
            tasks.create_task(AttachServer(residency, attach, token).serve()),
            tasks.create_task(residency.holdings.keep_sweeping()),
            tasks.create_task(residency.preloads.run()),
        ]
        await stopping.wait()
        server.should_exit = True
        for chore in chores:
            chore.cancel()
        await residency.loader.close()
    # Ready models need no closing: their memory goes with the process, or stays in --state-dir.
    await residency.holdings.settle()
    event("stopped")
