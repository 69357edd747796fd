"""Listing a tar archive from its headers alone.

`tarfile` takes a damaged header for the end of the archive, which would hide files and whiteouts,
and it reads an extended header of any size.
"""

import re
import struct
import threading
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from streamer.errors import FormatError, quote
from streamer.units import MiB, align

from .manifest import past_limit

BLOCK = 512
MAX_ENTRIES = 500_000
MAX_HEADER_BYTES = 64 * MiB  # For all names and extended headers together.
MAX_EXTENDED_BYTES = MiB
MAX_PATH_BYTES = 4096
# gzip cannot pack more than 1032 bytes into one. zstd can, but trained weights never allow it.
MAX_RATIO = 1100
MAX_BEYOND_RATIO = 256 * MiB

_MOST_EXTENSIONS = 8
_RECORD_BYTES = 16  # What a record counts for at least, since it takes time however short it is.
_ENTRY_BYTES = 700  # The memory that an entry takes, as a member and in the tree.
_CLAIMED_AT_ONCE = 4096
_HEADER = struct.Struct("100s24x12s12x8sc100s6s82x155s12x")
_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")
_RECORD = re.compile(rb"([0-9]{1,7}) ([^=\n]+)=")
_KEYS = (b"path", b"linkpath", b"size", b"GNU.sparse.name")

Read = Callable[[int, int], bytes]
"""Gives the bytes at an offset, or fewer at the end. Offsets never go back."""


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()
    SYMLINK = auto()
    HARD_LINK = auto()
    SPARSE = auto()
    OTHER = auto()


_KINDS = {
    **dict.fromkeys((b"0", b"\0", b"7"), Kind.FILE),
    b"1": Kind.HARD_LINK,
    b"2": Kind.SYMLINK,
    b"5": Kind.FOLDER,
    b"S": Kind.SPARSE,
}


class Member(NamedTuple):
    path: str
    kind: Kind
    offset: int = 0
    size: int = 0
    target: str = ""


class Limits:
    """What all the layers of one image may ask for together. Any thread may call it."""

    def __init__(self, name: str, claim_memory: Callable[[int], object] = lambda _: None) -> None:
        self._name, self._claim_memory = name, claim_memory
        self._entries = self._nbytes = self._claimed = self._beyond_ratio = 0
        self._lock = threading.Lock()

    def count(self, entries: int, nbytes: int) -> None:
        with self._lock:
            self._entries += entries
            self._nbytes += nbytes
            if self._entries > MAX_ENTRIES:
                raise past_limit(self._name, "the number of its files and folders", MAX_ENTRIES)
            if self._nbytes > MAX_HEADER_BYTES:
                raise past_limit(self._name, "the size of its tar headers", MAX_HEADER_BYTES)
            needed = self._entries * _ENTRY_BYTES + 2 * self._nbytes
            if needed > self._claimed + _CLAIMED_AT_ONCE * _ENTRY_BYTES:
                self._claim_memory(needed - self._claimed)
                self._claimed = needed

    def count_beyond_ratio(self, nbytes: int) -> None:
        with self._lock:
            self._beyond_ratio += nbytes
            if self._beyond_ratio > MAX_BEYOND_RATIO:
                raise past_limit(self._name, "the ratio of a layer's compression", MAX_RATIO)


def is_tar(head: bytes) -> bool:
    return len(head) >= BLOCK and (not any(head[:BLOCK]) or _has_its_checksum(head[:BLOCK]))


def list_members(name: str, read: Read, end: float, limits: Limits) -> Iterator[Member]:
    """No member lies beyond `end`. Between two members, the caller may read the first's bytes."""
    position, extended, extensions = 0, dict[bytes, bytes](), 0
    while any(block := read(position, BLOCK)):
        if len(block) < BLOCK or not _has_its_checksum(block):
            raise damaged(name, f"it has no tar header at byte {position}")
        path, digits, _, flag, target, magic, prefix = _HEADER.unpack(block)
        size = _number(digits)
        is_extension = flag in b"xXgLK"
        if not is_extension and b"size" in extended:
            size = int(it) if re.fullmatch(b"[0-9]{1,19}", it := extended[b"size"]) else None
        if size is None:
            raise damaged(name, f"the header at byte {position} has no valid size")
        position += BLOCK
        if is_extension:
            if size > MAX_EXTENDED_BYTES:
                raise past_limit(name, "the size of an extended header", MAX_EXTENDED_BYTES)
            if (extensions := extensions + 1) > _MOST_EXTENSIONS:
                raise past_limit(name, "the number of a file's headers", _MOST_EXTENSIONS)
            limits.count(0, size)
            if len(data := read(position, size)) < size:
                raise damaged(name, "it ends within a header")
            if flag in b"LK":
                extended[b"path" if flag == b"L" else b"linkpath"] = _text(data)
            elif flag != b"g":  # Container runtimes ignore global headers too.
                extended |= _pax_records(name, data, limits)
            position += align(size, BLOCK)
            continue
        prefix = _text(prefix) if magic == b"ustar\0" else b""
        path = extended.get(b"path") or (prefix and prefix + b"/") + _text(path)
        path = extended.get(b"GNU.sparse.name") or path
        target = extended.get(b"linkpath") or _text(target)
        if max(len(path), len(target)) > MAX_PATH_BYTES:
            raise past_limit(name, "the length of a path", MAX_PATH_BYTES)
        limits.count(1, len(path) + len(target))
        kind = Kind.SPARSE if b"sparse" in extended else _KINDS.get(flag, Kind.OTHER)
        kind = Kind.FOLDER if kind is Kind.FILE and path.endswith(b"/") else kind
        size = 0 if flag in b"123456" else size
        has_more_holes = flag == b"S" and block[482]
        while has_more_holes:
            limits.count(0, BLOCK)
            has_more_holes, position = any(read(position, BLOCK)[504:505]), position + BLOCK
        member = Member(_decoded(path), kind, position, size, _decoded(target))
        if position + size > end:
            raise damaged(name, f"{quote(member.path)} ends at byte {position + size} of {end}")
        yield member
        position, extended, extensions = position + align(size, BLOCK), {}, 0
    if extended:
        raise damaged(name, "it ends within a header")
    if any(read(position + BLOCK, BLOCK)):
        raise damaged(name, f"it goes on after an empty header at byte {position}")


def damaged(name: str, fault: str) -> FormatError:
    return FormatError(f"{name} is damaged: {fault}; push it again")


def _has_its_checksum(block: bytes) -> bool:
    field = block[148:156]
    return _number(field) == sum(block) - sum(field) + 8 * ord(" ")


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:  # GNU's base 256, for 8 GiB and more.
        return int.from_bytes(field[1:], "big")
    match = _OCTAL.fullmatch(field)
    return int(match[1] or b"0", 8) if match else None


def _pax_records(name: str, data: bytes, limits: Limits) -> dict[bytes, bytes]:
    records, position, count = {}, 0, 0
    while position < len(data) and data[position]:
        match = _RECORD.match(data, position)
        stop = position + int(match[1]) if match else 0
        if not match or stop <= match.end() or data[stop - 1 : stop] != b"\n":
            raise damaged(name, "an extended header cannot be read")
        if match[2] in _KEYS:
            records[match[2]] = data[match.end() : stop - 1]
        if match[2].startswith(b"GNU.sparse."):
            records[b"sparse"] = b""
        position, count = stop, count + 1
    limits.count(0, max(0, count * _RECORD_BYTES - len(data)))
    return records


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _decoded(path: bytes) -> str:
    return path.decode(errors="surrogateescape")
