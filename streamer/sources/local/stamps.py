"""When a local file's size and times can be trusted to show a write, and whether they show one."""

import os
import threading
import time

from streamer.errors import IntegrityError
from streamer.runtime.job import Job

from .kernel import has_writer, path_of, wait_for_write
from .watching import FileWatch

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, from which the kernel stamps files.
_SECOND = 10**9
_LONGEST_WRITE = 60 * _SECOND


class Stamp:
    """A file's size and times, as they were when it was opened."""

    def __init__(self, fd: int, watch: FileWatch | None = None) -> None:
        self._watch = watch
        self.status = os.fstat(fd)
        self.path = path_of(fd)
        self._lock = threading.Lock()

    @property
    def version(self) -> str:
        it = self.status
        # ctime reveals a rewrite that restored the size and mtime, as `cp -p` does.
        return f"{it.st_ino}:{it.st_size}:{it.st_mtime_ns}:{it.st_ctime_ns}"

    def settle(self, job: Job, fd: int) -> bool:
        """Wait until any write would change the times. False if the file is open for writing.

        A write stamps the file as it begins, and one within the same tick leaves the same stamp.
        """
        changed = self.status.st_ctime_ns
        # A file system that keeps whole seconds has ticks that long. The kernel's take up to 10 ms.
        tick, most_pauses = (1, 10) if changed % _SECOND else (_SECOND, 1000)
        for _ in range(most_pauses):  # Limited, since a file server's clock may be ahead.
            if time.clock_gettime_ns(_FILE_CLOCK) >= changed + tick:
                break
            job.sleep(0.001)
        writer = has_writer(fd)
        if writer is not False and time.time_ns() - changed < _LONGEST_WRITE:
            wait_for_write(fd)
        return not writer

    def is_current(self, fd: int) -> bool:
        return _times(os.fstat(fd)) == _times(self.status)

    def excuse(self, fd: int, head: bytes) -> bool:
        """Accept a new ctime if a change of attributes accounts for it, and no write was seen."""
        with self._lock:
            wait_for_write(fd)
            now, before, path = os.fstat(fd), self.status, path_of(fd)
            if _times(now) == _times(before):  # Another thread has accepted it.
                return True
            written, was_set = self._watch.changes() if self._watch else (False, False)
            # A `chown` to the same owner, as `fsGroup` makes, shows only in the watch.
            was_set |= (_attributes(now), path) != (_attributes(before), self.path)
            if _times(now)[:-1] != _times(before)[:-1] or written or not was_set:
                return False
            if has_writer(fd) or os.pread(fd, len(head), 0) != head:
                return False
            self.status, self.path = now, path
            return True

    def error(self, fd: int, name: str) -> IntegrityError:
        now, before = os.fstat(fd), self.status
        how = f"it had {before.st_size} bytes and has {now.st_size}"
        if _times(now)[:-1] == _times(before)[:-1]:
            how = "only its ctime has changed, as after `cp -p`"
        return IntegrityError(
            f"{name} was written to during the load ({how}); load it again once its writer is done",
            source=name,
        )


def _times(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink
