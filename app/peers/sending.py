"""Sending a reply's body from a segment with `sendfile`, which uvicorn lacks.

uvicorn still writes the head and keeps the connection. Threads send the body in short time slices,
so that neither a fast reader nor a stalled one keeps a thread from the others. Under TLS the
threads only read, and the transport encrypts.
"""

import asyncio
import os
import select
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from streamer.devices import HOST, Device, open_device
from streamer.devices.memory import Bytes, Memory
from streamer.formats.safetensors import checksums
from streamer.regions import StridedRegion
from streamer.resident.segments import Segment
from streamer.units import MiB

from .files import File

T = TypeVar("T")

EXTENSION = "streamer.connection"

_COPY_BYTES = MiB
_SLICE_SECONDS = 0.02
_threads = ThreadPoolExecutor(16, "sender")


@dataclass
class Body:
    """The bytes of one reply, read from a segment. Its methods block."""

    segment: Segment
    file: File
    wanted: range
    stall_seconds: float = 60.0
    """A reader that takes nothing for this long is disconnected."""

    def __post_init__(self) -> None:
        self._window, self._window_start = HOST.allocate(0), 0

    def pieces(self) -> Iterator[memoryview | range]:
        """Bytes, or a range of the segment's file that the kernel can send by itself."""
        for part, wanted in self.file.slices(self.wanted):
            if isinstance(part, memoryview):
                yield part[wanted.start : wanted.stop]
            elif isinstance(part, StridedRegion):
                yield from (self._gather(part, step).data for step in _steps(wanted))
            elif self.segment.gpu is not None:
                for step in _steps(wanted):
                    yield self._on_host(part.start + step.start, len(step)).data
            else:
                yield range(part.start + wanted.start, part.start + wanted.stop)

    def chunks(self) -> Iterator[memoryview]:
        """The same, but all as bytes."""
        for piece in self.pieces():
            if isinstance(piece, memoryview):
                yield piece
                continue
            for step in _steps(piece):
                if len(data := os.pread(self.segment.fd, len(step), step.start)) < len(step):
                    raise OSError("the segment ends early")
                yield memoryview(data)

    def checksum(self) -> str:
        hasher = checksums.hasher()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.digest().hex()

    @cached_property
    def _mapping(self) -> Memory:
        return self.segment.readable()

    @cached_property
    def _device(self) -> Device:
        return HOST if self.segment.gpu is None else open_device(self.segment.gpu)

    def _on_host(self, start: int, nbytes: int) -> Bytes:
        """Copy a short range to the host, and read ahead, since what follows is often next."""
        if not 0 <= start - self._window_start <= len(self._window) - nbytes:
            self._window = self._device.to_host(self._mapping[start : start + _COPY_BYTES])
            self._window_start = start
        return self._window[start - self._window_start :][:nbytes]

    def _gather(self, region: StridedRegion, wanted: range) -> Bytes:
        reach = region.stop - region.offset
        if reach > _COPY_BYTES:
            return self._device.read_strided(self._mapping, region, wanted)
        storage = self._on_host(region.offset, reach)
        return HOST.read_strided(storage, region._replace(offset=0), wanted)


def _steps(whole: range) -> Iterator[range]:
    return (whole[start : start + _COPY_BYTES] for start in range(0, len(whole), _COPY_BYTES))


class Connection(H11Protocol):
    """Puts itself in each request's scope, under `EXTENSION`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._app, self.app = self.app, self._call

    async def _call(self, scope: Any, receive: Any, send: Any) -> None:
        scope.setdefault("extensions", {})[EXTENSION] = self
        await self._app(scope, receive, send)

    async def send_body(self, body: Body) -> bool:
        """Call once the head is sent. Returns False if the connection was lost or aborted."""
        try:
            async with asyncio.timeout(body.stall_seconds):
                while self.transport.get_write_buffer_size() and not self.transport.is_closing():
                    await asyncio.sleep(0.001)
            if self.transport.is_closing():
                return False
            await (self._send_encrypted if self.scheme == "https" else self._send_plain)(body)
        except OSError:
            self.transport.abort()
            return False
        if self.transport.is_closing():
            return False
        # Tell h11 how much was sent past it. It looks only at the length of `data`.
        self.conn.send_with_data_passthrough(h11.Data(data=body.wanted))  # type: ignore[arg-type]
        return True

    async def _send_plain(self, body: Body) -> None:
        # Duplicate the descriptor, since uvicorn may close its own at any time.
        out = os.dup(self.transport.get_extra_info("socket").fileno())
        try:
            slices = _send_in_slices(out, body)
            while await off_loop(lambda: next(slices, False)):
                await _writable(out, body.stall_seconds)
        finally:
            os.close(out)

    async def _send_encrypted(self, body: Body) -> None:
        chunks = body.chunks()
        while (chunk := await off_loop(lambda: next(chunks, None))) is not None:
            if self.transport.is_closing() or self.cycle.disconnected:
                raise ConnectionResetError
            self.transport.write(chunk)
            async with asyncio.timeout(body.stall_seconds):
                await self.flow.drain()


async def off_loop(function: Callable[[], T]) -> T:
    """Never returns while `function` runs, since the caller then closes what it uses."""
    running = asyncio.get_running_loop().run_in_executor(_threads, function)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        raise


def _send_in_slices(out: int, body: Body) -> Iterator[bool]:
    """Send the body, and yield True each time that a time slice runs out."""
    poll = select.poll()
    poll.register(out, select.POLLOUT)
    end = time.monotonic() + _SLICE_SECONDS
    for piece in body.pieces():
        while piece:
            if time.monotonic() > end:
                yield True
                end = time.monotonic() + _SLICE_SECONDS
            try:
                piece = piece[_send(out, body.segment.fd, piece) :]
            except BlockingIOError:
                poll.poll(max(0, end - time.monotonic()) * 1000)


def _send(out: int, source: int, piece: memoryview | range) -> int:
    if isinstance(piece, memoryview):
        return os.write(out, piece)
    if sent := os.sendfile(out, source, piece.start, min(len(piece), 64 * MiB)):
        return sent
    raise OSError("the segment ends early")


async def _writable(fd: int, seconds: float) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(fd, ready.set)
    try:
        async with asyncio.timeout(seconds):
            await ready.wait()
    finally:
        loop.remove_writer(fd)
