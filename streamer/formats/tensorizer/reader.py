"""tensorizer: a file header, an index, then each tensor's own header and bytes, unpadded."""

import hashlib
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from streamer.errors import FormatError, IntegrityError, OptionError, StreamerError, quote
from streamer.formats.decoded import DecodedSource
from streamer.formats.elements import Change, with_changes
from streamer.formats.hashers import Crc32, primed
from streamer.formats.index import Checksum, Hasher, Index, TensorEntry
from streamer.formats.limits import MAX_TABLE_BYTES, MAX_TENSORS, PARSED_TENSOR_BYTES, past_limit
from streamer.formats.reading import Fields, Reading, gather, truncated
from streamer.runtime.collector import collector_paused
from streamer.sources.base import Source
from streamer.units import KiB, MiB

from .decryption import decrypted
from .records import CRC32, SHA256, Header, Row, parse_header, parse_row

MAGIC = b"|TZR|"

_FILE_HEADER = struct.Struct("<5sI32s16xQQ")
_ENCRYPTED, _VERSIONED = 1, 2
_END_MARK_BYTES = 8
_HASHES: dict[int, tuple[str, Callable[[], Hasher]]] = {
    CRC32: ("CRC-32", Crc32),
    SHA256: ("SHA-256", hashlib.sha256),
}


def matches(head: bytes) -> bool:
    return head.startswith(MAGIC)


def read_index(source: Source, reading: Reading) -> Index:
    rows, encrypted = _read_rows(source, reading)
    unlock = encrypted and reading.key is not None
    # The index is all that a plain load needs, but only its own header vouches for the shape of
    # a meta tensor, and only a header can confirm that the file is encrypted.
    wanted = rows if reading.verify or unlock else [row for row in rows if _is_meta(row)]
    headers = _read_headers(source, reading, wanted or rows[:encrypted], encrypted)
    plain, starts = source, {row.name: row.offset for row in rows}
    if encrypted and any(row.nbytes for row in rows):
        if reading.key is not None:
            ciphers = [(row, cipher) for row in rows if (cipher := headers[row.name].cipher)]
            plain, moved = decrypted(reading.job, source, reading.key, ciphers)
            starts |= moved
        elif not reading.headers_only:
            raise OptionError(f"{source.name} is encrypted; give its passphrase or raw key as key")
    with collector_paused():
        entries = list(_entries(reading, rows, plain, starts))
        checks = [
            Checksum(plain, starts[row.name], starts[row.name] + row.nbytes, *hashing)
            for row in (rows if reading.verify else ())
            for hashing in _hashings(row, headers[row.name])
        ]
    unchecked = [e for e in entries if not headers[e.name].digests] if reading.verify else []
    index = Index(entries, [source], "tensorizer", {}, checks, unchecked, encrypted)
    swaps = {row.name: Change(swap=True) for row in rows if row.big_endian and row.nbytes}
    return with_changes(reading.job, index, swaps)


def _read_rows(source: Source, reading: Reading) -> tuple[list[Row], bool]:
    """The index in file order, and whether the tensors are encrypted."""
    if source.size < _FILE_HEADER.size:
        raise truncated(source, _FILE_HEADER.size)
    _, version, raw_flags, count, length = _FILE_HEADER.unpack(source.read(0, _FILE_HEADER.size))
    flags = int.from_bytes(raw_flags, "little")
    if not 1 <= version <= 5 or flags > (_ENCRYPTED | _VERSIONED):
        raise FormatError(
            f"{source.name} has tensorizer data version {version} with flags {flags:#x}, and "
            "versions 1 to 5 with flags up to 0x3 are known; fetch it again, or upgrade streamer"
        )
    if count > MAX_TENSORS:
        raise past_limit(source, "its tensor count", count, MAX_TENSORS)
    if length > MAX_TABLE_BYTES:
        raise past_limit(source, "its index's size", length, MAX_TABLE_BYTES)
    end = _FILE_HEADER.size + length
    if end > source.size:
        raise truncated(source, end)
    reading.job.guard.check_memory(source.name, length + count * PARSED_TENSOR_BYTES)
    try:
        try:  # Most of the index is padding, so the bytes at hand are usually enough.
            rows = _parse_rows(reading, source.head[:end], count, flags)
        except struct.error:
            rows = _parse_rows(reading, source.read(0, end), count, flags)
    except (ValueError, struct.error) as error:
        raise _bad(source, f"in its index, {error}") from None
    _require_exact_cover(source, rows, end)
    return rows, version == 3 or bool(flags & _ENCRYPTED)


def _parse_rows(reading: Reading, data: bytes, count: int, flags: int) -> list[Row]:
    fields = Fields(data, _FILE_HEADER.size)
    rows = []
    with collector_paused():
        for _ in range(count):
            reading.job.raise_if_cancelled()
            rows.append(parse_row(fields, bool(flags & _VERSIONED)))
    return sorted(rows, key=attrgetter("header"))


def _require_exact_cover(source: Source, rows: Sequence[Row], position: int) -> None:
    """Nothing hashes the index, so this is what notices a tensor that it has lost or moved."""
    names = set()
    for row in rows:
        if row.name in names:
            raise _bad(source, f"two tensors are named {quote(row.name)}")
        names.add(row.name)
        # A header holds a name, and 16 bytes for each cipher chunk of at least 1 KiB.
        longest = min(128 * KiB + row.nbytes // 64, 64 * MiB)
        if row.header != position or not 0 < row.offset - position <= longest:
            raise _bad(
                source, f"tensor {quote(row.name)} is not where byte {position} calls for it"
            )
        if row.nbytes not in (0, needed := _plain_bytes(row)):
            raise _bad(
                source, f"tensor {quote(row.name)} needs {needed} bytes and has {row.nbytes}"
            )
        position = row.offset + row.nbytes
    # A serializer that was never closed leaves no end mark, and tensorizer reads its files.
    if position != source.size < position + _END_MARK_BYTES:
        raise truncated(source, position + _END_MARK_BYTES)
    if (extra := source.size - position - _END_MARK_BYTES) > 0:
        raise _bad(source, f"{extra} extra bytes follow its last tensor")


def _read_headers(
    source: Source, reading: Reading, rows: Sequence[Row], encrypted: bool
) -> dict[str, Header]:
    spans = [(row.header, row.offset - row.header) for row in rows]
    headers = {}
    for row, data in zip(rows, gather(reading.job, source, spans), strict=True):
        reading.job.raise_if_cancelled()
        try:
            headers[row.name] = parse_header(data, row, encrypted)
        except (ValueError, struct.error) as error:
            kind = IntegrityError if reading.verify else FormatError
            cause = f"the header of tensor {quote(row.name)} is damaged ({error})"
            raise _bad(source, cause, kind) from None
    return headers


def _entries(
    reading: Reading, rows: Sequence[Row], plain: Source, starts: dict[str, int]
) -> Iterator[TensorEntry]:
    zeros = DecodedSource(reading.job, plain, (), sum(map(_plain_bytes, filter(_is_meta, rows))))
    position = 0
    for row in rows:
        if _is_meta(row):
            yield TensorEntry(row.name, row.dtype, row.shape, zeros, position, _plain_bytes(row))
            position += _plain_bytes(row)
        else:
            yield TensorEntry(row.name, row.dtype, row.shape, plain, starts[row.name], row.nbytes)


def _hashings(row: Row, header: Header) -> Iterator[tuple[str, Callable[[], Hasher], bytes, str]]:
    for kind, digest in header.digests.items():
        algorithm, make = _HASHES[kind]
        yield algorithm, partial(primed, make, header.hashed), digest, f"tensor {quote(row.name)}"


def _plain_bytes(row: Row) -> int:
    return math.prod(row.shape) * row.dtype.itemsize


def _is_meta(row: Row) -> bool:
    return not row.nbytes and 0 not in row.shape


def _bad(source: Source, cause: str, kind: type[StreamerError] = FormatError) -> StreamerError:
    return kind(f"{source.name} is not a valid tensorizer file: {cause}; fetch or save it again")
