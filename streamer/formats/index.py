"""What a checkpoint holds and where. Formats validate these records; later stages trust them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from streamer.sources.base import Source


class View(NamedTuple):
    """Where a tensor sits in its storage, counted in elements."""

    offset: int
    stride: tuple[int, ...]


class TensorEntry(NamedTuple):
    """One tensor. `source`, `offset` and `nbytes` locate its storage.

    Entries with the same storage and dtype share memory once loaded. A storage that must be
    decoded (inflated, decrypted) lies in a `Source` that wraps the file and yields plain bytes.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    source: Source
    offset: int
    nbytes: int
    view: View | None = None
    """`None` when the tensor is its whole storage, in row-major order."""


class Hasher(Protocol):
    def update(self, data: memoryview, /) -> object: ...
    def digest(self) -> bytes: ...


class Checksum(NamedTuple):
    """A checksum over the bytes `start:stop` of a source."""

    source: Source
    start: int
    stop: int
    algorithm: str
    hasher: Callable[[], Hasher]
    expected: bytes
    subject: str
    """What it covers, for messages: `tensor 'a.weight'` or `the whole file`."""
    always: bool = False
    """Run it even if no wanted tensor lies in its range."""


@dataclass(frozen=True)
class Index:
    entries: Sequence[TensorEntry]
    files: Sequence[Source]
    format: str
    metadata: dict[str, str] = field(default_factory=dict)
    checks: Sequence[Checksum] = ()
    """Filled only when the load verifies."""
    unchecked: Sequence[TensorEntry] = ()
    """Likewise: the entries that no checksum covers."""
    encrypted: bool = False
