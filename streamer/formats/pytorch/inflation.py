"""Deflated zip records as sources of plain bytes."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial

from streamer.errors import quote
from streamer.formats.decoded import DecodedSource, Segment
from streamer.formats.reading import take
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import KiB, MiB

from .tree import Place, bad
from .zip_directory import Record

_GROUP_BYTES = 4 * MiB
_INPUT_BYTES = 256 * KiB


def places_of(
    job: Job, source: Source, records: Sequence[tuple[Record, int]]
) -> dict[bytes, Place]:
    """Where each record's plain bytes are. The records are in file order.

    A record inflates only from its start, so each group of neighbours is a sequential source:
    one request, on a thread of its own.
    """
    places: dict[bytes, Place] = {}
    groups: list[list[tuple[Record, int]]] = []
    for record, offset in records:
        if not record.deflated or not record.size:
            places[record.name] = source, offset
        elif groups and (source.sequential or offset - groups[-1][0][1] < _GROUP_BYTES):
            groups[-1].append((record, offset))
        else:
            groups.append([(record, offset)])
    for group in groups:
        segments, size = [], 0
        for record, offset in group:
            decode = partial(_inflate, source, record)
            segments.append(Segment(size, record.size, offset, record.stored, decode))
            size += record.size
        plain = DecodedSource(job, source, segments, size, sequential=True)
        for (record, _), segment in zip(group, segments, strict=True):
            places[record.name] = plain, segment.start
    return places


def _inflate(source: Source, record: Record, reader: Reader) -> Iterator[bytes]:
    """Holds its last piece back until the stream has ended as declared."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    unread, owed = record.stored, record.size
    last = b""
    try:
        while not inflater.eof and owed >= 0:
            data: bytes | bytearray = inflater.unconsumed_tail
            if not data:
                data = take(reader, min(unread, _INPUT_BYTES))
                unread -= len(data)
            plain = inflater.decompress(data, MiB)
            if not plain and not data:
                break
            owed -= len(plain)
            if owed > 0:
                yield plain
            else:
                last += plain
    except zlib.error:
        owed = -1
    if owed or unread or not inflater.eof:
        raise bad(
            source, f"its record {quote(record.name)} does not inflate to {record.size} bytes"
        )
    yield last
