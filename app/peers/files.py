"""Pure: a resident model as a file that is never built, only described part by part."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from streamer.errors import FormatError, quote
from streamer.formats.safetensors import header
from streamer.protocol.table import decode_table
from streamer.regions import Placed, StridedRegion, is_row_major, to_row_major
from streamer.units import align


class Run(NamedTuple):
    """Bytes of the segment that are sent as they are."""

    start: int
    nbytes: int


Part = memoryview | Run | StridedRegion


class File:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        *self._starts, self.size = accumulate((part.nbytes for part in parts), initial=0)

    def slices(self, wanted: range) -> Iterator[tuple[Part, range]]:
        """The parts that these bytes fall in, each with the bytes of it that are wanted."""
        for number in range(bisect_right(self._starts, wanted.start) - 1, len(self._parts)):
            part, start = self._parts[number], self._starts[number]
            if start >= wanted.stop:
                return
            yield part, range(max(wanted.start - start, 0), min(wanted.stop - start, part.nbytes))


def as_safetensors(table: bytes) -> File:
    """The format has no ties and no strides, so each name gets its own values, in order."""
    parts: list[Run | StridedRegion] = []
    rows = sorted(decode_table(table), key=lambda row: -row[1].itemsize)  # The header's order.
    for name, dtype, shape, *_ in rows:
        if header.refusal(name, dtype, shape):
            raise FormatError(
                f"safetensors cannot hold {quote(name)}, a {dtype.name} {list(shape)}; "
                "load the model with that tensor excluded"
            )
    text, _ = header.encode([row[:3] for row in rows], {}, ensure_ascii=True)
    for part in map(_part_for, rows):
        last = parts[-1] if parts else None
        if isinstance(last, Run) and isinstance(part, Run) and sum(last) == part.start:
            parts[-1] = Run(last.start, last.nbytes + part.nbytes)
        elif part.nbytes:
            parts.append(part)
    return File([header.framed(text, align(len(text), 8)), *parts])


def _part_for(row: Placed) -> Run | StridedRegion:
    _, dtype, shape, start, nbytes, view = row
    if view is None:
        return Run(start, nbytes)
    region = to_row_major(start, shape, view, dtype.itemsize)
    return Run(region.offset, region.nbytes) if is_row_major(shape, view.stride) else region
