"""The two small interfaces behind every place that a checkpoint is written to."""

from abc import ABC, abstractmethod

import torch


class Draft(ABC):
    """A file of known size that readers cannot see yet. Its job discards it unless published."""

    @abstractmethod
    def write(self, offset: int, data: memoryview, on_card: torch.Tensor | None = None) -> None:
        """Each byte is written once, in any order. `on_card` is `data` in a GPU's memory."""

    @abstractmethod
    def seal(self) -> None:
        """Make the bytes durable, and let go of what writing them took."""

    @abstractmethod
    def publish(self) -> None:
        """Take the place of any file of this name, in one step."""


class Store(ABC):
    """Calls block. `path` is a whole path or URL."""

    lanes: int
    """How many threads may write to one draft."""

    @abstractmethod
    def draft(self, path: str, size: int) -> Draft: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """Works after the job has stopped too, and if the file is gone already."""
