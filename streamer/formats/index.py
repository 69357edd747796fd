"""What a checkpoint holds and where. Formats validate these; later stages trust them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

from streamer.dtypes import DType
from streamer.regions import View
from streamer.sources.base import Source

from .columns import column, take


class TensorEntry(NamedTuple):
    """One tensor. `source`, `offset` and `nbytes` locate its storage.

    Entries with the same storage and dtype share memory once loaded. A storage that must be
    decoded (inflated, decrypted) lies in a `Source` that wraps the file and yields plain bytes.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    source: Source
    offset: int
    nbytes: int
    view: View | None = None
    """`None` when the tensor is its whole storage, in row-major order."""
    pieces: "tuple[Piece, ...]" = ()
    """If set, it is gathered from these into `nbytes` of its own. See `pieces.assemble`."""


class Piece(NamedTuple):
    """A box within a tensor, stored as a tensor of its own. It may lie in any file."""

    corner: tuple[int, ...]
    """The index of its first element in the whole tensor."""
    entry: TensorEntry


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
    file: str | None = None
    """The name of the file at fault if it fails, where `source` joins several."""


@dataclass(frozen=True)
class Index:
    entries: Sequence[TensorEntry]
    files: Sequence[Source]
    format: str
    metadata: dict[str, str] = field(default_factory=dict)
    checks: Sequence[Checksum] = ()
    """Filled only when the load verifies, or applies a trainer's deltas."""
    _: KW_ONLY
    unchecked: Sequence[TensorEntry] = ()
    """The entries that no checksum covers. A format that gives no `checks` may leave it empty."""
    checks_are_partial: bool = False
    """The load did not ask to verify, and `checks` are only those that deltas bring."""
    encrypted: bool = False
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Tensors that have no entry, each with the message for a load that asks for it."""
    plain_values: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """What a module may want besides tensors, by name. See `pytorch.values.plain_value`."""
    pieces: Sequence[Piece] = ()
    """Set if the file is one rank's: its tensors, to be joined with those of the other ranks."""
    version: int | None = None
    """Set for a published version."""
    channel_id: str | None = None
    """Tells a channel from one that was deleted and made again. If it is set, the sources check
    every byte that they give."""
    writer: str | None = None
    """As `Published.writer`."""
    side_files: Callable[[], dict[str, bytes]] | None = None
    """Fetches the small files that were published with this version. It blocks."""

    @property
    def verified(self) -> bool:
        whole = bool(self.checks) and not (self.unchecked or self.checks_are_partial)
        return whole or self.channel_id is not None


def named(entries: Sequence[TensorEntry], wanted: Callable[[str], object]) -> Sequence[TensorEntry]:
    """The entries whose names are `wanted`."""
    numbers = [number for number, name in enumerate(column(entries, "name")) if wanted(name)]
    return entries if len(numbers) == len(entries) else take(entries, numbers)
