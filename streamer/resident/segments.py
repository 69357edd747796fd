"""The memory of one resident model, held by one file descriptor."""

import errno
import fcntl
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Self

from streamer.devices import memory
from streamer.devices.memory import HUGE_PAGE, Bytes, Memory
from streamer.errors import BudgetError
from streamer.protocol.arrivals import Ranges
from streamer.runtime.linux import create_memfd, seal_memfd, seal_memfd_for_others
from streamer.units import PAGE, align, format_size


class Segment(ABC):
    """Filled once through `writable`, then sealed and never changed."""

    fd: int
    size: int
    gpu: int | None = None
    arrived: Ranges = ()
    """What is final, and so is never written again, even if the load starts anew."""
    early_table: Callable[[], bytes] | None = None
    """Set while clients may attach to it before it is sealed. It blocks."""

    @abstractmethod
    def writable(self) -> Memory: ...

    @abstractmethod
    def readable(self) -> Memory: ...

    def prefault(self, address: int, nbytes: int) -> None:  # noqa: B027 (optional)
        """Ready a part of the writable mapping, just before it is filled."""

    def seal(self, table: bytes) -> None:  # noqa: B027 (optional)
        """Call once no view of `writable` is left. A segment that outlives us keeps `table`."""

    def allocated(self) -> int:
        """How much of its memory it has taken so far."""
        return self.size

    def descriptor_for_client(self) -> int:
        """A new descriptor to send to one client. The caller closes it."""
        return os.dup(self.fd)

    def is_lent(self) -> bool:
        """Whether the kernel says that a client has it, which it can tell only of a named file."""
        return False

    def close(self) -> None:
        """The memory goes once no client maps it either."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


class HostSegment(Segment):
    def __init__(self, fd: int, nbytes: int) -> None:
        self.fd = fd
        self.size = nbytes
        self._base = 0
        self._mapping: Bytes | None = None
        self._tried = bytearray(nbytes // HUGE_PAGE)

    def writable(self) -> Bytes:
        """It is kept until the seal, since no other can be made once a client has attached."""
        if self._mapping is None:
            os.ftruncate(self.fd, self.size)
            self._mapping = memory.map_shared(self.fd, self.size)
            self._base = memory.address_of(self._mapping)
        return self._mapping[: self.size]

    def resize(self, nbytes: int) -> None:
        """Call it before the segment is filled. The pages that stay are still faulted in."""
        if nbytes > len(self.writable() if self._mapping is None else self._mapping):
            self._mapping = None
        os.ftruncate(self.fd, nbytes)
        self.size = nbytes
        self._tried = _resized(self._tried, nbytes // HUGE_PAGE)

    def fault_in(self, start: int, stop: int) -> None:
        """Grow to `stop`, and take the memory from `start` on now rather than as it is filled."""
        self.resize(stop)
        region = self.writable()
        self.prefault(self._base + start, stop - start)
        region[start::PAGE] = 0

    def readable(self) -> Bytes:
        return memory.map_private(self.fd, self.size)

    def prefault(self, address: int, nbytes: int) -> None:
        # Readers race here harmlessly: making a page huge keeps its bytes.
        start = address - self._base
        stop = min(align(start + nbytes, HUGE_PAGE) // HUGE_PAGE, len(self._tried))
        for page in range(start // HUGE_PAGE, stop):
            if not self._tried[page]:
                self._tried[page] = True
                if not memory.make_huge(self._base + page * HUGE_PAGE):
                    self._tried = bytearray(b"\1" * len(self._tried))

    def allocated(self) -> int:
        return os.fstat(self.fd).st_blocks * 512

    def seal(self, table: bytes) -> None:
        self._mapping = self.early_table = None

    def close(self) -> None:
        self._mapping = self.early_table = None
        super().close()

    def _open_again(self) -> int:
        # Open it by its descriptor, since its path may name another file by now.
        return os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)


class MemfdSegment(HostSegment):
    def __init__(self, nbytes: int) -> None:
        super().__init__(create_memfd("streamer-model"), nbytes)
        self._sealed = False

    def seal(self, table: bytes) -> None:
        super().seal(table)
        try:
            seal_memfd(self.fd)
            self._sealed = True
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # A client is reading a page, or one is on its way to a peer. No way to write is left.
            seal_memfd_for_others(self.fd)

    def descriptor_for_client(self) -> int:
        if self._sealed:
            return super().descriptor_for_client()
        seal_memfd_for_others(self.fd)
        os.fchmod(self.fd, 0o400)  # Or a client could open it again for writing, and add seals.
        return self._open_again()


class FileSegment(HostSegment):
    """The weights and then their table, in a file that outlives the process.

    It cannot be sealed, so clients get it read-only. Each one's descriptor carries a shared lock,
    which lasts for as long as a mapping of it does.
    """

    def __init__(self, path: Path, fd: int, nbytes: int) -> None:
        super().__init__(fd, nbytes)
        self.path = path
        self.stamp = self._stamp()
        """Differs if the file is no longer the one that was sealed."""
        self._backed = bytearray(align(nbytes, HUGE_PAGE) // HUGE_PAGE)

    @classmethod
    def create(cls, path: Path, nbytes: int) -> Self:
        return cls(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o400), nbytes)

    @classmethod
    def reopen(cls, path: Path) -> Self:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        return cls(path, fd, os.fstat(fd).st_size)

    def split_table(self, size: int) -> bytes:
        """Read the table of a reopened file, whose weights take its first `size` bytes."""
        table, self.size = os.pread(self.fd, self.size - size, size), size
        return table

    def resize(self, nbytes: int) -> None:
        # The last page may be a part of one, which has no space yet for the bytes that it gains.
        whole = self._backed[: min(self.size, nbytes) // HUGE_PAGE]
        super().resize(nbytes)
        self._backed = _resized(whole, align(nbytes, HUGE_PAGE) // HUGE_PAGE)

    def prefault(self, address: int, nbytes: int) -> None:
        super().prefault(address, nbytes)
        # Reserve the space, since a write through the mapping to a full file system is SIGBUS.
        start = address - self._base
        for page in range(start // HUGE_PAGE, align(start + nbytes, HUGE_PAGE) // HUGE_PAGE):
            if not self._backed[page]:
                self._reserve(page * HUGE_PAGE, min(HUGE_PAGE, self.size - page * HUGE_PAGE))
                self._backed[page] = True

    def seal(self, table: bytes) -> None:
        super().seal(table)
        self._reserve(self.size, len(table))
        if os.pwrite(self.fd, table, self.size) != len(table):
            raise _full(self.path, self.size)
        self.stamp = self._stamp()

    def descriptor_for_client(self) -> int:
        fd = self._open_again()
        fcntl.flock(fd, fcntl.LOCK_SH)
        return fd

    def is_lent(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        super().close()

    def _reserve(self, offset: int, nbytes: int) -> None:
        try:
            os.posix_fallocate(self.fd, offset, nbytes)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise _full(self.path, self.size) from None

    def _stamp(self) -> str:
        status = os.fstat(self.fd)
        return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _resized(flags: bytearray, count: int) -> bytearray:
    return flags[:count].ljust(count, b"\0")


def _full(path: Path, nbytes: int) -> BudgetError:
    space = os.statvfs(path.parent)
    return BudgetError(
        f"{path.parent} has no room for a model of {format_size(nbytes)}, with "
        f"{format_size(space.f_bavail * space.f_frsize)} free; enlarge it, or unload a model"
    )
