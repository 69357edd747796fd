"""Storages whose elements are not yet their values: big-endian, or awaiting a change of sign."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamer.dtypes import DType
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import KiB

from .decoded import DecodedSource, Segment
from .index import Index
from .reading import take

_CHUNK_BYTES = 256 * KiB


class Change(NamedTuple):
    swap: bool = False
    conjugate: bool = False
    negate: bool = False


def with_changes(job: Job, index: Index, changes: Mapping[str, Change]) -> Index:
    """Have the named tensors changed as they are read. Their storages are alike or lie apart."""
    if not changes:
        return index
    entries = list(index.entries)
    groups: defaultdict[tuple[Source, DType, Change], list[int]] = defaultdict(list)
    for number, entry in enumerate(entries):
        if entry.name in changes and entry.nbytes:
            groups[entry.source, entry.dtype, changes[entry.name]].append(number)
    for (source, dtype, change), numbers in groups.items():
        segments = []
        for offset, nbytes in sorted({(entries[n].offset, entries[n].nbytes) for n in numbers}):
            for start in range(offset, offset + nbytes, _CHUNK_BYTES):
                size = min(_CHUNK_BYTES, offset + nbytes - start)
                decode = partial(_changed, dtype, change, size)
                segments.append(Segment(start, size, start, size, decode))
        changed = DecodedSource(job, source, segments, source.size)
        for number in numbers:
            entries[number] = entries[number]._replace(source=changed)
    # Checksums cover the bytes as stored, which these tensors no longer appear to need.
    stored = {(e.source, e.offset) for e in index.entries if e.name in changes}
    checks = [c._replace(always=(c.source, c.start) in stored) for c in index.checks]
    return replace(index, entries=entries, checks=checks)


def _changed(dtype: DType, change: Change, nbytes: int, reader: Reader) -> list[bytearray]:
    data = take(reader, nbytes)
    width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
    if change.swap:
        np.frombuffer(data, f"u{width}").byteswap(inplace=True)
    signs = np.frombuffer(data, np.uint8)[width - 1 :: width]
    if change.negate:
        signs ^= 0x80
    if change.conjugate:
        signs[1::2] ^= 0x80
    return [data]
