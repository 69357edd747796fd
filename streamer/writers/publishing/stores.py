"""Where a channel's files go: a lock for its one writer, and a head that changes atomically."""

import fcntl
import os
import shutil
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from streamer.errors import ConflictError
from streamer.formats.channel.head import HEAD, MAX_HEAD_BYTES
from streamer.formats.channel.patches import Buffer
from streamer.runtime.job import Job

from ..base import PendingFile
from ..disk import DiskFile, flush_folder, writing

LOCK = ".streamer-lock"


class Store(Protocol):
    """Making one takes the lock, or raises `ConflictError`. Paths are relative to the channel."""

    def read_head(self, job: Job) -> bytes | None: ...

    def replace_head(self, job: Job, text: bytes) -> None:
        """Raises `ConflictError` if the head is no longer what was last read."""

    def put(self, job: Job, path: str, data: Sequence[Buffer]) -> None: ...

    def remove_folder(self, job: Job, name: str) -> None: ...

    def close(self) -> None: ...


_locks: weakref.WeakSet[ExitStack] = weakref.WeakSet()


def closed_on_fork() -> ExitStack:
    """For a lock. A data loader's forked workers can outlive a trainer, and must not keep it."""
    _locks.add(stack := ExitStack())
    return stack


def _close_locks() -> None:
    for lock in list(_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


def second_writer(channel: str) -> ConflictError:
    return ConflictError(
        f"{channel} has another publisher; close that one, or publish to another channel"
    )


def write_all(file: PendingFile, data: Sequence[Buffer]) -> None:
    offset = 0
    for buffer in data:
        file.write(offset, memoryview(buffer))
        offset += len(buffer)
    file.flush()


class FolderStore:
    def __init__(self, root: str) -> None:
        self._root, self._pid, self._held = root, os.getpid(), closed_on_fork()
        self._head: bytes | None = None
        with writing(root), ExitStack() as on_failure:
            os.makedirs(root, exist_ok=True)
            self._lock = os.open(f"{root}/{LOCK}", os.O_RDWR | os.O_CREAT, 0o666)
            on_failure.enter_context(self._held).callback(os.close, self._lock)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise second_writer(root) from None
            on_failure.pop_all()

    def read_head(self, job: Job) -> bytes | None:
        self._head = self._current()
        return self._head

    def replace_head(self, job: Job, text: bytes) -> None:
        write_all(file := DiskFile(job, None, f"{self._root}/{HEAD}", len(text)), [text])
        with writing(self._root):
            flush_folder(self._root)  # So that a power cut cannot keep the head but lose a folder.
        if self._current() != self._head:
            raise second_writer(self._root)
        file.publish()

    def put(self, job: Job, path: str, data: Sequence[Buffer]) -> None:
        write_all(file := DiskFile(job, None, f"{self._root}/{path}", sum(map(len, data))), data)
        file.publish()

    def remove_folder(self, job: Job, name: str) -> None:
        with writing(self._root), suppress(FileNotFoundError):
            shutil.rmtree(f"{self._root}/{name}")

    def close(self) -> None:
        if self._pid == os.getpid():
            # A child that is between `fork` and `exec` shares the lock, so closing is not enough.
            with self._held, suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _current(self) -> bytes | None:
        with writing(self._root):
            if not self._is_locked():
                raise ConflictError(
                    f"{self._root} was deleted or replaced while this publisher had it; make a "
                    "new Publisher"
                )
            with suppress(FileNotFoundError), open(f"{self._root}/{HEAD}", "rb") as file:
                return file.read(MAX_HEAD_BYTES + 1)
        return None

    def _is_locked(self) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.stat(f"{self._root}/{LOCK}"), os.fstat(self._lock))
        return False
