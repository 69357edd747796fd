"""Presenting the pieces of tensors as if they lay end to end in one file.

Later stages go through a file in order. Taken file by file, no tensor would be complete until the
last file was read, so nothing could stream. And pieces that are whole rows, as FSDP's are, become
one plain tensor here, which is read straight into its memory and not gathered.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import NamedTuple

from streamer.sources.base import Reader, Source
from streamer.units import KiB

from .columns import column
from .index import Checksum, Index, Piece, TensorEntry

_LONGEST_GAP = 8 * KiB  # The framing between two pieces is read rather than spend a request.


class Segment(NamedTuple):
    """Bytes of a file, and where a `JoinedSource` has them."""

    start: int
    file: Source
    offset: int
    nbytes: int


class JoinedSource(Source):
    """Ranges of several files, end to end. It goes by the name of the first."""

    def __init__(self, first: Source) -> None:
        self.name, self.size, self.version = first.name, 0, None
        self.segments: list[Segment] = []

    def append(self, file: Source, offset: int, nbytes: int) -> int:
        """Returns where the range starts here."""
        self.segments.append(Segment(self.size, file, offset, nbytes))
        self.remote |= file.remote
        self.weak_version |= file.weak_version
        self.size += nbytes
        return self.size - nbytes

    @cached_property
    def cached(self) -> bool | None:  # type: ignore[override]
        return all(file.cached for file in {it.file for it in self.segments}) or None

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _JoinedReader(self.within(offset, nbytes), attrgetter("reader"))

    def exact_reader(self, offset: int, nbytes: int) -> Reader:
        return _JoinedReader(self.within(offset, nbytes), attrgetter("exact_reader"))

    def will_read(self, offset: int, nbytes: int) -> bool:
        # Not the framing between them, which the format has read already.
        kept = [it.file.will_read(it.offset, it.nbytes) for it in self.within(offset, nbytes)]
        return any(kept)

    def within(self, offset: int, nbytes: int) -> Iterator[Segment]:
        """The segments of a range, cut to its ends."""
        number, stop = bisect_right(self.segments, offset, key=itemgetter(0)) - 1, offset + nbytes
        while offset < stop:
            start, file, place, length = self.segments[number]
            length = min(start + length, stop) - offset
            yield Segment(offset, file, place + offset - start, length)
            number, offset = number + 1, offset + length


class _Request(NamedTuple):
    file: Source
    offset: int
    stop: int
    buffers: list[memoryview]


class _JoinedReader(Reader):
    """Each `fill` makes one request for each run of neighbours in a file.

    It has one reader open at a time, so it cannot wait for a connection that it holds itself.
    """

    def __init__(
        self, segments: Iterator[Segment], opener: Callable[[Source], Callable[[int, int], Reader]]
    ) -> None:
        self._segments, self._opener = segments, opener
        self._open: Reader | None = None
        self._left = 0
        """The bytes that `_open` has left, of a segment that the last `fill` ended in."""

    def fill(self, buffers: Sequence[memoryview]) -> None:
        waiting = deque(filter(None, buffers))
        if self._open is not None:
            views, self._left = _take(waiting, self._left)
            self._open.fill(views)
            if self._left:
                return
            self.close()
        requests: list[_Request] = []
        last_of: dict[Source, int] = {}
        number = -1
        while waiting:
            _, file, offset, nbytes = next(self._segments)
            views, self._left = _take(waiting, nbytes)
            number = last_of.get(file, -1)
            if number >= 0 and 0 <= (gap := offset - requests[number].stop) <= _LONGEST_GAP:
                requests[number].buffers.extend([memoryview(bytearray(gap)), *views])
                requests[number] = requests[number]._replace(stop=offset + nbytes)
            else:
                number = last_of[file] = len(requests)
                requests.append(_Request(file, offset, offset + nbytes, views))
        if self._left:  # The request that stays open goes last.
            requests.append(requests.pop(number))
        for request in requests:
            self.close()
            self._open = self._opener(request.file)(request.offset, request.stop - request.offset)
            self._open.fill(request.buffers)
        if not self._left:
            self.close()

    def close(self) -> None:
        reader, self._open = self._open, None
        if reader is not None:
            reader.close()


def _take(buffers: deque[memoryview], nbytes: int) -> tuple[list[memoryview], int]:
    """Remove the buffers' first `nbytes`. Also returns how many they were short."""
    views = []
    while buffers and nbytes:
        buffer = buffers.popleft()
        if len(buffer) > nbytes:
            buffers.appendleft(buffer[nbytes:])
        views.append(buffer[:nbytes])
        nbytes -= len(views[-1])
    return views, nbytes


def has_pieces(index: Index) -> bool:
    return any(column(index.entries, "pieces"))


def with_pieces_joined(index: Index) -> Index:
    """Move the tensors that have several pieces, and those pieces' checksums, to joined sources.

    Pieces stay in a file that must be read in order: one that cannot seek, or that has a checksum
    over more than one piece.
    """
    if not has_pieces(index):
        return index
    checks = {check[:3]: check for check in index.checks}
    stored = _spans(index.entries) if checks else set()
    in_order = {c.source for c in index.checks if c.always or c[:3] not in stored}
    movable = [
        entry
        for entry in index.entries
        if len(entry.pieces) > 1
        and not any(it.source.sequential or it.source in in_order for _, it in entry.pieces)
    ]
    sources: dict[Source, JoinedSource] = {}
    moved: dict[tuple[Piece, ...], TensorEntry] = {}
    added: list[Checksum] = []
    for entry in sorted(movable, key=attrgetter("offset")):
        if entry.pieces not in moved:  # Tied tensors have equal pieces.
            joined = sources.setdefault(entry.source, JoinedSource(entry.source))
            moved[entry.pieces] = _moved(entry, joined, checks, added)
    entries = [
        moved[it.pieces]._replace(name=it.name) if it.pieces in moved else it
        for it in index.entries
    ]
    left = _spans(entries) if checks else set()
    kept = [check for check in index.checks if check.source in in_order or check[:3] in left]
    return replace(index, entries=entries, checks=kept + added)


def _moved(
    entry: TensorEntry,
    joined: JoinedSource,
    checks: dict[tuple[Source, int, int], Checksum],
    added: list[Checksum],
) -> TensorEntry:
    first, pieces = joined.size, []
    for corner, piece in sorted(entry.pieces, key=itemgetter(0)):
        start = joined.append(piece.source, piece.offset, piece.nbytes)
        pieces.append(Piece(corner, piece._replace(source=joined, offset=start)))
        if check := checks.get(_span(piece)):
            file = piece.source.name
            added.append(check._replace(source=joined, start=start, stop=joined.size, file=file))
    are_rows = all(it.view is None and it.shape[1:] == entry.shape[1:] for _, it in pieces)
    return entry._replace(source=joined, offset=first, pieces=() if are_rows else tuple(pieces))


def _spans(entries: Sequence[TensorEntry]) -> set[tuple[Source, int, int]]:
    return {_span(it) for entry in entries for it in [p.entry for p in entry.pieces] or [entry]}


def _span(entry: TensorEntry) -> tuple[Source, int, int]:
    return entry.source, entry.offset, entry.offset + entry.nbytes
