"""Reading a file past the page cache, which is faster when the file is not in it."""

import errno
import logging
import os
import re
import secrets
from collections.abc import Sequence
from functools import partial

import numpy as np

from streamer.devices.memory import Bytes, address_of
from streamer.runtime.job import Job
from streamer.runtime.linux import read_byte_if_cached
from streamer.sources.base import copy_across, split
from streamer.units import PAGE, MiB, align

from .kernel import is_in_memory

logger = logging.getLogger(__name__)

_SMALLEST_FILE = 64 * MiB
_SMALLEST_READ = MiB  # Below this, the kernel's read-ahead does better.
_SAMPLES = 16
_MOST_BUFFERS = 1023  # With the overflow buffer, as many as one `preadv` takes.
_MOST_OVERFLOW = MiB
# After a `fork`, older kernels copy a huge page on any write, while DMA goes on into the old one.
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
            read_byte_if_cached(fd, offset)
        except BlockingIOError:
            misses += 1
        except OSError:  # The file system cannot say, as with tmpfs and most FUSE.
            return is_in_memory(fd) or None
    return misses <= _SAMPLES // 2


class DirectFile:
    """A file opened with `O_DIRECT`. If that is refused, its reads return 0."""

    def __init__(self, job: Job, fd: int, name: str) -> None:
        self._name = name
        self._fd: int | None = None
        try:
            # Reopen by descriptor, since the path may name another file by now.
            self._fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
            job.add_cleanup(partial(os.close, self._fd))
        except OSError as error:
            self._disable(error)

    def read_pages(self, pages: memoryview, offset: int, nbytes: int) -> int:
        """Read to `pages[offset % PAGE:]`, as much of `nbytes` as fits, and count those bytes."""
        return self._read([pages[: align(offset % PAGE + nbytes, PAGE)]], offset, nbytes)

    def read(self, buffers: Sequence[memoryview], offset: int) -> int:
        """Like `os.preadv`, though a disk moves only whole pages and tensors lie at any offset.

        The disk fills the whole pages within the buffers, and then an overflow buffer. Each byte
        arrives at or after its place, so one forward pass moves them all there. This allows a deep
        disk queue with little extra memory. Nobody else may use the buffers meanwhile.
        """
        if self._fd is None or not _FORK_SAFE or sum(map(len, buffers)) < _SMALLEST_READ:
            return 0
        targets, pages, overflow = [], [], 0
        for buffer in buffers[:_MOST_BUFFERS]:
            if overflow >= _MOST_OVERFLOW:
                break
            targets.append(buffer)
            pages.append(_pages_within(np.frombuffer(buffer, np.uint8)))
            overflow += len(buffer) - len(pages[-1])
        lead = offset % PAGE
        pages.append(_pages_within(np.empty(align(lead + overflow, PAGE) + PAGE - 1, np.uint8)))
        count = self._read([it for it in pages if it], offset, sum(map(len, targets)))
        return copy_across(split(pages, lead)[1], split(targets, count)[0])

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
            self._disable(error)
            return 0
        return max(0, min(count - lead, nbytes))

    def _disable(self, error: OSError) -> None:
        self._fd = None
        logger.debug("%s: direct reads refused (%s); using the page cache", self._name, error)


def _pages_within(array: Bytes) -> memoryview:
    rest = array[-address_of(array) % PAGE :]
    return rest[: len(rest) - len(rest) % PAGE].data
