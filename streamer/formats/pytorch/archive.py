"""A zip archive's members, and where their bytes lie, in few requests.

`zipfile` would spend a request on each member's local header, and accepts members that overlap.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from streamer.errors import FormatError, quote
from streamer.formats import foreign, parsing
from streamer.formats.decoded import DecodedSource, Frame
from streamer.formats.parsing import MAX_TENSORS, Cursor, read_spans, require_limit, take
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import PAGE, KiB, MiB, align

from .tree import invalid

MAGIC = b"PK\3\4"
IN_ZIP64 = 0xFFFFFFFF  # Stands for a number that is in the zip64 field.

_END = struct.Struct("<4s6xHIIH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_ENCRYPTED, _DESCRIPTOR = 1, 8
_STORED, _DEFLATED = 0, 8
_TORCH_ALIGNMENT = 64
_MEMBER_BYTES = 1000  # Its record, its name and its checksum.
_MAX_INFLATION = 1032  # The most that deflate can do.


@dataclass(slots=True)
class ZipMember:
    name: bytes
    flags: int
    method: int
    crc: int
    stored: int
    size: int
    header: int
    source: Source
    start: int = 0
    """Where its plain bytes start in `source`, which inflates them if they are deflated."""


def read_members(job: Job, source: Source) -> tuple[bytes, dict[bytes, ZipMember]]:
    """The top folder of a checkpoint, and its members by their names."""
    # Reaching the end of a sequential source is costly, so take enough for any likely directory.
    start = max(0, source.size - (16 * MiB if source.sequential else 128 * KiB))
    tail = source.read(start, source.size - start)
    try:
        count, length, offset = _parse_end(source, tail, start)
        job.claim_memory(source.name, length + count * _MEMBER_BYTES)
        table = source.read(offset, min(length, start - offset)) if offset < start else b""
        table += tail[max(0, offset - start) : max(0, offset + length - start)]
        members = sorted(_parse_members(job, source, table, count), key=attrgetter("header"))
    except struct.error:
        raise invalid(source, "its zip directory is damaged") from None
    folder = _checkpoint_folder(source, [member.name for member in members])
    ends = [*(member.header for member in members[1:]), offset][: len(members)]
    for member, end in zip(members, ends, strict=True):
        _require_readable(member)
        if _after_name(member) + member.stored > end:
            raise _invalid(member, "overlaps the next")
    if not _infer_starts(source, members, ends):
        _read_starts(job, source, members, ends)
    _inflate_on_reading(job, source, [it for it in members if it.method == _DEFLATED and it.size])
    if len(by_name := {member.name: member for member in members}) < len(members):
        raise invalid(source, "two of its records have one name")
    return folder, by_name


def _checkpoint_folder(source: Source, names: Sequence[bytes]) -> bytes:
    """The top folder that holds the pickle. For any other zip, raises an error that names it."""
    pickles = [name for name in names if name.endswith(b"/data.pkl") and name.count(b"/") == 1]
    folder = pickles[0].removesuffix(b"data.pkl") if len(pickles) == 1 else None
    if folder is None or folder + b"constants.pkl" in names:
        raise FormatError(f"{source.name} is {foreign.identify_zip(names)}")
    return folder


def _parse_end(source: Source, tail: bytes, start: int) -> tuple[int, int, int]:
    """The directory's number of members, length and offset."""
    at = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
    if at < 0:
        raise invalid(source, f"it is truncated: its {source.size} bytes end in no zip directory")
    _, count, length, offset, comment = _END.unpack_from(tail, at)
    if extra := len(tail) - at - _END.size - comment:
        raise invalid(source, f"{extra} extra bytes follow it" if extra > 0 else "it is truncated")
    if at >= _LOCATOR.size and tail.startswith(b"PK\6\7", at - _LOCATOR.size):
        at = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)[1] - start
        if not 0 <= at < len(tail) or not tail.startswith(b"PK\6\6", at):
            raise struct.error
        _, count, length, offset = _END64.unpack_from(tail, at)
    if count > MAX_TENSORS + 64:  # A few members are not storages.
        require_limit(source, "its tensor count", count, MAX_TENSORS)
    require_limit(source, "its zip directory's size", length, parsing.MAX_TABLE_BYTES)
    if offset + length != start + at:
        raise struct.error
    return count, length, offset


def _parse_members(job: Job, source: Source, table: bytes, count: int) -> list[ZipMember]:
    members, position = [], 0
    for _ in range(count):
        job.raise_if_cancelled()
        magic, flags, method, crc, stored, size, named, extra, comment, header = (
            _CENTRAL.unpack_from(table, position)
        )
        if magic != b"PK\1\2":
            raise struct.error
        position += _CENTRAL.size + named
        name = table[position - named : position]
        if IN_ZIP64 in (size, stored, header):
            fields = Cursor(table[position : position + extra])
            while fields.number(2) != 1:  # Find the zip64 field.
                fields.sized(2)
            wide, narrow = Cursor(fields.sized(2)), (size, stored, header)
            size, stored, header = (wide.number(8) if n == IN_ZIP64 else n for n in narrow)
        position += extra + comment
        members.append(ZipMember(name, flags, method, crc, stored, size, header, source))
    if position != len(table):
        raise struct.error
    return members


def _require_readable(member: ZipMember) -> None:
    source, size, stored = member.source, member.size, member.stored
    if member.flags & _ENCRYPTED or member.method not in (_STORED, _DEFLATED):
        raise FormatError(
            f"{source.name} was zipped again with a password or an unusual compression, so "
            f"{quote(member.name)} is neither stored nor deflated; unpack it, and use `zip -0r`"
        )
    if member.method == _STORED and size != stored:
        raise _invalid(member, f"has two sizes, {size} and {stored}")
    if size > (most := stored * _MAX_INFLATION):
        require_limit(source, f"the inflated size of {quote(member.name)}", size, most)


def _infer_starts(source: Source, members: Sequence[ZipMember], ends: Sequence[int]) -> bool:
    """Set the members' starts from the directory. Returns whether that leaves no doubt.

    Only local headers state their own lengths. But a member with no room to spare starts right
    after its name. And torch's padding, or ours, is certain if, member after member, its rule
    accounts for every byte up to the next header. Any other tool's archive fails that test.
    """
    padded = members and source.head.startswith(b"FB", _after_name(members[0]))
    for member, end in zip(members, ends, strict=True):
        start, descriptor = _after_name(member), 0
        # torch follows each member that has bytes with a descriptor, and `save` writes none.
        if padded and members[0].flags & _DESCRIPTOR:
            wide = 16 * (member.size >= IN_ZIP64) + 8 * (member.header >= IN_ZIP64)
            start = align(start + (wide and 4 + wide) + 4, _TORCH_ALIGNMENT)
        elif padded:
            start = saved_start(member.header, member.name, member.size)
        if padded and member.flags & _DESCRIPTOR:
            descriptor = 24 if max(member.size, member.header) >= IN_ZIP64 else 16
        if start + member.stored + descriptor != end:
            return False
        member.start = start
    return True


def saved_start(header: int, name: bytes, nbytes: int) -> int:
    """Where `save` starts a member. Direct I/O and GPUDirect Storage want large ones on a page."""
    extra = 20 * (nbytes >= IN_ZIP64) + 4  # The zip64 field, and the start of the padding field.
    alignment = PAGE if nbytes >= MiB else _TORCH_ALIGNMENT
    return align(header + _LOCAL.size + len(name) + extra, alignment)


def _after_name(member: ZipMember) -> int:
    return member.header + _LOCAL.size + len(member.name)


def _read_starts(job: Job, source: Source, members: list[ZipMember], ends: list[int]) -> None:
    spans = [(member.header, _LOCAL.size + len(member.name)) for member in members]
    for member, end, local in zip(members, ends, read_spans(job, source, spans), strict=True):
        magic, named, extra = _LOCAL.unpack_from(local)
        member.start = member.header + _LOCAL.size + named + extra
        if (magic, named, local[_LOCAL.size :]) != (MAGIC, len(member.name), member.name):
            raise _invalid(member, "is not where its directory says")
        if member.start + member.stored > end:
            raise _invalid(member, "overlaps the next")


def _inflate_on_reading(job: Job, source: Source, members: Sequence[ZipMember]) -> None:
    """A member inflates only from its start, so neighbours make one sequential source."""
    first = 0
    for member in members:
        if member is members[0] or not (source.sequential or member.start - first < 4 * MiB):
            frames: list[Frame] = []
            plain, first = DecodedSource(job, source, frames, 0), member.start
            plain.sequential = True
        decode = partial(_inflate, member)
        frames.append(Frame(plain.size, member.size, member.start, member.stored, decode))
        member.source, member.start = plain, plain.size
        plain.size += member.size


def _inflate(member: ZipMember, reader: Reader) -> Iterator[bytes]:
    """Yields the last bytes only once the stream has ended as declared."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    unread, due, last = member.stored, member.size, b""
    try:
        while not inflater.eof and due >= 0:
            data: bytes | bytearray = inflater.unconsumed_tail
            if not data:
                data = take(reader, min(unread, 256 * KiB))
                unread -= len(data)
            plain = inflater.decompress(data, MiB)
            if not plain and not data:
                break
            due -= len(plain)
            if due > 0:
                yield plain
            else:
                last += plain
    except zlib.error:
        due = -1
    if due or unread or not inflater.eof:
        raise _invalid(member, f"does not inflate to {member.size} bytes")
    yield last


def _invalid(member: ZipMember, cause: str) -> FormatError:
    return invalid(member.source, f"its record {quote(member.name)} {cause}")
