"""Counting a file's writes and changes of attributes with inotify, which `stat` cannot tell apart.

The process keeps one inotify descriptor for good, since closing one takes about 10 ms.
"""

import ctypes
import os
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVE_SELF, _OVERFLOW = 0x2, 0x4, 0x8, 0x800, 0x4000
_WRITES, _ATTRIBUTES = _MODIFY | _CLOSE_WRITE, _ATTRIB | _MOVE_SELF
_EVENT = struct.Struct("iI8x")  # The events of a file carry no name.

_libc = ctypes.CDLL(None)


@dataclass
class _Counts:
    users: int = 0
    writes: int = 0
    attributes: int = 0


class _Inotify:
    def __init__(self) -> None:
        self.fd, self.pid = -1, os.getpid()
        self.lock = threading.RLock()
        self.files: dict[int, _Counts] = {}

    def catch_up(self) -> None:
        with suppress(BlockingIOError):
            while events := os.read(self.fd, 1 << 16):
                for number, mask in _EVENT.iter_unpack(events):
                    if mask & _OVERFLOW:  # Events were lost, and any may have been a write.
                        for counts in self.files.values():
                            counts.writes += 1
                    elif found := self.files.get(number):
                        found.writes += bool(mask & _WRITES)
                        found.attributes += bool(mask & _ATTRIBUTES)


_inotify = _Inotify()


class FileWatch:
    """What this machine's kernel has seen of one file from now on. Without inotify, nothing."""

    def __init__(self, fd: int) -> None:
        self._inotify = inotify = _inotify
        self._number, self._counts = -1, _Counts()
        with inotify.lock:
            if inotify.fd < 0:
                inotify.fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if inotify.fd >= 0:
                path, mask = b"/proc/self/fd/%d" % fd, _WRITES | _ATTRIBUTES
                self._number = _libc.inotify_add_watch(inotify.fd, path, mask)
            if self._number >= 0:
                self._counts = inotify.files.setdefault(self._number, self._counts)
                self._counts.users += 1
                inotify.catch_up()
            self._writes, self._attributes = self._counts.writes, self._counts.attributes

    def changes(self) -> tuple[bool, bool]:
        """Whether it was ever written, and whether its attributes were set since the last call."""
        if not self._is_live():
            return False, False
        with self._inotify.lock:
            self._inotify.catch_up()
            before, self._attributes = self._attributes, self._counts.attributes
            return self._counts.writes > self._writes, self._attributes > before

    def close(self) -> None:
        if self._is_live():
            with self._inotify.lock:
                self._counts.users -= 1
                if not self._counts.users:
                    del self._inotify.files[self._number]
                    _libc.inotify_rm_watch(self._inotify.fd, self._number)
        self._number = -1

    def _is_live(self) -> bool:
        return self._number >= 0 and self._inotify.pid == os.getpid()


def _start_anew_in_child() -> None:
    """Leave the parent's descriptor alone, since reading it would take the parent's events."""
    global _inotify
    if _inotify.fd >= 0:
        os.close(_inotify.fd)
    _inotify = _Inotify()


os.register_at_fork(after_in_child=_start_anew_in_child)
