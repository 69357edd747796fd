"""A version's manifest: a JSON header, then its patches, its blocks' digests and its tensors.

The tensors lie in one run of bytes, which is cut into blocks. A tensor keeps its offset from
version to version, and no offset is used again. So a delta is patches to blocks, whatever the
number of tensors, and the deltas of a chain apply to one block after another.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import zstandard

from streamer.dtypes import DTYPES, DType
from streamer.errors import IntegrityError, quote
from streamer.formats.parsing import MAX_TABLE_BYTES, MAX_TENSORS, is_shape, stays_inside
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import KiB, MiB

from .head import FORMAT_VERSION, MALFORMED, damaged, number, parse_fields, require, token
from .patches import WIDTHS, Kind, digest, inflate

MANIFEST = "manifest"
DIGEST_BYTES = 16
MAX_CHAIN = 1000
MAX_BLOCKS = 1 << 24
MAX_FILES, MAX_FILES_BYTES = 1000, 256 * MiB
PATCH = np.dtype(
    {
        "names": ["block", "kind", "width", "part", "offset", "size"],
        "formats": ["<u4", "u1", "u1", "<u2", "<u8", "<u4"],
    }
)

_MAGIC = b"\x89STRVER\n"
_PREFIX_BYTES = len(_MAGIC) + 4 + DIGEST_BYTES
_MAX_HEADER_BYTES = 4 * MiB
_PATCHES, _DIGESTS, _TENSORS = range(3)


class Stored(NamedTuple):
    """A tensor in the run of bytes."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    since: int
    """The version that gave it this offset. Its bytes were zeros before."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Layout = Mapping[str, Stored]
"""A name that is tied to an earlier one maps to that one's record."""


@dataclass(frozen=True, kw_only=True)
class Header:
    channel: str
    version: int
    full: int
    """The newest full version up to this one."""
    start: int
    """The newest version up to this one that has no delta. Other deltas are against version - 1."""
    block_bytes: int
    blocks: int
    nbytes: int
    """Of its tensors."""
    delta_total: int
    """The bytes of all the deltas since `start`."""
    parts: Sequence[int]
    """The size of each file of its delta."""
    shards: Sequence[str]
    files: Mapping[str, tuple[int, str]]
    """The size and the digest of each small file, which lies in the folder of `full`."""


def part_name(number: int) -> str:
    return f"delta-{number + 1:05}"


def encode_manifest(
    header: Header, patches: Sequence[tuple[int, ...]], digests: bytes, layout: Layout
) -> bytes:
    rows = [
        (name, it.dtype.name, *it[2:]) if name == it.name else (name, it.name)
        for name, it in layout.items()
    ]
    # A stable sort, since the patches to one block apply in order.
    table = np.array(sorted(patches, key=lambda patch: patch[0]), PATCH)
    plain = table.tobytes(), digests, json.dumps(rows, separators=(",", ":")).encode()
    sections = [zstandard.compress(it, 1) for it in plain]
    fields = {"format_version": FORMAT_VERSION, **asdict(header)}
    fields["sections"] = [(len(it), digest(it).hex()) for it in sections]
    text = json.dumps(fields).encode()
    return b"".join([_MAGIC, len(text).to_bytes(4, "little"), digest(text), text, *sections])


class Manifest:
    """Making one reads the header. Each section is read, and validated, when it is asked for."""

    def __init__(self, job: Job, source: Source) -> None:
        self._job, self.source = job, source
        try:
            prefix = source.read(0, _PREFIX_BYTES)
            require(prefix.startswith(_MAGIC), "it is no manifest")
            length = number(int.from_bytes(prefix[8:12], "little"), 0, _MAX_HEADER_BYTES)
            self.digest = prefix[12:]
            """It covers every byte of the version."""
            fields = parse_fields(source.name, checked(source, _PREFIX_BYTES, length, self.digest))
            self.header = _header(fields)
            self.size, self._sections = _PREFIX_BYTES + length, list[tuple[int, int, bytes]]()
            for section in (_PATCHES, _DIGESTS, _TENSORS):
                size, expected = fields["sections"][section]
                size = number(size, 0, 2 * MAX_TABLE_BYTES)
                self._sections.append((self.size, size, bytes.fromhex(expected)))
                self.size += size
        except MALFORMED as error:
            raise damaged(source.name, error) from None

    def patches(self) -> npt.NDArray[Any]:
        header = self.header
        try:
            table = np.frombuffer(self._section(_PATCHES, MAX_BLOCKS * PATCH.itemsize, 2), PATCH)
            block, kind, width, part, offset, size = (table[name] for name in PATCH.names or ())
            room = np.array(header.parts, np.uint64)[part]
            valid = (block < header.blocks) & (kind <= max(Kind)) & np.isin(width, WIDTHS)
            valid &= (size > 0) & (size <= header.block_bytes)
            valid &= (offset <= room) & (offset + size <= room)
            require(valid.all() and (block[:-1] <= block[1:]).all(), "a patch is out of bounds")
        except MALFORMED as error:
            raise damaged(self.source.name, error) from None
        return table

    def contents(self) -> tuple[Layout, bytes]:
        """The tensors, and the blocks' digests."""
        header = self.header
        try:
            digests = self._section(_DIGESTS, header.blocks * DIGEST_BYTES, 1)
            require(len(digests) == header.blocks * DIGEST_BYTES, "a block has no digest")
            text = self._section(_TENSORS, MAX_TABLE_BYTES, 30)  # What parsing JSON can take.
            require(text.count(b"[") <= 3 * MAX_TENSORS, "it has too many tensors")
            return _layout(json.loads(text), header), digests
        except MALFORMED as error:
            raise damaged(self.source.name, error) from None

    def _section(self, section: int, limit: int, growth: int) -> bytes:
        self._job.claim_memory(self.source.name, self._sections[section][1])
        frame = checked(self.source, *self._sections[section])
        try:
            size = number(zstandard.frame_content_size(frame), 0, limit)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
        self._job.claim_memory(self.source.name, growth * size)
        return inflate(frame, limit)


def checked(source: Source, offset: int, nbytes: int, expected: bytes) -> bytes:
    data = bytes(source.read(offset, nbytes))
    if digest(data) != expected:
        raise IntegrityError(
            f"{source.name} fails its XXH3-128 check; restore it, or publish again",
            source=source.name,
        )
    return data


def _header(fields: Any) -> Header:
    version = number(fields["version"], 1)
    start, block_bytes = number(fields["start"], 1, version), number(fields["block_bytes"])
    require(block_bytes in [KiB << n for n in range(15)], "its blocks have no usable size")
    listed = fields["files"].items()
    files = {path: (number(size), bytes.fromhex(it).hex()) for path, (size, it) in listed}
    require(all(map(stays_inside, [*files, *fields["shards"]])), "a file lies outside its folder")
    number(len(files), 0, MAX_FILES)
    number(sum(size for size, _ in files.values()), 0, MAX_FILES_BYTES)
    number(len(fields["parts"]) + len(fields["shards"]), 0, 1 << 16)
    return Header(
        channel=token(fields["channel"]),
        version=version,
        full=number(fields["full"], max(start, version - MAX_CHAIN), version),
        start=start,
        block_bytes=block_bytes,
        blocks=number(fields["blocks"], 0, MAX_BLOCKS),
        nbytes=number(fields["nbytes"]),
        delta_total=number(fields["delta_total"]),
        parts=[number(size) for size in fields["parts"]],
        shards=list(fields["shards"]),
        files=files,
    )


def _layout(rows: Any, header: Header) -> Layout:
    layout: dict[str, Stored] = {}
    spans = []
    number(len(rows), 0, MAX_TENSORS)
    for name, *row in rows:
        name.encode()  # Only a string without lone surrogates passes.
        if len(row) == 1:
            layout[name] = layout[row[0]]
            continue
        dtype, shape, offset, since = row
        if not is_shape(shape):
            raise ValueError(f"{quote(name)} has no valid shape")
        since = number(since, 1, header.version)
        it = layout[name] = Stored(name, DTYPES[dtype], tuple(shape), number(offset), since)
        spans.append((offset, offset + it.nbytes))
    require(len(layout) == len(rows), "two tensors have one name")
    end = 0
    for start, stop in sorted(spans):
        require(start >= end, "two tensors overlap")
        end = stop
    require(end <= header.blocks * header.block_bytes, "a tensor lies past the last block")
    return layout
