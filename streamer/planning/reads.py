"""Pure: turning blocks into large reads, each with its destinations.

A read is one request. It streams through chunks, each of which fits one pool buffer. A chunk's
ops lie end to end in the file.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from streamer.devices import Device
from streamer.dtypes import Cast
from streamer.formats.columns import fields_of
from streamer.formats.index import Checksum
from streamer.sources.base import Source
from streamer.units import KiB

from .blocks import Block

NOWHERE = -1
OP_ALIGNMENT = 16  # In a pool buffer, so that the bytes of an op can be viewed as any dtype.
_LONGEST_GAP = 4 * KiB  # Framing between two tensors is read rather than spend a request.
# For a GPU, each chunk also costs a copy and an event, which take longer than reading this much.
_LONGEST_GAP_FOR_GPU = 256 * KiB
_OFFSET = attrgetter("offset")


class CopyOp(NamedTuple):
    """Bytes of a file that go to one place in one block, or `NOWHERE`."""

    offset: int
    nbytes: int
    block: int = NOWHERE
    start: int = 0
    """Where it goes in that block."""
    cast: Cast | None = None

    @property
    def size(self) -> int:
        """The room that it takes in its block."""
        if self.cast is None:
            return self.nbytes
        return self.nbytes // self.cast[0].itemsize * self.cast[1].itemsize


_new_op = partial(tuple.__new__, CopyOp)  # Three times as fast as its own constructor.


class ChecksumRange(NamedTuple):
    """The bytes of a checksum that one chunk hashes."""

    check: Checksum
    start: int
    stop: int


@dataclass(slots=True)
class Chunk:
    """A range of a file that fits one pool buffer."""

    offset: int
    nbytes: int
    ops: list[CopyOp]
    places: list[int]
    """Where each op goes in a pool buffer."""
    filled: dict[int, int]
    """How many of its bytes go to each block, by the block's number."""
    device: Device | None = None
    staged: bool = False
    """It passes through a pool buffer, rather than going straight to its blocks."""
    checksums: Sequence[ChecksumRange] = ()


@dataclass(slots=True)
class RangeRead:
    """One request to a source."""

    source: Source
    offset: int
    nbytes: int
    chunks: list[Chunk]


def stays_on_gpu(source: Source, chunk: Chunk) -> bool:
    """Whether a chunk is copied straight from a source's GPU memory, and so takes no buffer."""
    return source.gpu is not None and chunk.device is not None and not chunk.device.is_host


def plan_reads(
    blocks: Mapping[int, Block], checks: Sequence[Checksum], read_bytes: int, chunk_bytes: int
) -> list[RangeRead]:
    """Reads for these blocks, which are given by their numbers, in their order.

    `chunk_bytes` is a multiple of `OP_ALIGNMENT`.
    """
    ops, checks_of = _ops_by_source(blocks), _checks_by_source(checks)
    gap = _LONGEST_GAP
    if not all(block.device.is_host for block in blocks.values()):
        gap = max(gap, min(_LONGEST_GAP_FOR_GPU, chunk_bytes // 4))
    reads: list[RangeRead] = []
    for source in dict.fromkeys([*ops, *checks_of]):
        due = _checks_due(checks_of[source], ops[source])
        longest_gap = source.size if source.sequential else gap
        chunks = _chunks(_with_gaps(ops[source], due, longest_gap), blocks, chunk_bytes)
        if due:
            _assign_checksums(due, chunks)
        # A checksum takes its chunks in order, so a long read would hold up its successors.
        longest_read = chunk_bytes if due else read_bytes
        reads += _reads(source, chunks, source.size if source.sequential else longest_read)
    return reads


def force_checks(checks: Sequence[Checksum], mapped: Sequence[Block]) -> list[Checksum]:
    """Set `always` on the checks that cover a mapped byte, since no read passes over it."""
    ops: defaultdict[Source, list[CopyOp]] = defaultdict(list)
    for block in mapped:
        for slot in block.slots:
            if slot.nbytes:
                ops[slot.entry.source].append(CopyOp(slot.entry.offset, slot.nbytes))
    due = {
        id(check)
        for source, own in _checks_by_source(checks).items()
        for check in _checks_due(own, sorted(ops[source], key=_OFFSET))
    }
    return [check._replace(always=True) if id(check) in due else check for check in checks]


def _checks_by_source(checks: Sequence[Checksum]) -> defaultdict[Source, list[Checksum]]:
    checks_of: defaultdict[Source, list[Checksum]] = defaultdict(list)
    for check in sorted(checks, key=lambda check: check.start):
        checks_of[check.source].append(check)
    return checks_of


def _ops_by_source(blocks: Mapping[int, Block]) -> defaultdict[Source, list[CopyOp]]:
    """One op for each run of storages that lie end to end in both the file and the block."""
    ops: defaultdict[Source, list[CopyOp]] = defaultdict(list)
    for number, block in blocks.items():
        run: list[CopyOp] = []
        offset = nbytes = first = end = 0
        cast = source = None
        entries, *slots = block.slots.columns
        stored = fields_of(entries, "source", "offset", "nbytes", "dtype")
        for (file, at, length, old), dtype, start, size in zip(stored, *slots, strict=True):
            if not size or start < end:  # Empty, or a storage that is placed already.
                continue
            wanted = None if dtype is old else (old, dtype)
            if not (start == end and at == offset + nbytes and file is source and wanted == cast):
                if nbytes:
                    run.append(_new_op((offset, nbytes, number, first, cast)))
                source, offset, nbytes, first, cast = file, at, 0, start, wanted
                run = ops[source]
            nbytes += length
            end = start + size
        if nbytes:
            run.append(_new_op((offset, nbytes, number, first, cast)))
    return ops


def _checks_due(checks: list[Checksum], ops: list[CopyOp]) -> list[Checksum]:
    """Those that cover a wanted byte. Both lists are sorted."""
    due = []
    ahead = iter(ops)
    op = next(ahead, None)
    for check in checks:
        while op is not None and op.offset + op.nbytes <= check.start:
            op = next(ahead, None)
        touched = op is not None and op.offset < check.stop
        if check.start < check.stop and (touched or check.always):
            due.append(check)
    return due


def _with_gaps(ops: list[CopyOp], checks: list[Checksum], longest_gap: int) -> Iterator[CopyOp]:
    """Add the bytes that are read only to be hashed, or to keep a read going."""
    position = None
    spans = sorted([*ops, *(CopyOp(c.start, c.stop - c.start) for c in checks)], key=_OFFSET)
    hashed_to = 0
    for op in spans:
        if position is not None:
            stop = min(hashed_to, op.offset)
            if op.offset - max(stop, position) <= longest_gap:
                stop = op.offset
            if stop > position:
                yield CopyOp(position, stop - position)
        position = max(position or 0, op.offset)
        if op.block == NOWHERE:
            hashed_to = max(hashed_to, op.offset + op.nbytes)
        else:
            yield op
            position = max(position, op.offset + op.nbytes)
    if position is not None and hashed_to > position:
        yield CopyOp(position, hashed_to - position)


def _chunks(ops: Iterator[CopyOp], blocks: Mapping[int, Block], chunk_bytes: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    chunk = Chunk(NOWHERE, 0, [], [], {})
    used = chunk_bytes
    for offset, left, block, start, cast in ops:
        device = None if block == NOWHERE else blocks[block].device
        staged = device is not None and (cast is not None or not device.is_host)
        if offset != chunk.offset + chunk.nbytes or (
            device is not None and chunk.device not in (None, device)
        ):
            used = chunk_bytes
        while left:
            if used == chunk_bytes:
                chunks.append(chunk := Chunk(offset, 0, [], [], {}))
                used = 0
            nbytes = left if left < chunk_bytes - used else chunk_bytes - used
            op = _new_op((offset, nbytes, block, start, cast))
            chunk.ops.append(op)
            chunk.places.append(used)
            chunk.nbytes += nbytes
            used += nbytes + -nbytes % OP_ALIGNMENT
            offset, left = offset + nbytes, left - nbytes
            start += nbytes if cast is None else op.size
            if device is not None:
                chunk.device = device
                chunk.staged |= staged
                chunk.filled[block] = chunk.filled.get(block, 0) + nbytes
    return chunks


def _assign_checksums(checks: list[Checksum], chunks: list[Chunk]) -> None:
    """Give each byte of each check to exactly one chunk, even where chunks overlap."""
    ahead = checks[::-1]
    running: list[Checksum] = []
    hashed_to = 0
    for chunk in chunks:
        stop = chunk.offset + chunk.nbytes
        if stop <= hashed_to:
            continue
        while ahead and ahead[-1].start < stop:
            running.append(ahead.pop())
        chunk.checksums = [
            ChecksumRange(c, max(c.start, hashed_to), min(c.stop, stop)) for c in running
        ]
        running = [check for check in running if check.stop > stop]
        hashed_to = stop


def _reads(source: Source, chunks: list[Chunk], read_bytes: int) -> list[RangeRead]:
    reads: list[RangeRead] = []
    for chunk in chunks:
        last = reads[-1] if reads else None
        if (
            last is not None
            and last.offset + last.nbytes == chunk.offset
            and last.nbytes + chunk.nbytes <= read_bytes
        ):
            last.chunks.append(chunk)
            last.nbytes += chunk.nbytes
        else:
            reads.append(RangeRead(source, chunk.offset, chunk.nbytes, [chunk]))
    return reads
