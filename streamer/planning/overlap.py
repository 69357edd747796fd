"""Pure: which of a checkpoint's tensors lie in the same bytes, as a torch file's tied ones do."""

from collections import defaultdict
from collections.abc import Iterable
from math import prod

from streamer.formats.index import TensorEntry
from streamer.regions import extent
from streamer.sources.base import Source


def overlapping(entries: Iterable[TensorEntry]) -> set[str]:
    """A transform that works in place on one of these would change the others."""
    spans: defaultdict[Source, list[tuple[int, int, str]]] = defaultdict(list)
    for entry in entries:
        if prod(entry.shape):
            spans[entry.source].append((*_span(entry), entry.name))
    names: set[str] = set()
    for in_file in spans.values():
        reach, furthest = 0, ""
        for start, stop, name in sorted(in_file):
            if start < reach:
                names.update((name, furthest))
            if stop > reach:
                reach, furthest = stop, name
    return names


def _span(entry: TensorEntry) -> tuple[int, int]:
    if entry.view is None:
        return entry.offset, entry.offset + entry.nbytes
    start = entry.offset + entry.view.offset * entry.dtype.itemsize
    return start, start + extent(entry.shape, entry.view.stride) * entry.dtype.itemsize
