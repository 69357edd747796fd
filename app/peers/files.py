"""Pure: a resident model as a file that is never built, only described part by part."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from streamer.dtypes import DType
from streamer.errors import FormatError, quote
from streamer.formats.safetensors.reader import TORCH_NAMES
from streamer.regions import Placed, StridedRegion, is_row_major, to_row_major
from streamer.resident.table import decode_table
from streamer.runtime.collector import collector_paused
from streamer.units import align

_CODES = {name: code for code, name in TORCH_NAMES.items()}


class Run(NamedTuple):
    """Bytes of the segment, as they lie."""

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
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    parts: list[Run | StridedRegion] = []
    end = 0
    with collector_paused():
        # Widest first, which aligns every tensor to its dtype in a format that allows no gaps.
        for row in sorted(decode_table(table), key=lambda row: -row[1].itemsize):
            part = _part_for(row)
            header[row[0]] = _describe(*row[:3]) | {"data_offsets": (end, end + part.nbytes)}
            end += part.nbytes
            last = parts[-1] if parts else None
            if isinstance(last, Run) and isinstance(part, Run) and sum(last) == part.start:
                parts[-1] = Run(last.start, last.nbytes + part.nbytes)
            elif part.nbytes:
                parts.append(part)
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(align(len(text), 8))
    return File([memoryview(len(text).to_bytes(8, "little") + text), *parts])


def _part_for(row: Placed) -> Run | StridedRegion:
    _, dtype, shape, start, nbytes, view = row
    if view is None:
        return Run(start, nbytes)
    region = to_row_major(start, shape, view, dtype.itemsize)
    return Run(region.offset, region.nbytes) if is_row_major(shape, view.stride) else region


def _describe(name: str, dtype: DType, shape: tuple[int, ...]) -> dict[str, object]:
    code = _CODES.get(dtype.name)
    if code is None or name == "__metadata__" or (code == "F4" and not shape):
        raise FormatError(
            f"safetensors cannot hold {quote(name)}, a {dtype.name} {list(shape)}; "
            "load the model with that tensor excluded"
        )
    if code == "F4":  # torch packs two values into each element.
        shape = (*shape[:-1], shape[-1] * 2)
    return {"dtype": code, "shape": shape}
