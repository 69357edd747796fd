"""A socket that receives straight into the caller's buffers, and waits one tick at a time."""

import errno
import http.client
import io
import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from streamer.errors import SourceError
from streamer.protocol.http_client import is_ready
from streamer.units import KiB, MiB
from streamer.urls import Origin

from .openssl import Decryptor, decryptor_for
from .stalls import TICK, StallDetector

_TIMEVAL = struct.pack("ll", 0, int(TICK * 1e6))
_BATCH = 2 * MiB
_LONGEST_RECORD = 32 * KiB  # An upper bound. OpenSSL may already hold part of a TLS record.


class _Response(http.client.HTTPResponse):
    def begin(self) -> None:
        """Skip interim responses, such as 103 Early Hints. `http.client` skips only 100."""
        super().begin()
        while 102 <= self.status < 200:
            self.headers = None  # type: ignore[assignment]
            super().begin()


class Connection(io.RawIOBase):
    """To `http.client`, both the socket that it sends on and the stream that it parses."""

    detector: StallDetector
    """Times the current request."""

    def __init__(self) -> None:
        self._decryptor: Decryptor | None = None
        self._resources = ExitStack()
        self._parsed = 0
        self._low_water = 1
        self.address: tuple[int, Any] = (0, None)

    def connect(self, family: int, address: Any) -> None:
        self.disconnect()  # From an address that failed.
        self.address = family, address
        self._socket = self._resources.enter_context(socket.socket(family, socket.SOCK_STREAM))
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        code = self._socket.connect_ex(address)
        while code == errno.EINPROGRESS:
            self.detector.check()
            if is_ready(self._socket, select.POLLOUT, TICK):
                code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            self.detector.record(0)
        if code:
            raise OSError(code, os.strerror(code))
        # Use the kernel's timeouts. Python's make the socket non-blocking, which ends MSG_WAITALL.
        self._socket.setblocking(True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL)

    def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._socket.settimeout(TICK)
        tls = context.wrap_socket(self._socket, server_hostname=host, do_handshake_on_connect=False)
        self._socket = self._resources.enter_context(tls)
        self._decryptor = decryptor_for(tls)
        self._resources.callback(self._decryptor.close)
        self._until_done(tls.do_handshake)

    def disconnect(self) -> None:
        self._resources.close()

    def request(
        self,
        origin: Origin,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
    ) -> http.client.HTTPResponse:
        """Send a request, and read the headers of its response."""
        client = http.client.HTTPConnection(origin.host, origin.port)
        client.default_port, client.sock = origin.default_port, self
        client.response_class = _Response
        try:
            client.request(method, target, body, headers)
        except ValueError:  # Its text would show the header.
            raise SourceError(
                f"the credentials for {origin.host} hold characters that HTTP cannot carry; "
                "check them"
            ) from None
        return client.getresponse()

    def receive(self, buffers: Sequence[memoryview], *, whole: bool = True) -> int:
        """Wait for bytes and count them. Zero means that the peer has closed the connection.

        With `whole`, go on receiving for up to a tick, until the buffers are full.
        """
        if self._decryptor:
            return self._until_done(self._decrypt_into, self._decryptor, buffers, whole)
        # The kernel fills every buffer in one call, without retaking the GIL.
        return self._until_done(self._receive_into, buffers, socket.MSG_WAITALL if whole else 0)

    def sendall(self, data: bytes) -> None:
        self._socket.sendall(data)

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.receive([buffer], whole=False)
        self._parsed += count
        return count

    def tell(self) -> int:
        """How far `http.client` has read, which may be beyond the headers."""
        return self._parsed

    def close(self) -> None:
        """Does nothing, since `http.client` calls it before the last body has been read."""

    def _until_done(self, call: Callable[..., int | None], *arguments: object) -> int:
        """Repeat a call that times out after a tick. Returns the count of bytes that it brought."""
        while True:
            self.detector.check()
            try:
                count = call(*arguments) or 0
            except (BlockingIOError, TimeoutError) as error:
                if error.errno == errno.ETIMEDOUT:  # TCP gave up; this is not the end of a tick.
                    raise
                self.detector.record(0)
            else:
                self.detector.record(count)
                return count

    def _receive_into(self, buffers: Sequence[memoryview], flags: int) -> int:
        return self._socket.recvmsg_into(buffers, 0, flags)[0]

    def _decrypt_into(self, source: Decryptor, buffers: Sequence[memoryview], whole: bool) -> int:
        until, due, total = time.monotonic() + TICK, sum(map(len, buffers)), 0
        try:
            for buffer in buffers:
                while buffer:
                    count, awaited = source.read(buffer)
                    buffer, total = buffer[count:], total + count
                    left = until - time.monotonic()
                    if not (count or awaited) or (total and (left <= 0 or not whole)):
                        return total
                    if left <= 0:
                        raise TimeoutError
                    if awaited:
                        self._wait(awaited, (due - total) * whole, left)
        except OSError:
            if not total:  # Otherwise keep these bytes; the next read raises again.
                raise
        return total

    def _wait(self, event: int, due: int, seconds: float) -> None:
        """Wait until a batch of the bytes has arrived, since each wake-up takes the GIL."""
        least = max(1, min(_BATCH, due - _LONGEST_RECORD))
        if least != self._low_water:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, least)
            self._low_water = least
        is_ready(self._socket, event, seconds)
