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

from .base import PROBE_BYTES, Location, Reader, Source, fill_from, map_errors
from .direct import DirectFile, is_cached

_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENXIO)
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)


class LocalLocation(Location):
    def __init__(self, job: Job, path: str) -> None:
        self._job = job
        self._given = path
        # Links stay unresolved: in a Hub cache, a shard's siblings are beside the link.
        with map_errors(partial(_map_error, f"the working folder of {path}"), OSError):
            self.name = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)

    def open(self) -> Source:
        self._job.guard.check_path(self.name)
        with map_errors(self._map_error, OSError, ValueError):
            # Without O_NONBLOCK, opening a FIFO would wait for a writer.
            fd = os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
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
        with map_errors(self._map_error, OSError, ValueError):
            return list_folder(self.name)

    def child(self, path: str) -> Location:
        return LocalLocation(self._job, os.path.join(self.name, path))

    def parent(self) -> Location:
        return LocalLocation(self._job, os.path.dirname(self.name.rstrip("/")) or "/")

    def _map_error(self, error: OSError | ValueError) -> SourceError:
        if isinstance(error, FileNotFoundError) and _HUB_NAME.fullmatch(self._given):
            return NotFoundError(
                f"{self.name} does not exist; check the path, or write hf://{self._given} for a "
                "model on the Hub"
            )
        return _map_error(self.name, error)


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
        # ctime reveals a rewrite that restored the size and mtime, as `cp -p` does.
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
            if self.direct is not None:
                return self.direct.read_pages(pages, offset, nbytes) == nbytes
            return os.preadv(self.fd, [pages[:nbytes]], offset) == nbytes
        except OSError as error:
            raise _map_error(self.name, error) from None

    def require_unchanged(self) -> None:
        status, opened = os.fstat(self.fd), self._opened
        # Renaming a file over this one changes its ctime and link count, but not its bytes.
        touched = status.st_ctime_ns != opened.st_ctime_ns and status.st_nlink == opened.st_nlink
        if touched or (status.st_size, status.st_mtime_ns) != (self.size, opened.st_mtime_ns):
            raise IntegrityError(
                f"{self.name} was written to during the load (it had {self.size} bytes and has "
                f"{status.st_size}); load it again once its writer is done",
                source=self.name,
            )


def file_source(job: Job, fd: int, name: str) -> FileSource:
    """A file on disk, read past the page cache if it is not in it."""
    source = FileSource(fd, name)
    source.cached = is_cached(fd, source.size)
    if source.cached is False:
        source.direct = DirectFile(job, fd, name)
    return source


class _FileReader(Reader):
    def __init__(self, source: FileSource, offset: int, direct: DirectFile | None) -> None:
        self._source = source
        self._direct = direct
        self._offset = offset

    def fill(self, buffers: Sequence[memoryview]) -> None:
        with map_errors(partial(_map_error, self._source.name), OSError):
            fill_from(self._read, buffers)
            self._source.require_unchanged()

    def _read(self, buffers: list[memoryview]) -> int:
        count = self._direct.read(buffers, self._offset) if self._direct else 0
        count = count or os.preadv(self._source.fd, buffers, self._offset)
        if not count:
            self._source.require_unchanged()
            raise SourceError(
                f"{self._source.name} ends at byte {self._offset}, though its size is "
                f"{self._source.size}; check its file system"
            )
        self._offset += count
        return count


def list_folder(path: str | os.PathLike[str]) -> list[str]:
    with os.scandir(path) as entries:
        return [entry.name + "/" * entry.is_dir() for entry in entries]


def _map_error(name: str, error: OSError | ValueError) -> SourceError:
    if isinstance(error, PermissionError):
        return DeniedError(f"{name} is not readable by user {os.getuid()}; check its permissions")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{name} does not exist; check the path")
    if isinstance(error, ValueError) or error.errno in _BAD_PATH:
        return NotFoundError(f"{name[:300]!r} is not a usable path; check it")
    fix = "raise `ulimit -n`" if error.errno == errno.EMFILE else "check its file system"
    return SourceError(f"{name} cannot be read: {error.strerror}; {fix}")
