"""Decrypting many TLS records in one call, with the GIL released throughout.

`ssl` returns one record of 16 KiB at a time and retakes the GIL for each, which holds a process to
about 2 GB/s however many cores it has. OpenSSL's own buffering filter loops over records in C. So
`ssl` still connects, checks the certificate and writes, and only reading goes through that filter.
"""

import _ssl
import ctypes
import errno
import select
import socket
import ssl
import sys
import weakref
from ctypes import byref, c_char, c_int, c_long, c_size_t, c_ulong, c_void_p
from functools import cache
from typing import Any

from streamer.units import KiB

_READ_AHEAD = 64 * KiB  # Without it, each record costs two system calls.
_LONGEST_READ = 1 << 30
_BIO_C_SET_SSL, _BIO_NOCLOSE = 109, 0
_SHOULD_WRITE, _SHOULD_RETRY = 0x02, 0x08
_REASON, _UNEXPECTED_EOF = 0xFFF, 294
_SSL_CTRL_CLEAR_MODE, _SSL_MODE_RELEASE_BUFFERS = 78, 0x10
_SIGNATURES: dict[str, list[Any]] = {  # The result, then the arguments.
    "OpenSSL_version_num": [c_ulong],
    "ERR_clear_error": [None],
    "ERR_peek_error": [c_ulong],
    "SSL_get_fd": [c_int, c_void_p],
    "SSL_ctrl": [c_long, c_void_p, c_int, c_long, c_void_p],
    "SSL_set_read_ahead": [None, c_void_p, c_int],
    "SSL_set_default_read_buffer_len": [None, c_void_p, c_size_t],
    "BIO_f_buffer": [c_void_p],
    "BIO_f_ssl": [c_void_p],
    "BIO_new": [c_void_p, c_void_p],
    "BIO_ctrl": [c_long, c_void_p, c_int, c_long, c_void_p],
    "BIO_push": [c_void_p, c_void_p, c_void_p],
    "BIO_free_all": [None, c_void_p],
    "BIO_test_flags": [c_int, c_void_p, c_int],
}


class Decryptor:
    """Reads a socket that has a timeout. This one uses `ssl` alone, a record at a time."""

    def __init__(self, secured: ssl.SSLSocket) -> None:
        self._secured = secured

    def read(self, buffer: memoryview) -> tuple[int, int]:
        """Return a count of bytes, and the event to poll for before the next read, if anything.

        Two zeros mean that the peer has closed the connection.
        """
        return self._secured.read(len(buffer), buffer), 0  # type: ignore[return-value]

    def close(self) -> None:
        """Call before closing the socket."""


class _BulkDecryptor(Decryptor):
    def __init__(self, secured: ssl.SSLSocket, library: Any, connection: int) -> None:
        # Held so that `connection` is not freed while the chain points to it.
        self._owner = secured._sslobj  # type: ignore[attr-defined]
        self._library = library
        self._ended = self._broken = False
        records = library.BIO_new(library.BIO_f_ssl())
        self._chain = library.BIO_new(library.BIO_f_buffer())
        if not (records and self._chain):
            raise MemoryError
        library.BIO_ctrl(records, _BIO_C_SET_SSL, _BIO_NOCLOSE, connection)
        library.BIO_push(self._chain, records)
        library.SSL_ctrl(connection, _SSL_CTRL_CLEAR_MODE, _SSL_MODE_RELEASE_BUFFERS, None)
        library.SSL_set_default_read_buffer_len(connection, _READ_AHEAD)
        library.SSL_set_read_ahead(connection, 1)

    def read(self, buffer: memoryview) -> tuple[int, int]:
        if not self._ended:
            count, awaited = self._read(buffer)
            # Records are authenticated one by one, so those before an error are valid.
            if count or awaited:
                return count, awaited
        if self._broken:
            raise ConnectionResetError
        return 0, 0

    def _read(self, buffer: memoryview) -> tuple[int, int]:
        library, wanted = self._library, min(len(buffer), _LONGEST_READ)
        library.ERR_clear_error()  # This thread's older errors would look like this read's.
        ctypes.set_errno(0)
        count = library.BIO_read(self._chain, byref(c_char.from_buffer(buffer)), wanted)
        if count == wanted:
            return count, 0
        flags = library.BIO_test_flags(self._chain, _SHOULD_RETRY | _SHOULD_WRITE)
        if flags & _SHOULD_RETRY:
            return max(count, 0), select.POLLOUT if flags & _SHOULD_WRITE else select.POLLIN
        reason = library.ERR_peek_error() & _REASON
        library.ERR_clear_error()
        # As in `ssl`, a peer may close without sending close_notify. Many servers do.
        lost = ctypes.get_errno() in (errno.ECONNRESET, errno.ETIMEDOUT)
        self._ended, self._broken = True, lost or reason not in (0, _UNEXPECTED_EOF)
        return max(count, 0), 0

    def close(self) -> None:
        chain, self._chain, self._ended = self._chain, None, True
        self._library.BIO_free_all(chain)
        self._library.ERR_clear_error()


def decryptor_for(secured: ssl.SSLSocket) -> Decryptor:
    """Call before the handshake. All reading must then go through the result."""
    library = _library()
    connection = library and _connection_of(secured)
    if library and connection and library.SSL_get_fd(connection) == secured.fileno():
        return _BulkDecryptor(secured, library, connection)
    return Decryptor(secured)


def can_decrypt_in_bulk() -> bool:
    """Try it on a socket that connects to nothing."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    ours, theirs = socket.socketpair()
    with ours, theirs, context.wrap_socket(ours, False, False, server_hostname="none") as secured:
        (decryptor := decryptor_for(secured)).close()
    return isinstance(decryptor, _BulkDecryptor)


def _connection_of(secured: ssl.SSLSocket) -> int | None:
    """OpenSSL's `SSL *`, which CPython keeps between its socket and its context.

    Nothing promises that, so both neighbours are checked before the pointer is followed.
    """
    inner: Any = getattr(secured, "_sslobj", None)
    if type(inner) is not _ssl._SSLSocket:  # type: ignore[attr-defined]
        return None
    connection: int | None
    before, connection, after = (c_void_p * 3).from_address(id(inner) + object.__basicsize__)
    follows_socket = before in [id(it) for it in weakref.getweakrefs(secured)]
    return connection if follows_socket and after == id(inner.context) else None


@cache
def _library() -> Any:
    """The OpenSSL that `ssl` itself uses. `None` if that is linked into the interpreter."""
    if sys.implementation.name != "cpython":
        return None
    try:
        library = ctypes.PyDLL(_ssl.__file__)  # These calls are brief, and keep the GIL.
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        read = ctypes.CDLL(_ssl.__file__, use_errno=True).BIO_read
    except (AttributeError, OSError):
        return None
    read.argtypes = [c_void_p, c_void_p, c_int]
    library.BIO_read = read  # type: ignore[attr-defined]
    return library if library.OpenSSL_version_num() == ssl.OPENSSL_VERSION_NUMBER else None
