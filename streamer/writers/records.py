"""What is to be written, whether it comes from memory or from another checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from streamer.config import Config
from streamer.dtypes import DType
from streamer.regions import View
from streamer.units import PAGE, MiB


class Chunk(NamedTuple):
    """Valid until the next one is asked for."""

    data: memoryview
    on_card: torch.Tensor | None = None
    """The same bytes in GPU memory, if that is where they came from."""


class Member(NamedTuple):
    name: str
    shape: tuple[int, ...]
    view: View | None = None


class Record(NamedTuple):
    """One run of bytes in a file. Unless the format keeps views, it is one tensor, row-major."""

    members: Sequence[Member]
    dtype: DType
    nbytes: int
    chunks: Callable[[], Iterator[Chunk]]
    """Called once."""


def chunk_limit(config: Config) -> int:
    """Whole pages, so that every chunk holds whole elements."""
    return max(min(8 * MiB, config.staging_bytes // 16) // PAGE, 1) * PAGE
