"""The two small interfaces behind every place that weights are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

from streamer.devices.memory import Memory
from streamer.errors import FormatError
from streamer.units import KiB

PROBE_BYTES = 64 * KiB


class Reader(ABC):
    """One pass over one range. Used by one thread at a time."""

    @abstractmethod
    def fill(self, buffers: Sequence[memoryview]) -> None:
        """Fill each buffer in turn with the range's next bytes: all of them, or raise.

        Until it returns, it may use the buffers as scratch.
        """

    def close(self) -> None:  # noqa: B027 (most readers hold nothing)
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Source(ABC):
    """One version of one file. Its job closes it. Calls block, and may come from many threads."""

    name: str
    """Safe to show: no credentials, no query string."""
    size: int
    version: str | None
    """Differs whenever the file or its bytes do. `None` if the store cannot tell."""
    head: bytes = b""
    """The first `PROBE_BYTES` bytes, fetched on opening."""
    remote: bool = False
    sequential: bool = False
    """Reaching an offset costs as much as reading up to it, so plan a single pass."""
    sha256: bytes | None = None
    """The whole file's digest, where its store publishes one."""
    on_read: Callable[[int, bytes], None] | None = None
    """Is shown what `read` fetches beyond the head, and its offset."""
    fd: int | None = None
    """Set if its bytes are those of this open file, which GPUDirect Storage can then read."""
    cached: bool | None = None
    """Whether it is in the page cache. `False` makes reads bypass that cache."""
    gpu: int | None = None
    """The GPU that `map` gives memory on, or `None` for the host."""

    @abstractmethod
    def reader(self, offset: int, nbytes: int) -> Reader:
        """Start on a range that is not empty and lies within the file."""

    def exact_reader(self, offset: int, nbytes: int) -> Reader:
        """A reader that writes each byte once, in its place, for memory that is in use."""
        return self.reader(offset, nbytes)

    def read_pages(self, pages: memoryview, offset: int, nbytes: int) -> bool:
        """Have the disk itself put a range at `pages[offset % PAGE:]`. False if it cannot."""
        return False

    def map(self) -> Memory | None:
        """All its bytes, where they lie, or `None`. Writing to them changes no one else's."""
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
        known = self.head[offset : offset + nbytes]
        rest = bytearray(nbytes - len(known))
        if rest:
            with self.reader(offset + len(known), len(rest)) as reader:
                reader.fill([memoryview(rest)])
            if self.on_read:
                self.on_read(offset + len(known), bytes(rest))
        return known + rest


class Location(ABC):
    """A file or a folder in some store, not yet opened. Calls block."""

    name: str
    """Safe to show, and ends in the file's or folder's own name."""

    @abstractmethod
    def open(self) -> Source:
        """Raises `NotFoundError` if no file is here, as for a folder."""

    @abstractmethod
    def children(self) -> list[str] | None:
        """The names in this folder, subfolders ending in `/`. `None` if the store cannot list."""

    @abstractmethod
    def child(self, path: str) -> "Location":
        """`path` is relative, with `/` between its parts and no `..`."""

    @abstractmethod
    def parent(self) -> "Location": ...
