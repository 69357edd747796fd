"""Linux calls that some builds of Python leave out, conda's among them. They go through libc."""

import ctypes
import fcntl
import os
from contextlib import suppress

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_SEAL_SEALS, _SEAL_SHRINKING, _SEAL_GROWING, _SEAL_WRITING = 1, 2, 4, 8
_SEAL_FUTURE_WRITING = 16
_RWF_NOWAIT = 8
_FALLOC_FL_KEEP_SIZE = 1
_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)
_sink = ctypes.create_string_buffer(1)
_INTO_SINK = (ctypes.c_size_t * 2)(ctypes.addressof(_sink), 1)  # An iovec.


def create_memfd(name: str) -> int:
    """A file in memory that can be sealed."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def seal_memfd(fd: int) -> None:
    """Forbid every change. It fails while a writable shared mapping exists."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_SEALS | _SEAL_SHRINKING | _SEAL_GROWING | _SEAL_WRITING)


def seal_memfd_for_others(fd: int) -> None:
    """Forbid every change but those through the mappings that exist, on Linux 5.1 and later."""
    with suppress(OSError):
        fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_SHRINKING | _SEAL_GROWING | _SEAL_FUTURE_WRITING)


def preallocate(fd: int, nbytes: int) -> None:
    """Give a file its blocks ahead of a write, where the file system can. Its size stays."""
    _libc.fallocate(fd, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(nbytes))


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies."""
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def read_byte_if_cached(fd: int, offset: int) -> None:
    """Raises `BlockingIOError` if the byte is not in the page cache."""
    _checked(_libc.preadv2(fd, _INTO_SINK, 1, ctypes.c_int64(offset), _RWF_NOWAIT))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
