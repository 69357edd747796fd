"""What the pipeline needs from a place that tensors live in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch

from .copies import Chunk, Pair, pairs_of
from .memory import Bytes
from .pinned import PinnedPool

Shaped = tuple[tuple[int, ...], torch.dtype]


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
    pool: PinnedPool | None = None
    """The pinned memory that loads to it share. `None` if any host memory will do."""

    @abstractmethod
    def available(self) -> int:
        """Bytes that can still be allocated."""

    @abstractmethod
    def used(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> torch.Tensor:
        """Uninitialised bytes for the caller to keep, which no queued work uses any more."""

    def allocate_all(self, wanted: Sequence[Shaped], kept: bool = False) -> list[torch.Tensor]:
        """`allocate` for each. Tensors that will be `kept` may share a call to the driver."""
        return [
            self.allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
            for shape, dtype in wanted
        ]

    def scratch(self, nbytes: int) -> torch.Tensor:
        """Uninitialised bytes that never reach the caller. `drain` before any use but a copy."""
        return self.allocate(nbytes)

    def follow_caller(self) -> None:  # noqa: B027 (host memory has no queue)
        """Wait for whatever the caller has queued so far."""

    def pin(self, memory: Bytes) -> None:  # noqa: B027 (optional)
        """Make `memory` fit for DMA, or raise `BudgetError`."""

    def unpin(self, memory: Bytes) -> None:  # noqa: B027 (optional)
        pass

    @contextmanager
    def pinned(self, memory: Bytes) -> Iterator[None]:
        self.pin(memory)
        try:
            yield
        finally:
            self.unpin(memory)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Put this thread's work on the copy stream, and wait for it however the body ends.

        A copy cannot be cancelled, so its source and its destination must outlive the body.
        """
        try:
            yield
        finally:
            self.drain()

    @abstractmethod
    def copy(self, pairs: Sequence[Pair]) -> Event:
        """Start copying each pair, casting where their dtypes differ. Call it while `copying`."""

    def scatter(self, chunks: Sequence[Chunk]) -> Event:
        """Start copying each chunk's runs out of its bytes. Call it while `copying`."""
        return self.copy([pair for chunk in chunks for pair in pairs_of(*chunk)])

    def drain(self) -> None:  # noqa: B027 (host copies end before they return)
        """Wait for every copy that was started, even by a call that then failed."""
