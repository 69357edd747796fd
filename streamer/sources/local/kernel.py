"""What Linux can tell about an open file, beyond `fstat`."""

import ctypes
import errno
import fcntl
import os
import resource
import signal
from contextlib import suppress
from itertools import starmap

# File systems, by the `f_type` of `statfs`.
_IN_MEMORY = (0x01021994, 0x858458F6)  # tmpfs and ramfs.
_LEASED_BY_SERVER = (0x6969, 0xFF534D42, 0xFE534D42)  # NFS and SMB.

_libc = ctypes.CDLL(None)
_libc_keeping_gil = ctypes.PyDLL(None, use_errno=True)


def has_writer(fd: int) -> bool | None:
    """Whether any process has the file open or mapped for writing. `None` if there is no telling.

    The kernel refuses a read lease on such a file. It answers only the file's owner, or root.
    """
    steps = [
        # A writer that arrives during the lease sends its holder SIGIO, which would kill this
        # process. SIGURG is ignored by default.
        (fd, fcntl.F_SETSIG, int(signal.SIGURG)),
        (fd, fcntl.F_SETLEASE, fcntl.F_RDLCK),
        (fd, fcntl.F_SETLEASE, fcntl.F_UNLCK),
    ]
    # That writer also waits for the lease to end, and may hold the GIL. So keep the GIL throughout.
    if not any(starmap(_libc_keeping_gil.fcntl, steps)):
        return False
    refused = ctypes.get_errno() == errno.EAGAIN
    return True if refused and _file_system(fd) not in _LEASED_BY_SERVER else None


def wait_for_write(fd: int) -> None:
    """Wait for a `write`, `chmod` or `rename` that is under way. This seek needs their lock."""
    with suppress(OSError):
        os.lseek(fd, 0, os.SEEK_DATA)


def path_of(fd: int) -> str | None:
    """Where the file is now. `None` without `/proc`."""
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    except OSError:
        return None


def is_in_memory(fd: int) -> bool:
    return _file_system(fd) in _IN_MEMORY


def is_scarce(fd: int) -> bool:
    """Whether half of `ulimit -n` is in use. A new descriptor has the lowest free number."""
    return fd >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def _file_system(fd: int) -> int:
    status = (ctypes.c_ulong * 32)()
    _libc.fstatfs(fd, status)
    return int(status[0])
