"""What the loader knows of one request while it serves it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from streamer.errors import StreamerError

from ..schema import LoadRequest
from ..store.history import Entry
from ..store.model import Alias, Model
from .planning import FindIndex


class Intent(NamedTuple):
    """Why a load is made, beyond what its request says."""

    cause: str = "load"
    """As `Move.cause`."""
    find: FindIndex | None = None
    exactly: Entry | None = None
    """For a rollback: any other weights are refused, and any other files are left out."""
    attaching: bool = False
    """The caller wants only the weights. It waits for no files, and has none read again."""


@dataclass
class Load:
    request: LoadRequest
    order: int
    reuse: str | None
    intent: Intent
    reads_files: bool
    end: Callable[[], None]
    """Stops counting it against the limits."""
    stamp: int
    """What a refresh marks its files with. Zero for any other load."""
    admitted: asyncio.Future[Alias] = field(default_factory=asyncio.Future)
    model: Model | None = None
    """The model that this request is fetching. `None` if it has joined one that was there."""
    files: Sequence[str] = ()
    error: StreamerError | None = None
