"""`sendfile` under uvicorn, which has none of its own.

uvicorn still writes a reply's head and keeps the connection. Only the body goes past it, from
threads that take short turns, so that neither a fast reader nor a stalled one holds anything up.
"""

import asyncio
import os
import select
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from .body import Body

T = TypeVar("T")

EXTENSION = "streamer.connection"

_TURN_SECONDS = 0.02
_STALL_SECONDS = 60.0  # A reader that takes nothing for this long stops holding the model.
_threads = ThreadPoolExecutor(16, "sender")


class Connection(H11Protocol):
    """Puts itself in each request's scope, under `EXTENSION`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._app, self.app = self.app, self._call

    async def _call(self, scope: Any, receive: Any, send: Any) -> None:
        scope.setdefault("extensions", {})[EXTENSION] = self
        await self._app(scope, receive, send)

    async def send_body(self, body: Body) -> bool:
        """Call once the head is sent. False if the reader has gone, or has been hung up on."""
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                while self.transport.get_write_buffer_size() and not self.transport.is_closing():
                    await asyncio.sleep(0.001)
            if self.transport.is_closing():
                return False
            # A descriptor of our own, since uvicorn may close its one at any time.
            out = os.dup(self.transport.get_extra_info("socket").fileno())
            try:
                pump = _Pump(out, body)
                while not await off_loop(pump.take_turn):
                    await _writable(out)
            finally:
                os.close(out)
        except OSError:
            self.transport.abort()
            return False
        if self.transport.is_closing():
            return False
        # h11 asks only for the length of data that someone else has sent.
        self.conn.send_with_data_passthrough(h11.Data(data=range(body.nbytes)))  # type: ignore[arg-type]
        return True


async def off_loop(function: Callable[[], T]) -> T:
    """Never returns while `function` runs, since the caller then closes what it uses."""
    running = asyncio.get_running_loop().run_in_executor(_threads, function)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        raise


class _Pump:
    def __init__(self, out: int, body: Body) -> None:
        self._out = out
        self._source = body.fd
        self._pieces = body.pieces()
        self._rest: memoryview | range | None = range(0)
        self._poll = select.poll()
        self._poll.register(out, select.POLLOUT)

    def take_turn(self) -> bool:
        """True once all is sent."""
        end = time.monotonic() + _TURN_SECONDS
        while self._rest is not None and (left := end - time.monotonic()) > 0:
            if not self._rest:
                self._rest = next(self._pieces, None)
                continue
            try:
                self._rest = self._rest[self._send(self._rest) :]
            except BlockingIOError:
                self._poll.poll(left * 1000)
        return self._rest is None

    def _send(self, piece: memoryview | range) -> int:
        if isinstance(piece, memoryview):
            return os.write(self._out, piece)
        if sent := os.sendfile(self._out, self._source, piece.start, min(len(piece), 1 << 26)):
            return sent
        raise OSError("the segment ends early")


async def _writable(fd: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(fd, ready.set)
    try:
        await asyncio.wait_for(ready.wait(), _STALL_SECONDS)
    finally:
        loop.remove_writer(fd)
