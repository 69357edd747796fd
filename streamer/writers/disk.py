"""Files on a mounted file system: written under no name, flushed, then renamed into place."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from streamer.errors import BudgetError, DeniedError, OptionError, SourceError
from streamer.runtime.job import Job

if TYPE_CHECKING:
    import torch

    from streamer.devices.gds import Gds


class DiskFile:
    """A `PendingFile` with no name, or else a hidden one, in the folder of `path`."""

    def __init__(self, job: Job, gds: "Gds | None", path: str, size: int) -> None:
        self._job, self._gds, self._path = job, gds, path
        self._folder = os.path.dirname(path)
        self._hidden = os.path.join(self._folder, f".streamer-{secrets.token_hex(8)}.tmp")
        self._open = ExitStack()
        job.add_cleanup(self._discard)
        with writing(path):
            os.makedirs(self._folder, exist_ok=True)
            mode = _mode_of(path)
            require_room(path, size)
            self._fd = self._create(0o666 if mode is None else mode)
            self._open.callback(os.close, self._fd)
            if mode is not None:
                with suppress(OSError):  # Some mounts have no modes to set.
                    os.fchmod(self._fd, mode)
            os.ftruncate(self._fd, size)
            if gds is not None:
                self._direct = self._open.enter_context(gds.opened(self._fd, path, os.O_WRONLY))

    def write(self, offset: int, data: memoryview, on_gpu: "torch.Tensor | None" = None) -> None:
        self._job.raise_if_cancelled()
        if self._gds is not None and on_gpu is not None:
            start, stop = self._gds.write(self._direct, offset, on_gpu)
            self._write(offset, data[:start])
            offset, data = offset + stop, data[stop:]
        self._write(offset, data)

    def flush(self) -> None:
        with writing(self._path), self._open:
            os.fsync(self._fd)
            if self._nameless:
                # Only with a `dir_fd` does Python call `linkat`, which can follow this link.
                os.link(f"/proc/self/fd/{self._fd}", self._hidden, src_dir_fd=self._fd)

    def publish(self) -> None:
        with writing(self._path):
            os.replace(self._hidden, self._path)
            flush_folder(self._folder)

    def _discard(self) -> None:
        with suppress(OSError):
            self._open.close()
        with suppress(OSError, ValueError):
            os.unlink(self._hidden)

    def _create(self, mode: int) -> int:
        # A file with no name leaves nothing after a crash, but cuFile looks files up by name.
        self._nameless = self._gds is None and os.path.isdir("/proc/self/fd")
        if self._nameless:
            with suppress(OSError):
                return os.open(self._folder, os.O_TMPFILE | os.O_RDWR, mode)
        self._nameless = False
        return os.open(self._hidden, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)

    def _write(self, offset: int, data: memoryview) -> None:
        with writing(self._path):
            while data:
                count = os.pwrite(self._fd, data, offset)
                offset, data = offset + count, data[count:]


def remove(path: str) -> None:
    with writing(path), suppress(FileNotFoundError):
        os.unlink(path)


def _mode_of(path: str) -> int | None:
    """The permissions of the file that is to be replaced."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise OptionError(f"{path} exists and is not a regular file; choose another destination")
    return mode & 0o777


def require_room(path: str, size: int) -> None:
    status = os.statvfs(os.path.dirname(path))
    free = (status.f_bavail if os.geteuid() else status.f_bfree) * status.f_frsize
    if status.f_blocks and size > free:  # Some FUSE mounts report no size at all.
        raise BudgetError(
            f"{path} needs {size} bytes, but its file system has {free} free; make room"
        )


def flush_folder(folder: str) -> None:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:  # The folder may be write-only, or its mount may not flush folders.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Replace an `OSError` by an error that names the fix."""
    try:
        yield
    except OSError as error:
        cause = f"cannot write {path[:300]}: {error.strerror}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BudgetError(f"{cause}; make room, or save in shards elsewhere") from None
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise DeniedError(f"{cause}; choose a folder open to user {os.getuid()}") from None
        raise SourceError(f"{cause}; check the path and its file system") from None
