"""What a source is: a `Location` opens a `Source`, whose `Reader`s fill the caller's buffers.

To add one, implement the abstract methods of all three in one module, add a line to
`streamer.sources.SCHEMES`, and add a line to `STORES` in `tests/sources/conftest.py`, which runs
the contract suite on it. Every method blocks, on a worker thread, and raises only errors from
`streamer.errors` (see `map_errors`). A long wait must end when the job is cancelled: use
`job.sleep` or `job.on_cancel`. `http.retry.RemoteSource` is a `Source` that retries and resumes.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from streamer.devices.memory import Memory
from streamer.errors import FormatError, OptionError, SourceError, quote
from streamer.runtime.job import Job
from streamer.units import KiB, MiB
from streamer.urls import redact

PROBE_BYTES = 64 * KiB
_KEPT_BYTES = 16 * MiB
_IOV_MAX = 1024


class OutageError(SourceError):
    """The store cannot be reached, or keeps failing. The disk cache may then stand in for it."""


class Reader(ABC):
    """One pass over one range. Used by one thread at a time."""

    @abstractmethod
    def fill(self, buffers: Sequence[memoryview]) -> None:
        """Fill each buffer in turn with the range's next bytes: all of them, or raise.

        Until it returns, it may use the buffers as scratch. Some may be empty. It raises
        `IntegrityError` if the file is no longer the version that was opened.
        """

    def close(self) -> None:  # noqa: B027 (most readers hold nothing)
        """Release what the reader holds. The range may not have been read to its end."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Source(ABC):
    """One version of one file, used by many threads. Release it with `job.add_cleanup`.

    A subclass defines `reader`, and sets `name`, `size`, `version`, `head` and, unless the file
    is on this machine, `remote`. The rest is optional.
    """

    name: str
    """Its location's name."""
    size: int
    version: str | None
    """Differs whenever the file or its bytes do. `None` if the store cannot tell."""
    weak_version: bool = False
    """`version` rests on a time and a size, so other bytes could have the same one."""
    head: bytes = b""
    """The first `PROBE_BYTES` bytes: set it to `self.read(0, min(self.size, PROBE_BYTES))`."""
    remote: bool = False
    """Read with more concurrency, and kept in the disk cache if it has a `version`."""
    sequential: bool = False
    """Reaching an offset costs as much as reading up to it, so plan a single pass."""
    computed: bool = False
    """Its readers run Python between short copies, and wait for no store."""
    sha256: bytes | None = None
    """The whole file's digest, where its store publishes one."""
    on_read: Callable[[int, bytes], None] | None = None
    """Called with the offset and the bytes that `read` fetches beyond the head."""
    fd: int | None = None
    """Set if its bytes are those of this open file, which GPUDirect Storage can then read."""
    cached: bool | None = None
    """Whether it is in memory, as in the page cache. `False` makes reads bypass that cache."""
    gpu: int | None = None
    """The GPU that `map` gives memory on, or `None` for the host."""
    _start: bytes = b""
    """The head and the rest of a longer header, which a model's folder asks for again."""

    @abstractmethod
    def reader(self, offset: int, nbytes: int) -> Reader:
        """Start on a range that is not empty and lies within the file."""

    def exact_reader(self, offset: int, nbytes: int) -> Reader:
        """A reader that writes each byte once, in its place, for memory that is in use."""
        return self.reader(offset, nbytes)

    def find_sha256(self) -> bytes | None:
        """`sha256`, for a load that verifies. A store that must read to learn it sets it now."""
        return self.sha256

    def will_read(self, offset: int, nbytes: int) -> bool:
        """With `weak_version`, hear of each range that a transfer needs, before it reads any.

        Returns whether, given the ranges so far, its bytes will be those that an earlier load kept.
        """
        return False

    def read_pages(self, pages: memoryview, offset: int, nbytes: int) -> bool:
        """Read a range in one call, or return False. Call `require_unchanged` before using it.

        The bytes go to the start of `pages` or, if `cached` is False, to `offset % PAGE`.
        """
        return False

    def map(self) -> Memory | None:
        """The whole file as a private, copy-on-write mapping. `None` if it cannot be mapped."""
        return None

    def require_unchanged(self) -> None:  # noqa: B027 (most stores check each request instead)
        """Raise `IntegrityError` if bytes that were read from `fd` may be of another version."""

    def read(self, offset: int, nbytes: int) -> bytes:
        """Fetch a header or another small part."""
        if offset < 0 or nbytes < 0 or offset + nbytes > self.size:
            raise FormatError(
                f"{self.name} is truncated or damaged: it has {self.size} bytes, but its layout "
                f"calls for {nbytes} at offset {offset}; fetch or save it again"
            )
        start = self._start or self.head
        known = start[offset : offset + nbytes]
        rest = bytearray(nbytes - len(known))
        if rest:
            with self.reader(offset + len(known), len(rest)) as reader:
                reader.fill([memoryview(rest)])
            if self.on_read:
                self.on_read(offset + len(known), bytes(rest))
            if offset < len(start) and offset + nbytes <= min(self.size - 1, _KEPT_BYTES):
                self._start = start + rest
        return known + rest


class Location(ABC):
    """A file or a folder in some store, not yet opened. Making one does no I/O.

    Before they touch the store, `open` and `children` call `job.guard.check_url(name, name)`,
    which enforces the daemon's `--allow`. Keep clients in `job.shared`, to make one per load.
    """

    name: str
    """The path or URL, without credentials or a query string, since messages show it."""

    @abstractmethod
    def open(self) -> Source:
        """Raises `NotFoundError` for a folder or a missing file, `DeniedError` if refused."""

    @abstractmethod
    def children(self) -> list[str] | None:
        """The names in this folder, subfolders ending in `/`. `None` if the store cannot list."""

    @abstractmethod
    def child(self, path: str) -> "Location":
        """`path` is relative, with `/` between its parts and no `..`."""

    @abstractmethod
    def parent(self) -> "Location":
        """The folder that holds this file or folder."""

    def snapshot(self) -> str | None:
        """A digest that fixes every file and listing here, if the store has one.

        While it stays the same, the disk cache asks the store for nothing else that it has.
        """
        return None


class BucketLocation(Location):
    """`scheme://bucket/key`. A subclass needs only `open` and `children`."""

    _BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)

    def __init__(self, job: Job, url: str) -> None:
        refuse_signature(url)
        scheme, _, rest = url.partition("://")
        self.job, self.scheme = job, scheme.lower()
        self.bucket, _, self.key = rest.partition("/")
        if not self._BUCKET.fullmatch(self.bucket):
            raise OptionError(
                f"{quote(redact(url))} names no bucket; write {self.scheme}://bucket/key"
            )
        self.root = f"{self.scheme}://{self.bucket}/"
        self.name = self.root + self.key

    @property
    def prefix(self) -> str:
        """What the keys in this folder start with."""
        return self.key and self.key.removesuffix("/") + "/"

    def child(self, path: str) -> Location:
        return type(self)(self.job, self.root + self.prefix + path)

    def parent(self) -> Location:
        return type(self)(self.job, self.root + self.key.rstrip("/").rpartition("/")[0])


def refuse_signature(url: str) -> None:
    """`?` and `#` are ordinary characters in a key, so messages would show a signature."""
    if re.search(r"[?&](sig|signature|x-amz-signature|x-goog-signature)=", url, re.IGNORECASE):
        raise OptionError(
            f"{redact(url)!r} is followed by a signature; give a signed URL in its https:// form"
        )


class map_errors(AbstractContextManager[None]):
    """Replace a foreign error of one of `kinds` by `map_error(error)`, hiding its text."""

    def __init__(self, map_error: Callable[[Any], Exception], *kinds: type[Exception]) -> None:
        self._map_error, self._kinds = map_error, kinds

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, self._kinds):
            raise self._map_error(error) from None


def is_web_page(head: bytes) -> bool:
    text = head[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return text.startswith((b"<!doctype html", b"<html", b"<head", b"<body"))


def fill_from(read: Callable[[list[memoryview]], int], buffers: Sequence[memoryview]) -> None:
    """Fill the buffers by calling `read`, which fills a part of them and returns its size."""
    for batch in batches(buffers):
        while batch:
            batch = split(batch, read(batch))[1]


def batches(buffers: Sequence[memoryview]) -> Iterator[list[memoryview]]:
    """The buffers that are not empty, in groups that one system call can take."""
    for first in range(0, len(buffers), _IOV_MAX):
        yield [buffer for buffer in buffers[first : first + _IOV_MAX] if buffer]


def split(buffers: list[memoryview], count: int) -> tuple[list[memoryview], list[memoryview]]:
    """The first `count` bytes of the buffers, and the rest."""
    if sum(map(len, buffers)) > count:
        for number, buffer in enumerate(buffers):
            if count < len(buffer):
                before = [buffer[:count]] if count else []
                return buffers[:number] + before, [buffer[count:], *buffers[number + 1 :]]
            count -= len(buffer)
    return buffers, []


def copy_across(sources: Sequence[memoryview], buffers: Sequence[memoryview]) -> int:
    """Copy bytes from one list of buffers to another, until either ends, and count them."""
    targets = (np.frombuffer(buffer, np.uint8) for buffer in buffers if buffer)
    target, total = next(targets, None), 0
    for source in sources:
        while source and target is not None:
            count = min(len(source), len(target))
            # numpy releases the GIL, allows overlap, and skips bytes that are already in place.
            target[:count] = np.frombuffer(source, np.uint8, count)
            source, total = source[count:], total + count
            target = target[count:] if count < len(target) else next(targets, None)
    return total
