"""A zip archive's records, and where their bytes lie, in few requests.

`zipfile` would spend a request on each record's local header, and accepts records that overlap.
"""

import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from streamer.errors import quote
from streamer.formats.limits import (
    MAX_INFLATION,
    MAX_TABLE_BYTES,
    MAX_TENSORS,
    PARSED_TENSOR_BYTES,
    past_limit,
)
from streamer.formats.reading import Fields, gather
from streamer.runtime.collector import collector_paused
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import PAGE, KiB, MiB, align

from .tree import bad

MAGIC = b"PK\3\4"

_END = struct.Struct("<4s6xHIIH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_MOVED = 0xFFFFFFFF  # Stands for a number that is in the zip64 field.
_ENCRYPTED, _DESCRIPTOR = 1, 8
_STORED, _DEFLATED = 0, 8
_TORCH_ALIGNMENT = 64


class Record(NamedTuple):
    name: bytes
    flags: int
    deflated: bool
    crc: int
    stored: int
    size: int
    header: int


def read_directory(job: Job, source: Source) -> list[tuple[Record, int]]:
    """The records in file order, each with the offset of its bytes."""
    # Reaching the end of a sequential source is costly, so take enough for any likely directory.
    start = max(0, source.size - (16 * MiB if source.sequential else 128 * KiB))
    tail = source.read(start, source.size - start)
    try:
        count, length, offset = _parse_end(source, tail, start)
        job.guard.check_memory(source.name, length + count * PARSED_TENSOR_BYTES)
        table = source.read(offset, min(length, start - offset)) if offset < start else b""
        table += tail[max(0, offset - start) : max(0, offset + length - start)]
        with collector_paused():
            records = sorted(_parse_records(job, source, table, count), key=attrgetter("header"))
    except struct.error:
        raise bad(source, "its zip directory is damaged") from None
    ends = [*(record.header for record in records[1:]), offset][: len(records)]
    for record, end in zip(records, ends, strict=True):
        if _after_name(record) + record.stored > end:
            raise bad(source, f"its record {quote(record.name)} overlaps the next")
    starts = _infer_starts(source, records, ends) or _read_starts(job, source, records, ends)
    return list(zip(records, starts, strict=True))


def _parse_end(source: Source, tail: bytes, start: int) -> tuple[int, int, int]:
    """The directory's number of records, length and offset."""
    at = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
    if at < 0:
        raise bad(source, f"it is truncated: its {source.size} bytes end in no zip directory")
    _, count, length, offset, comment = _END.unpack_from(tail, at)
    if extra := len(tail) - at - _END.size - comment:
        raise bad(source, f"{extra} extra bytes follow it" if extra > 0 else "it is truncated")
    if at >= _LOCATOR.size and tail.startswith(b"PK\6\7", at - _LOCATOR.size):
        at = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)[1] - start
        if not 0 <= at < len(tail) or not tail.startswith(b"PK\6\6", at):
            raise struct.error
        _, count, length, offset = _END64.unpack_from(tail, at)
    if count > MAX_TENSORS + 64:  # A few records are not storages.
        raise past_limit(source, "its tensor count", count, MAX_TENSORS)
    if length > MAX_TABLE_BYTES:
        raise past_limit(source, "its zip directory's size", length, MAX_TABLE_BYTES)
    if offset + length != start + at:
        raise struct.error
    return count, length, offset


def _parse_records(job: Job, source: Source, table: bytes, count: int) -> list[Record]:
    records = []
    position = 0
    for _ in range(count):
        job.raise_if_cancelled()
        magic, flags, method, crc, stored, size, named, extra, comment, header = (
            _CENTRAL.unpack_from(table, position)
        )
        if magic != b"PK\1\2":
            raise struct.error
        position += _CENTRAL.size + named
        name = table[position - named : position]
        if _MOVED in (size, stored, header):
            wide = _zip64_field(Fields(table[position : position + extra]))
            size, stored, header = (
                wide.number(8) if n == _MOVED else n for n in (size, stored, header)
            )
        position += extra + comment
        if flags & _ENCRYPTED or method not in (_STORED, _DEFLATED):
            raise bad(source, f"its record {quote(name)} is neither stored nor deflated")
        if method == _STORED and size != stored:
            raise bad(source, f"its record {quote(name)} has two sizes, {size} and {stored}")
        if size > stored * MAX_INFLATION:
            what = f"the inflated size of {quote(name)}"
            raise past_limit(source, what, size, stored * MAX_INFLATION)
        records.append(Record(name, flags, method == _DEFLATED, crc, stored, size, header))
    if position != len(table):
        raise struct.error
    return records


def _zip64_field(extra: Fields) -> Fields:
    while extra.number(2) != 1:
        extra.sized(2)
    return Fields(extra.sized(2))


def _infer_starts(source: Source, records: Sequence[Record], ends: Sequence[int]) -> list[int]:
    """The offsets where the directory leaves no doubt about them, or else none.

    Only local headers state their own lengths. But a record with no room to spare starts right
    after its name. And torch's padding, or ours, is certain if, record after record, its rule
    accounts for every byte up to the next header. An archive that anything else has rewritten
    fails that.
    """
    starts = [_after_name(record) for record in records]
    if source.head.startswith(b"FB", starts[0] if starts else 0):
        # torch follows each record that has bytes with a descriptor, and `save` writes none.
        rule = _torch_start if records[0].flags & _DESCRIPTOR else _saved_start
        starts = [rule(record) for record in records]
        gaps = [_descriptor_bytes(record) for record in records]
    else:
        gaps = [0] * len(records)
    exact = all(
        start + record.stored + gap == end
        for start, record, gap, end in zip(starts, records, gaps, ends, strict=True)
    )
    return starts if exact else []


def _after_name(record: Record) -> int:
    return record.header + _LOCAL.size + len(record.name)


def saved_alignment(nbytes: int) -> int:
    """Where `save` starts a record. Direct I/O and GPUDirect Storage want large ones on a page."""
    return PAGE if nbytes >= MiB else _TORCH_ALIGNMENT


def _saved_start(record: Record) -> int:
    wide = 20 * (record.size >= _MOVED)
    return align(_after_name(record) + wide + 4, saved_alignment(record.size))


def _torch_start(record: Record) -> int:
    wide = 16 * (record.size >= _MOVED) + 8 * (record.header >= _MOVED)
    return align(_after_name(record) + (wide and 4 + wide) + 4, _TORCH_ALIGNMENT)


def _descriptor_bytes(record: Record) -> int:
    if not record.flags & _DESCRIPTOR:
        return 0
    return 24 if max(record.size, record.header) >= _MOVED else 16


def _read_starts(
    job: Job, source: Source, records: Sequence[Record], ends: Sequence[int]
) -> list[int]:
    spans = [(record.header, _LOCAL.size + len(record.name)) for record in records]
    starts = []
    for record, end, local in zip(records, ends, gather(job, source, spans), strict=True):
        magic, named, extra = _LOCAL.unpack_from(local)
        starts.append(record.header + _LOCAL.size + named + extra)
        if (magic, named, local[_LOCAL.size :]) != (MAGIC, len(record.name), record.name):
            raise bad(source, f"its record {quote(record.name)} is not where its directory says")
        if starts[-1] + record.stored > end:
            raise bad(source, f"its record {quote(record.name)} overlaps the next")
    return starts
