"""Pure: the framing of a zip64 archive whose entries are stored, each at an aligned offset."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from streamer.units import align

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_EXTRA = struct.Struct("<2sH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4sHHHHIIH")
_SEE_ZIP64 = 0xFFFFFFFF
_VERSION = 45
_STORED = (0, 0, 0, 0x21)  # No flags, no compression, and 1980-01-01 so that saves repeat exactly.


class ZipEntry(NamedTuple):
    name: bytes
    header_offset: int
    offset: int
    nbytes: int


def place(name: str, nbytes: int, position: int, alignment: int) -> ZipEntry:
    least = _LOCAL.size + len(name) + len(_zip64(nbytes, nbytes)) + _EXTRA.size
    return ZipEntry(name.encode(), position, align(position + least, alignment), nbytes)


def local_header(entry: ZipEntry, crc: int) -> bytes:
    room = entry.offset - entry.header_offset - _LOCAL.size - len(entry.name)
    extra = _zip64(entry.nbytes, entry.nbytes)
    padding = room - len(extra) - _EXTRA.size
    extra += _EXTRA.pack(b"FB", padding) + bytes(padding)  # The field that torch pads with.
    size = min(entry.nbytes, _SEE_ZIP64)
    fixed = _LOCAL.pack(b"PK\3\4", _VERSION, *_STORED, crc, size, size, len(entry.name), room)
    return fixed + entry.name + extra


def directory(entries: Sequence[ZipEntry], crcs: Sequence[int]) -> bytes:
    """All that follows the last entry. Its length does not depend on the CRCs."""
    start = entries[-1].offset + entries[-1].nbytes
    listing = b"".join(map(_listed, entries, crcs))
    count, length = len(entries), len(listing)
    counts = (min(count, 0xFFFF),) * 2
    return (
        listing
        + _END64.pack(b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, length, start)
        + _LOCATOR.pack(b"PK\6\7", 0, start + length, 1)
        + _END.pack(b"PK\5\6", 0, 0, *counts, min(length, _SEE_ZIP64), min(start, _SEE_ZIP64), 0)
    )


def _listed(entry: ZipEntry, crc: int) -> bytes:
    extra = _zip64(entry.nbytes, entry.nbytes, entry.header_offset)
    size, offset = min(entry.nbytes, _SEE_ZIP64), min(entry.header_offset, _SEE_ZIP64)
    fields = (crc, size, size, len(entry.name), len(extra), 0, 0, 0, 0, offset)
    return _CENTRAL.pack(b"PK\1\2", _VERSION, _VERSION, *_STORED, *fields) + entry.name + extra


def _zip64(*values: int) -> bytes:
    """The extra field for those of the values that 32 bits cannot hold."""
    wide = b"".join(value.to_bytes(8, "little") for value in values if value >= _SEE_ZIP64)
    return _EXTRA.pack(b"\1\0", len(wide)) + wide if wide else b""
