"""Opening a local file, and reading one version of it."""

import copy
import errno
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import PurePath

from streamer.devices.memory import Memory, map_private
from streamer.errors import DeniedError, IntegrityError, NotFoundError, SourceError, quote
from streamer.runtime.job import Job
from streamer.sources.base import (
    PROBE_BYTES,
    Location,
    Reader,
    Source,
    copy_across,
    fill_from,
    map_errors,
)
from streamer.units import KiB

from .direct import DirectFile, is_cached
from .kernel import has_writer, is_scarce
from .stamps import Stamp
from .watching import FileWatch

_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENXIO)
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)
_HASHED_BYTES = 256 * KiB
_PAUSE_SECONDS, _QUIET_PAUSES = 0.01, 50  # How long a file that is open for writing is watched.


class BrokenLinkError(NotFoundError):
    """The path exists, but is a symbolic link that leads nowhere."""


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
        try:
            self._job.guard.check_opened(self.name, fd)
            mode = os.fstat(fd).st_mode
            if not stat.S_ISREG(mode):
                kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
                raise NotFoundError(f"{self.name} is {kind}, not a file of weights")
            os.set_blocking(fd, True)
        except BaseException:
            os.close(fd)
            raise
        return adopt_file(self._job, fd, self.name)

    def children(self) -> list[str]:
        self._job.guard.check_path(self.name)
        with map_errors(self._map_error, OSError, ValueError):
            return list_folder(self.name)

    def child(self, path: str) -> Location:
        return LocalLocation(self._job, os.path.join(self.name, path))

    def parent(self) -> Location:
        return LocalLocation(self._job, os.path.dirname(self.name.rstrip("/")) or "/")

    def _map_error(self, error: OSError | ValueError) -> SourceError:
        missing = isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.ELOOP)
        if missing and (broken := self._broken_link()):
            return broken
        if isinstance(error, FileNotFoundError) and _HUB_NAME.fullmatch(self._given):
            return NotFoundError(
                f"{self.name} does not exist; check the path, or write hf://{self._given} for a "
                "model on the Hub"
            )
        return _map_error(self.name, error)

    def _broken_link(self) -> BrokenLinkError | None:
        path = PurePath(self.name)
        links = (it for it in (path, *path.parents) if os.path.islink(it))
        if (link := next((it for it in links if not os.path.exists(it)), None)) is None:
            return None
        subject = self.name if link == path else f"{self.name} lies under {link}, which"
        target = ""
        with suppress(SourceError, OSError):
            self._job.guard.check_path("/")  # A guard that restricts paths keeps targets secret.
            target = f" to {quote(os.readlink(link), 300)}"
        return BrokenLinkError(
            f"{subject} is a broken symbolic link{target}; restore what it points to. A Hub "
            "snapshot needs its cache's blobs folder, so mount that too, or copy with `cp -rL`"
        )


class FileSource(Source):
    """An open descriptor, which the caller closes."""

    fd: int
    job: Job | None = None
    """Set if a cold file may be read past the page cache, for as long as this job lasts."""

    def __init__(self, fd: int, name: str, stamp: Stamp | None = None) -> None:
        self.fd = fd
        self.name = name
        self.stamp = stamp or Stamp(fd)
        self.size, self.version = self.stamp.status.st_size, self.stamp.version
        self.head = self.read(0, min(self.size, PROBE_BYTES))

    @cached_property
    def cached(self) -> bool | None:  # type: ignore[override]
        """Found when first needed, which it never is for a file that is only mapped."""
        return is_cached(self.fd, self.size) if self.job else None

    @cached_property
    def direct(self) -> DirectFile | None:
        return (
            DirectFile(self.job, self.fd, self.name) if self.job and self.cached is False else None
        )

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _FileReader(self, offset, self.direct if self.job else None)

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
        if not (self.stamp.is_current(self.fd) or self.stamp.excuse(self.fd, self.head)):
            raise self.stamp.error(self.fd, self.name)


class _HashedFile(FileSource):
    """A file that is open for writing, whose bytes can change while its times do not.

    It is hashed once, and every read must match. So what a load gets is what the file held at one
    moment. It has no version, since nothing would tell it from the file that it becomes.
    """

    def __init__(self, job: Job, fd: int, name: str, stamp: Stamp) -> None:
        self.digests: list[int] = []
        for offset in range(0, stamp.status.st_size, _HASHED_BYTES):
            job.raise_if_cancelled()
            self.digests.append(_digest(os.pread(fd, _HASHED_BYTES, offset)))
        super().__init__(fd, name, stamp)
        self.version = None

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _HashedReader(self, offset, direct=None)


class _IndirectFile(Source):
    """A file whose bytes come only through its readers, and never straight from its descriptor."""

    def __init__(self, file: FileSource) -> None:
        self._file = file
        self.name, self.size = file.name, file.size
        self.version, self.head = file.version, file.head

    def reader(self, offset: int, nbytes: int) -> Reader:
        return self._file.reader(offset, nbytes)


class _ClosedFile(_IndirectFile):
    """A file that is opened again for each read, since descriptors are scarce."""

    def reader(self, offset: int, nbytes: int) -> Reader:
        with ExitStack() as held:
            reader = held.enter_context(self._reopened()).reader(offset, nbytes)
            return _ClosingReader(reader, held.pop_all())

    def map(self) -> Memory | None:
        with self._reopened() as file:
            return None if isinstance(file, _HashedFile) else file.map()

    @contextmanager
    def _reopened(self) -> Iterator[FileSource]:
        file, stamp = copy.copy(self._file), self._file.stamp
        with ExitStack() as held:
            with map_errors(partial(_map_error, self.name), OSError):
                status = None
                with suppress(FileNotFoundError):
                    file.fd = os.open(stamp.path or "", os.O_RDONLY | os.O_NONBLOCK)
                    held.callback(os.close, file.fd)
                    status = os.fstat(file.fd)
                if status is None or not os.path.samestat(status, stamp.status):
                    raise IntegrityError(
                        f"{self.name} was moved or replaced during the load, which had too many "
                        "files to keep them all open; load it again, or raise `ulimit -n`",
                        source=self.name,
                    )
                file.require_unchanged()
            yield file


def adopt_file(job: Job, fd: int, name: str) -> Source:
    """The file that `fd` has open, which it closes. A cold one is read past the page cache."""
    with ExitStack() as held:
        held.callback(os.close, fd)
        file = _settled_file(job, fd, name)
        if is_scarce(fd) and file.stamp.path:
            return _ClosedFile(file)
        job.add_cleanup(held.pop_all().close)
    return _kept_open(job, file)


def _kept_open(job: Job, file: FileSource) -> Source:
    if isinstance(file, _HashedFile):
        return _IndirectFile(file)
    file.job = job
    return file


def _settled_file(job: Job, fd: int, name: str) -> FileSource:
    """The file, pinned by its times if they can be trusted, and otherwise by its bytes."""
    with map_errors(partial(_map_error, name), OSError):
        if (stamp := _watched(job, fd)).settle(job, fd):
            return FileSource(fd, name, stamp)
        # Hash first, so that a writer that is at work has the whole wait in which to show it.
        hashed = None
        with suppress(IntegrityError):
            hashed = _HashedFile(job, fd, name, stamp)
        for _ in range(_QUIET_PAUSES):
            if not has_writer(fd) and (closed := _watched(job, fd)).settle(job, fd):
                return FileSource(fd, name, closed)
            job.sleep(_PAUSE_SECONDS)
        if hashed is None:
            raise _still_written(name)
        return hashed


def _watched(job: Job, fd: int) -> Stamp:
    job.add_cleanup((watch := FileWatch(fd)).close)
    return Stamp(fd, watch)


def _still_written(name: str) -> IntegrityError:
    return IntegrityError(
        f"{name} is open for writing, and was written to during the load; load it again once its "
        "writer has closed it",
        source=name,
    )


class _ClosingReader(Reader):
    def __init__(self, reader: Reader, held: ExitStack) -> None:
        self._reader, self._held = reader, held

    def fill(self, buffers: Sequence[memoryview]) -> None:
        self._reader.fill(buffers)

    def close(self) -> None:
        self._held.close()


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


class _HashedReader(_FileReader):
    _source: _HashedFile

    def _read(self, buffers: list[memoryview]) -> int:
        number, lead = divmod(self._offset, _HASHED_BYTES)
        data = os.pread(self._source.fd, _HASHED_BYTES, self._offset - lead)
        if len(data) <= lead or _digest(data) != self._source.digests[number]:
            raise _still_written(self._source.name)
        self._offset += (count := copy_across([memoryview(data)[lead:]], buffers))
        return count


def list_folder(path: str | os.PathLike[str]) -> list[str]:
    with os.scandir(path) as entries:
        # `is_dir` raises for a link that loops.
        return [
            it.name + "/" * (os.path.isdir(it) if it.is_symlink() else it.is_dir())
            for it in entries
        ]


def _map_error(name: str, error: OSError | ValueError) -> SourceError:
    if isinstance(error, PermissionError):
        return DeniedError(f"{name} is not readable by user {os.getuid()}; check its permissions")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{name} does not exist; check the path")
    if isinstance(error, ValueError) or error.errno in _BAD_PATH:
        return NotFoundError(f"{name[:300]!r} is not a usable path; check it")
    fix = "raise `ulimit -n`" if error.errno == errno.EMFILE else "check its file system"
    return SourceError(f"{name} cannot be read: {error.strerror}; {fix}")


def _digest(data: bytes) -> int:
    import xxhash  # Few loads need it.

    return xxhash.xxh3_64_intdigest(data)
