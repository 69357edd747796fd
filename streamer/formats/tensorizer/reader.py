"""tensorizer: a file header, an index, then each tensor's own header and bytes, unpadded."""

import hashlib
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

from streamer.errors import FormatError, IntegrityError, OptionError, StreamerError, quote
from streamer.formats.decoded import DecodedSource, Fixup, with_fixups
from streamer.formats.index import Checksum, Hasher, Index, TensorEntry
from streamer.formats.parsing import (
    MAX_TABLE_BYTES,
    MAX_TENSORS,
    PARSED_TENSOR_BYTES,
    Context,
    Crc32,
    Cursor,
    read_spans,
    require_limit,
    truncated,
)
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import KiB, MiB

from . import headers
from .decryption import decrypted
from .headers import END_MARK_BYTES, FILE_HEADER, Row, TensorHeader

SUFFIXES = (".tensors",)

_HASHES: dict[int, tuple[str, Callable[[bytes], Hasher]]] = {
    headers.CRC32: ("CRC-32", Crc32),
    headers.SHA256: ("SHA-256", hashlib.sha256),
}


def matches(head: bytes) -> bool:
    return head.startswith(headers.MAGIC)


def read_index(source: Source, context: Context) -> Index:
    job, key = context.job, context.key
    rows, encrypted = _read_rows(job, source)
    meta = [row for row in rows if not row.nbytes and 0 not in row.shape]
    # The index is all that a plain load needs. But only its own header confirms the shape of a
    # meta tensor, and only a header can confirm that the file is encrypted.
    wanted = rows if context.verify or (encrypted and key is not None) else meta
    found = _read_headers(source, context, wanted or rows[:encrypted], encrypted)
    plain, starts = source, {row.name: row.offset for row in rows}
    if encrypted and any(row.nbytes for row in rows):
        if key is not None:
            tensors = [(row, how) for row in rows if (how := found[row.name].encryption)]
            plain, moved = decrypted(job, source, key, tensors)
            starts |= moved
        elif not context.headers_only:
            raise OptionError(f"{source.name} is encrypted; give its passphrase or raw key as key")
    zeros, used = DecodedSource(job, plain, (), sum(map(_plain_bytes, meta))), 0
    entries, checks = [], []
    for row in rows:
        place = plain, starts[row.name], row.nbytes
        if not row.nbytes and 0 not in row.shape:  # A meta tensor loads as zeros.
            place = zeros, used, _plain_bytes(row)
            used += place[2]
        entries.append(TensorEntry(row.name, row.dtype, row.shape, *place))
    for row in rows if context.verify else ():
        header, subject = found[row.name], f"tensor {quote(row.name)}"
        span = plain, starts[row.name], starts[row.name] + row.nbytes
        for kind, digest in header.digests.items():
            name, make = _HASHES[kind]
            checks.append(Checksum(*span, name, partial(make, header.hashed), digest, subject))
    unchecked = [e for e in entries if not found[e.name].digests] if context.verify else []
    index = Index(
        entries, [source], "tensorizer", {}, checks, unchecked=unchecked, encrypted=encrypted
    )
    swaps = {row.name: Fixup(swap=True) for row in rows if row.big_endian and row.nbytes}
    return with_fixups(job, index, swaps)


def _read_rows(job: Job, source: Source) -> tuple[list[Row], bool]:
    """The index in file order, and whether the tensors are encrypted."""
    if source.size < FILE_HEADER.size:
        raise truncated(source, FILE_HEADER.size)
    _, version, raw_flags, _, count, length = FILE_HEADER.unpack(source.read(0, FILE_HEADER.size))
    flags = int.from_bytes(raw_flags, "little")
    if not 1 <= version <= 5 or flags > (headers.ENCRYPTED | headers.VERSIONED):
        raise FormatError(
            f"{source.name} has tensorizer data version {version} with flags {flags:#x}, and "
            "versions 1 to 5 with flags up to 0x3 are known; fetch it again, or upgrade streamer"
        )
    require_limit(source, "its tensor count", count, MAX_TENSORS)
    require_limit(source, "its index's size", length, MAX_TABLE_BYTES)
    end = FILE_HEADER.size + length
    if end > source.size:
        raise truncated(source, end)
    job.claim_memory(source.name, length + count * PARSED_TENSOR_BYTES)
    try:
        try:  # Most of the index is padding, so the bytes at hand are usually enough.
            rows = _parse_rows(job, source.head[:end], count, flags)
        except struct.error:
            rows = _parse_rows(job, source.read(0, end), count, flags)
    except (ValueError, struct.error) as error:
        raise _invalid(source, f"in its index, {error}") from None
    _require_exact_cover(source, rows, end)
    return rows, version == 3 or bool(flags & headers.ENCRYPTED)


def _parse_rows(job: Job, data: bytes, count: int, flags: int) -> list[Row]:
    cursor, rows = Cursor(data, FILE_HEADER.size), []
    for _ in range(count):
        job.raise_if_cancelled()
        rows.append(headers.parse_row(cursor, bool(flags & headers.VERSIONED)))
    return sorted(rows, key=attrgetter("header"))


def _require_exact_cover(source: Source, rows: Sequence[Row], position: int) -> None:
    """Nothing hashes the index, so this is what notices a tensor that it has lost or moved."""
    names = set()
    for row in rows:
        if row.name in names:
            raise _invalid(source, f"two tensors are named {quote(row.name)}")
        names.add(row.name)
        # A header holds a name, and 16 bytes for each cipher chunk of at least 1 KiB.
        longest = min(128 * KiB + row.nbytes // 64, 64 * MiB)
        if row.header != position or not 0 < row.offset - position <= longest:
            cause = f"tensor {quote(row.name)} is not where byte {position} calls for it"
            raise _invalid(source, cause)
        if row.nbytes not in (0, needed := _plain_bytes(row)):
            cause = f"tensor {quote(row.name)} needs {needed} bytes and has {row.nbytes}"
            raise _invalid(source, cause)
        position = row.offset + row.nbytes
    # A serializer that was never closed leaves no end mark, and tensorizer reads its files.
    if position != source.size < position + END_MARK_BYTES:
        raise truncated(source, position + END_MARK_BYTES)
    if (extra := source.size - position - END_MARK_BYTES) > 0:
        raise _invalid(source, f"{extra} extra bytes follow its last tensor")


def _read_headers(
    source: Source, context: Context, rows: Sequence[Row], encrypted: bool
) -> dict[str, TensorHeader]:
    spans = [(row.header, row.offset - row.header) for row in rows]
    found = {}
    for row, data in zip(rows, read_spans(context.job, source, spans), strict=True):
        context.job.raise_if_cancelled()
        try:
            found[row.name] = headers.parse_header(data, row, encrypted)
        except (ValueError, struct.error) as error:
            kind = IntegrityError if context.verify else FormatError
            cause = f"the header of tensor {quote(row.name)} is damaged ({error})"
            raise _invalid(source, cause, kind) from None
    return found


def _plain_bytes(row: Row) -> int:
    return math.prod(row.shape) * row.dtype.itemsize


def _invalid(source: Source, cause: str, kind: type[StreamerError] = FormatError) -> StreamerError:
    return kind(f"{source.name} is not a valid tensorizer file: {cause}; fetch or save it again")
