"""Files on a mounted file system."""

import errno
import os
import re
import stat
from collections.abc import Sequence
from functools import partial

from streamer.devices.memory import Memory, map_private
from streamer.errors import DeniedError, IntegrityError, NotFoundError, SourceError
from streamer.runtime.job import Job

from .base import PROBE_BYTES, Location, Reader, Source
from .direct import DirectFile, is_cached

_IOV_MAX = 1024
_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENXIO)
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)


class LocalLocation(Location):
    def __init__(self, job: Job, path: str) -> None:
        self._job = job
        self._given = path
        # Links stay unresolved: in a Hub cache, a shard's siblings are beside the link.
        try:
            self.name = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        except OSError as error:
            raise _explain(f"the working folder of {path}", error) from None

    def open(self) -> Source:
        self._job.guard.check_path(self.name)
        try:
            # Without O_NONBLOCK, opening a FIFO would wait for a writer.
            fd = os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            raise self._explain(error) from None
        self._job.add_cleanup(partial(os.close, fd))
        self._job.guard.check_opened(self.name, fd)
        mode = os.fstat(fd).st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise NotFoundError(f"{self.name} is {kind}, not a file of weights")
        os.set_blocking(fd, True)
        return file_source(self._job, fd, self.name)

    def children(self) -> list[str]:
        self._job.guard.check_path(self.name)
        try:
            with os.scandir(self.name) as entries:
                return [entry.name + "/" * entry.is_dir() for entry in entries]
        except (OSError, ValueError) as error:
            raise self._explain(error) from None

    def child(self, path: str) -> Location:
        return LocalLocation(self._job, os.path.join(self.name, path))

    def parent(self) -> Location:
        return LocalLocation(self._job, os.path.dirname(self.name.rstrip("/")) or "/")

    def _explain(self, error: OSError | ValueError) -> SourceError:
        if isinstance(error, FileNotFoundError) and _HUB_NAME.fullmatch(self._given):
            return NotFoundError(
                f"{self.name} does not exist; check the path, or write hf://{self._given} for a "
                "model on the Hub"
            )
        return _explain(self.name, error)


class FileSource(Source):
    """An open descriptor, which the caller closes."""

    fd: int
    direct: DirectFile | None = None

    def __init__(self, fd: int, name: str) -> None:
        self.fd = fd
        self.name = name
        status = os.fstat(fd)
        self.size = status.st_size
        self._opened = status
        # ctime gives away a rewrite that restored the size and mtime, as `cp -p` does.
        self.version = f"{status.st_ino}:{self.size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        self.head = self.read(0, min(self.size, PROBE_BYTES))

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _FileReader(self, offset, self.direct)

    def exact_reader(self, offset: int, nbytes: int) -> Reader:
        return _FileReader(self, offset, None)

    def map(self) -> Memory:
        return map_private(self.fd, self.size)

    def read_pages(self, pages: memoryview, offset: int, nbytes: int) -> bool:
        try:
            if self.direct is None or self.direct.read_pages(pages, offset, nbytes) < nbytes:
                return False
        except OSError as error:
            raise _explain(self.name, error) from None
        self.require_unchanged()
        return True

    def require_unchanged(self) -> None:
        status, opened = os.fstat(self.fd), self._opened
        # Renaming a new file over this one moves ctime too, but takes a link and none of the bytes.
        touched = status.st_ctime_ns != opened.st_ctime_ns and status.st_nlink == opened.st_nlink
        if touched or (status.st_size, status.st_mtime_ns) != (self.size, opened.st_mtime_ns):
            raise IntegrityError(
                f"{self.name} was written to during the load (it had {self.size} bytes and has "
                f"{status.st_size}); load it again once its writer is done"
            )


def file_source(job: Job, fd: int, name: str) -> FileSource:
    """A file on disk, read past the page cache if it is not in it."""
    source = FileSource(fd, name)
    source.cached = is_cached(fd, source.size)
    if source.cached is False:
        source.direct = DirectFile(fd, job)
    return source


class _FileReader(Reader):
    def __init__(self, source: FileSource, offset: int, direct: DirectFile | None) -> None:
        self._source = source
        self._direct = direct
        self._offset = offset

    def fill(self, buffers: Sequence[memoryview]) -> None:
        try:
            for first in range(0, len(buffers), _IOV_MAX):
                self._fill_batch([view for view in buffers[first : first + _IOV_MAX] if view])
            self._source.require_unchanged()
        except OSError as error:
            raise _explain(self._source.name, error) from None

    def _fill_batch(self, buffers: list[memoryview]) -> None:
        while buffers:
            count = self._direct.read(buffers, self._offset) if self._direct else 0
            count = count or os.preadv(self._source.fd, buffers, self._offset)
            if not count:
                self._source.require_unchanged()
                raise SourceError(
                    f"{self._source.name} ends at byte {self._offset}, though its size is "
                    f"{self._source.size}; check its file system"
                )
            self._offset += count
            buffers = _after(buffers, count)


def _after(buffers: list[memoryview], count: int) -> list[memoryview]:
    for number, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[number + 1 :]]
        count -= len(buffer)
    return []


def _explain(name: str, error: OSError | ValueError) -> SourceError:
    if isinstance(error, PermissionError):
        return DeniedError(f"{name} is not readable by user {os.getuid()}; check its permissions")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{name} does not exist; check the path")
    if isinstance(error, ValueError) or error.errno in _BAD_PATH:
        return NotFoundError(f"{name[:300]!r} is not a usable path; check it")
    fix = "raise `ulimit -n`" if error.errno == errno.EMFILE else "check its file system"
    return SourceError(f"{name} cannot be read: {error.strerror}; {fix}")
