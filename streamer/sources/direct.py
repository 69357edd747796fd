"""Reading a file past the page cache, which is faster when the file is not in it."""

import ctypes
import errno
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from streamer.devices.memory import Bytes, address_of
from streamer.runtime.job import Job
from streamer.units import PAGE, MiB, align

_SMALLEST_FILE = 64 * MiB
_SMALLEST_READ = MiB  # Below this, the kernel's read-ahead does better.
_SAMPLES = 16
_MOST_BUFFERS = 1023  # With the spill, as many as one `preadv` takes.
_MOST_SPILT = MiB
# After a `fork`, older kernels copy a whole huge page at any write, which strands a running DMA.
_FORK_SAFE = [int(n) for n in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 8]


def is_cached(fd: int, size: int) -> bool | None:
    """Whether most of a large file is in the page cache. `None` if it is small, or unknown.

    Not `mincore`, which calls every page cached in a file that the caller may not write.
    """
    if size < _SMALLEST_FILE:
        return None
    misses = 0
    for sample in range(_SAMPLES):
        # At random, since a miss brings its page in and would mislead the next load.
        offset = (size * sample + secrets.randbelow(size)) // _SAMPLES
        try:
            os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
        except BlockingIOError:
            misses += 1
        except OSError:  # The file system cannot say, as with tmpfs and most FUSE.
            return None
    return misses <= _SAMPLES // 2


class DirectFile:
    """A file opened with `O_DIRECT`. Where that is refused, its reads yield nothing."""

    def __init__(self, fd: int, job: Job) -> None:
        self._fd: int | None = None
        with suppress(OSError):
            # By descriptor: its path may name another file by now.
            self._fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
            job.add_cleanup(partial(os.close, self._fd))

    def read_pages(self, pages: memoryview, offset: int, nbytes: int) -> int:
        """Read to `pages[offset % PAGE:]`, as much of `nbytes` as fits, and count those bytes."""
        return self._read([pages[: align(offset % PAGE + nbytes, PAGE)]], offset, nbytes)

    def read(self, buffers: Sequence[memoryview], offset: int) -> int:
        """Like `os.preadv`, though a disk moves only whole pages and tensors lie at any offset.

        The disk fills the whole pages within the buffers, and then a spill. That puts each byte at
        or after its place, so one pass from the front moves them all home. The disk's queue can
        then be deep without costing memory. Nobody else may use the buffers meanwhile.
        """
        if self._fd is None or not _FORK_SAFE or sum(map(len, buffers)) < _SMALLEST_READ:
            return 0
        homes, pages, spilt = [], [], 0
        for buffer in buffers[:_MOST_BUFFERS]:
            if spilt >= _MOST_SPILT:
                break
            homes.append(home := np.frombuffer(buffer, np.uint8))
            pages.append(_pages_within(home))
            spilt += len(home) - len(pages[-1])
        lead = offset % PAGE
        pages.append(_pages_within(np.empty(align(lead + spilt, PAGE) + PAGE - 1, np.uint8)))
        count = self._read([it.data for it in pages if len(it)], offset, sum(map(len, homes)))
        _move(pages, lead, homes, count)
        return count

    def _read(self, pages: list[memoryview], offset: int, nbytes: int) -> int:
        fd, lead = self._fd, offset % PAGE
        if fd is None:
            return 0
        try:
            count = os.preadv(fd, pages, offset - lead)
        except OSError as error:
            # EFAULT is for memory that a disk cannot write to, such as a driver's.
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.EFAULT):
                raise
            self._fd = None
            return 0
        return max(0, min(count - lead, nbytes))


def _pages_within(array: Bytes) -> Bytes:
    rest = array[-address_of(array) % PAGE :]
    return rest[: len(rest) - len(rest) % PAGE]


def _move(sources: list[Bytes], skip: int, destinations: list[Bytes], nbytes: int) -> None:
    """Copy `nbytes` from `skip` bytes into the one run of arrays to the start of the other."""
    homes = iter(destinations)
    home = next(homes)
    for source in sources:
        source, skip = source[skip:], max(0, skip - len(source))
        while nbytes and len(source):
            while not len(home):
                home = next(homes)
            count = min(nbytes, len(source), len(home))
            if address_of(home) != address_of(source):
                ctypes.memmove(address_of(home), address_of(source), count)  # Releases the GIL.
            source, home, nbytes = source[count:], home[count:], nbytes - count
