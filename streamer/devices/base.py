"""What the pipeline needs from a place that tensors live in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from ..memory import Bytes


class Event(Protocol):
    """The end of some copies. `torch.cuda.Event` is one."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Device(ABC):
    name: str
    alignment: int
    is_host: bool
    """Readers can fill its memory themselves."""

    @abstractmethod
    def available(self) -> int:
        """Bytes that can still be allocated."""

    @abstractmethod
    def used(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> torch.Tensor:
        """Uninitialised bytes."""

    @abstractmethod
    def follow_caller(self) -> None:
        """Order later copies after whatever the caller has queued so far."""

    @abstractmethod
    def pinned(self, memory: Bytes) -> AbstractContextManager[None]:
        """Make `memory` fit to copy from."""

    @abstractmethod
    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Event:
        """Start copying each `(destination, staged)` pair, casting where their dtypes differ."""

    @abstractmethod
    def drain(self) -> None:
        """Wait for every copy that was started, even by a `copy` that then failed."""
