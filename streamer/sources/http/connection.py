"""One socket, whose every wait is a tick long, and whose bytes go straight to their destination."""

import errno
import io
import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Sequence
from typing import Any

from streamer.units import KiB

from .openssl import Decryptor, decryptor_for
from .stalls import TICK, Watch

_TIMEVAL = struct.pack("ll", 0, int(TICK * 1e6))
_BATCH = 512 * KiB
_LONGEST_RECORD = 32 * KiB  # With room to spare. Part of one may have left the socket already.


class Wire:
    """Stands in for the socket of an `http.client` connection."""

    def __init__(self, family: int, address: Any, watch: Watch) -> None:
        self.watch = watch
        self._decryptor: Decryptor | None = None
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        try:
            self._connect(address)
        except BaseException:
            self._socket.close()
            raise

    def secure(self, context: ssl.SSLContext, host: str) -> None:
        self._socket.settimeout(TICK)
        self._socket = secured = context.wrap_socket(
            self._socket, server_hostname=host, do_handshake_on_connect=False
        )
        self._decryptor = decryptor_for(secured)
        while True:
            self.watch.judge()
            try:
                return secured.do_handshake()
            except TimeoutError:
                self.watch.record(0)

    def receive(self, buffers: Sequence[memoryview], *, whole: bool = True) -> int:
        """Wait for bytes and count them. Zero means that the peer has closed the connection.

        With `whole`, take all that arrives within a tick: the caller knows that it is due.
        """
        while True:
            self.watch.judge()
            try:
                if self._decryptor:
                    count = self._decrypt_into(self._decryptor, buffers, whole)
                else:
                    # The kernel fills every buffer in one call, with no turn at the GIL between.
                    count = self._socket.recvmsg_into(buffers, 0, socket.MSG_WAITALL * whole)[0]
            except (BlockingIOError, TimeoutError) as error:
                if error.errno == errno.ETIMEDOUT:  # TCP's own verdict, not the end of a tick.
                    raise
                self.watch.record(0)
            else:
                self.watch.record(count)
                return count

    def sendall(self, data: bytes) -> None:
        self._socket.sendall(data)

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Incoming(self))

    def close(self) -> None:
        """`http.client` calls this while a last body is still to be read; see `hang_up`."""

    def hang_up(self) -> None:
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
            if not total:  # Otherwise keep these bytes; the next read meets the fault again.
                raise
        return total

    def _wait(self, event: int, due: int, seconds: float) -> None:
        """For a good part of the bytes that are due, since each waking takes the GIL."""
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
            self.watch.judge()
            if poll.poll(TICK * 1000):
                code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            self.watch.record(0)
        if code:
            raise OSError(code, os.strerror(code))
        # The kernel's timeouts: Python's make the socket non-blocking, which defeats MSG_WAITALL.
        self._socket.setblocking(True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL)


class _Incoming(io.RawIOBase):
    """What `http.client` parses. `tell` reveals how far past the headers it has read."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._wire.receive([buffer], whole=False)
        self._count += count
        return count

    def tell(self) -> int:
        return self._count
