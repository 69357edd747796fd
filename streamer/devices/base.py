"""What a transfer needs from host memory or from a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from streamer.dtypes import Cast, DType
from streamer.regions import StridedRegion, within
from streamer.units import align

from .memory import Bytes, Memory
from .pinned import PinnedPool

Shaped = tuple[tuple[int, ...], DType]

Run = tuple[int, int, Cast | None, list[Any]]
"""A start and a length in a buffer, and the contiguous memory that those bytes fill in turn."""
Scatter = tuple[Any, Sequence[Run]]
"""A buffer, as the device's own kind of `Memory`, and the runs that lie in it, in order."""


class StridedCopy(NamedTuple):
    """A copy of a region between two stretches of flat `Memory` on one device."""

    destination: Any
    source: Any
    region: StridedRegion
    cast: Cast | None = None


class Event(Protocol):
    """The end of some copies. `torch.cuda.Event` is one."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Device(ABC):
    """One load's view of host memory or of a GPU. The defaults suit host memory."""

    name: str
    alignment: int
    is_host: bool
    """Readers can fill its memory themselves."""
    index: int | None = None
    """Its CUDA device index."""
    pool: PinnedPool | None = None
    """The pinned memory that loads to it share. `None` if any host memory will do."""

    def reopened(self) -> "Device":
        """The same device, as the calling thread now sees it."""
        return self

    @abstractmethod
    def available(self) -> int:
        """Bytes that can still be allocated."""

    @abstractmethod
    def used(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Uninitialised bytes for the caller to keep, which no queued work uses any more."""

    def allocate_all(self, wanted: Sequence[Shaped], kept: bool = False) -> list[Any]:
        """An allocation for each. Those that will be `kept` may share a call to the driver."""
        return [self.allocate(nbytes) for (nbytes,), _ in wanted]  # Host blocks are flat bytes.

    def scratch(self, nbytes: int) -> Memory:
        """Uninitialised bytes that never reach the caller. `drain` before any use but a copy."""
        return self.allocate(nbytes)

    @abstractmethod
    def bytes_of(self, tensor: Any) -> Memory:
        """A contiguous tensor or allocation of this device's, as flat bytes."""

    @abstractmethod
    def scatter(self, buffers: Sequence[Scatter]) -> Event:
        """Start copying each buffer's runs out of it. Call it while `copying`."""

    @abstractmethod
    def gather(self, copies: Sequence[StridedCopy]) -> Event:
        """Start the copies. Call it while `copying`."""

    def to_host(self, memory: Any) -> Bytes:
        """Flat bytes of this device's in host memory. It waits for the copy, if one is needed."""
        on_host: Bytes = memory
        return on_host

    def read_strided(self, memory: Memory, region: StridedRegion, wanted: range) -> Bytes:
        """Some bytes of the destination of a region of `memory`, in host memory."""
        first = wanted.start - wanted.start % region.itemsize
        stop = align(wanted.stop, region.itemsize)
        parts = [part.reversed() for part in within(region.reversed(), first, stop)]
        with self.copying():
            rows = self.scratch(stop - first)
            self.gather(
                [StridedCopy(rows, memory, it._replace(start=it.start - first)) for it in parts]
            )
        return self.to_host(rows)[wanted.start - first : wanted.stop - first]

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Put this thread's work on the copy stream, and wait for it however the body ends.

        A copy cannot be cancelled, so its source and its destination must outlive the body.
        """
        try:
            yield
        finally:
            self.drain()

    def drain(self) -> None:  # noqa: B027 (host copies end before they return)
        """Wait for every copy that was started, even by a call that then failed."""

    def follow_caller(self) -> None:  # noqa: B027 (host memory has no queue)
        """Wait for whatever the caller has queued so far."""
