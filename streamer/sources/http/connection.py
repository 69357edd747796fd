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
from collections.abc import Mapping, Sequence
from typing import Any

from streamer.errors import SourceError
from streamer.units import KiB
from streamer.urls import Origin

from .openssl import Decryptor, decryptor_for
from .stalls import TICK, StallDetector

_TIMEVAL = struct.pack("ll", 0, int(TICK * 1e6))
_BATCH = 512 * KiB
_LONGEST_RECORD = 32 * KiB  # An upper bound. OpenSSL may already hold part of a TLS record.


class Connection:
    """Stands in for the socket of an `http.client` connection."""

    def __init__(self, family: int, address: Any, detector: StallDetector) -> None:
        self.detector = detector
        self._decryptor: Decryptor | None = None
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        try:
            self._connect(address)
        except BaseException:
            self._socket.close()
            raise

    def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._socket.settimeout(TICK)
        self._socket = secured = context.wrap_socket(
            self._socket, server_hostname=host, do_handshake_on_connect=False
        )
        self._decryptor = decryptor_for(secured)
        while True:
            self.detector.check()
            try:
                return secured.do_handshake()
            except TimeoutError:
                self.detector.record(0)

    def request(
        self, origin: Origin, method: str, target: str, headers: Mapping[str, str]
    ) -> http.client.HTTPResponse:
        """Send a request, and read the headers of its response."""
        client = http.client.HTTPConnection(origin.host, origin.port)
        client.default_port, client.sock = origin.default_port, self
        try:
            client.request(method, target, headers=headers)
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
        while True:
            self.detector.check()
            try:
                if self._decryptor:
                    count = self._decrypt_into(self._decryptor, buffers, whole)
                else:
                    # The kernel fills every buffer in one call, without retaking the GIL.
                    count = self._socket.recvmsg_into(buffers, 0, socket.MSG_WAITALL * whole)[0]
            except (BlockingIOError, TimeoutError) as error:
                if error.errno == errno.ETIMEDOUT:  # TCP gave up; this is not the end of a tick.
                    raise
                self.detector.record(0)
            else:
                self.detector.record(count)
                return count

    def sendall(self, data: bytes) -> None:
        self._socket.sendall(data)

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(_RawStream(self))

    def close(self) -> None:
        """Does nothing, since `http.client` calls it before the last body has been read."""

    def disconnect(self) -> None:
        if self._decryptor:
            self._decryptor.close()
        self._socket.close()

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
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, least)
        poll = select.poll()
        poll.register(self._socket, event)
        poll.poll(seconds * 1000)

    def _connect(self, address: Any) -> None:
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        code = self._socket.connect_ex(address)
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        while code == errno.EINPROGRESS:
            self.detector.check()
            if poll.poll(TICK * 1000):
                code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            self.detector.record(0)
        if code:
            raise OSError(code, os.strerror(code))
        # Use the kernel's timeouts. Python's make the socket non-blocking, which ends MSG_WAITALL.
        self._socket.setblocking(True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL)


class _RawStream(io.RawIOBase):
    """The stream that `http.client` parses. `tell` shows how far it has read ahead."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._connection.receive([buffer], whole=False)
        self._count += count
        return count

    def tell(self) -> int:
        return self._count
