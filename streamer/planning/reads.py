"""Pure: turning blocks into large reads, each with its destinations.

A read is one request. It streams through steps, each of which fits one pool buffer. A step's
parts lie end to end in the file.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import torch

from streamer.devices import Device
from streamer.formats.index import Checksum
from streamer.sources.base import Source
from streamer.units import KiB, align

from .blocks import Block

NOWHERE = -1
PART_ALIGNMENT = 16  # In a pool buffer, so that a part can be viewed as any dtype.
_LONGEST_GAP = 4 * KiB  # Framing between two tensors is read rather than spend a request.
# For a GPU, each step also costs a copy and an event, which take longer than reading this much.
_LONGEST_GAP_FOR_GPU = 256 * KiB
_OFFSET = attrgetter("offset")


class Part(NamedTuple):
    offset: int
    nbytes: int
    block: int = NOWHERE
    start: int = 0
    """Where it goes in that block."""
    cast: tuple[torch.dtype, torch.dtype] | None = None

    @property
    def size(self) -> int:
        """The room that it takes in its block."""
        if self.cast is None:
            return self.nbytes
        return self.nbytes // self.cast[0].itemsize * self.cast[1].itemsize


class Share(NamedTuple):
    """The bytes of a checksum that one step hashes."""

    check: Checksum
    start: int
    stop: int


@dataclass(slots=True)
class Step:
    offset: int
    nbytes: int
    parts: list[Part]
    places: list[int]
    """Where each part goes in a pool buffer."""
    blocks: list[int]
    device: Device | None = None
    staged: bool = False
    """It passes through a pool buffer, rather than going straight to its blocks."""
    shares: Sequence[Share] = ()
    wanted_bytes: int = 0
    """Those that go to a block."""


@dataclass(slots=True)
class Read:
    source: Source
    offset: int
    nbytes: int
    steps: list[Step]


def needs_staging(blocks: Sequence[Block]) -> bool:
    return any(
        not block.device.is_host or any(slot.dtype != slot.entry.dtype for slot in block.slots)
        for block in blocks
    )


def plan_reads(
    blocks: Sequence[Block], checks: Sequence[Checksum], read_bytes: int, step_bytes: int
) -> list[Read]:
    """Reads in block order. `step_bytes` is a multiple of `PART_ALIGNMENT`."""
    parts = _parts_by_source(blocks)
    checks_of: defaultdict[Source, list[Checksum]] = defaultdict(list)
    for check in sorted(checks, key=lambda check: check.start):
        checks_of[check.source].append(check)
    gap = _LONGEST_GAP
    if not all(block.device.is_host for block in blocks):
        gap = max(gap, min(_LONGEST_GAP_FOR_GPU, step_bytes // 4))
    reads: list[Read] = []
    for source in dict.fromkeys([*parts, *checks_of]):
        due = _checks_due(checks_of[source], parts[source])
        longest_gap = source.size if source.sequential else gap
        steps = _steps(_with_gaps(parts[source], due, longest_gap), blocks, step_bytes)
        if due:
            _share_out(due, steps)
        # A checksum takes its steps in order, so a long read would hold up its successors.
        longest_read = step_bytes if due else read_bytes
        reads += _reads(source, steps, source.size if source.sequential else longest_read)
    return reads


def _parts_by_source(blocks: Sequence[Block]) -> defaultdict[Source, list[Part]]:
    """One part for each run of storages that lie end to end in both the file and the block."""
    parts: defaultdict[Source, list[Part]] = defaultdict(list)
    for number, block in enumerate(blocks):
        run: list[Part] = []
        offset = nbytes = first = end = 0
        cast = source = None
        for entry, dtype, start, size in block.slots:
            if not size or start < end:  # Empty, or a storage that is placed already.
                continue
            wanted = None if dtype is entry.dtype else (entry.dtype, dtype)
            if not (
                start == end
                and entry.offset == offset + nbytes
                and entry.source is source
                and wanted == cast
            ):
                if nbytes:
                    run.append(Part(offset, nbytes, number, first, cast))
                source, offset, nbytes, first, cast = entry.source, entry.offset, 0, start, wanted
                run = parts[source]
            nbytes += entry.nbytes
            end = start + size
        if nbytes:
            run.append(Part(offset, nbytes, number, first, cast))
    return parts


def _checks_due(checks: list[Checksum], parts: list[Part]) -> list[Checksum]:
    """Those that cover a wanted byte. Both lists are sorted."""
    due = []
    ahead = iter(parts)
    part = next(ahead, None)
    for check in checks:
        while part is not None and part.offset + part.nbytes <= check.start:
            part = next(ahead, None)
        touched = part is not None and part.offset < check.stop
        if check.start < check.stop and (touched or check.always):
            due.append(check)
    return due


def _with_gaps(parts: list[Part], checks: list[Checksum], longest_gap: int) -> Iterator[Part]:
    """Add the bytes that are read only to be hashed, or to keep a read going."""
    position = None
    spans = sorted([*parts, *(Part(c.start, c.stop - c.start) for c in checks)], key=_OFFSET)
    hashed_to = 0
    for part in spans:
        if position is not None:
            stop = min(hashed_to, part.offset)
            if part.offset - max(stop, position) <= longest_gap:
                stop = part.offset
            if stop > position:
                yield Part(position, stop - position)
        position = max(position or 0, part.offset)
        if part.block == NOWHERE:
            hashed_to = max(hashed_to, part.offset + part.nbytes)
        else:
            yield part
            position = max(position, part.offset + part.nbytes)
    if position is not None and hashed_to > position:
        yield Part(position, hashed_to - position)


def _steps(parts: Iterator[Part], blocks: Sequence[Block], step_bytes: int) -> list[Step]:
    steps: list[Step] = []
    step = Step(NOWHERE, 0, [], [], [])
    used = step_bytes
    for offset, left, block, start, cast in parts:
        device = None if block == NOWHERE else blocks[block].device
        if offset != step.offset + step.nbytes or (
            device is not None and step.device not in (None, device)
        ):
            used = step_bytes
        while left:
            if used == step_bytes:
                steps.append(step := Step(offset, 0, [], [], []))
                used = 0
            nbytes = min(left, step_bytes - used)
            step.parts.append(part := Part(offset, nbytes, block, start, cast))
            step.places.append(used)
            step.nbytes += nbytes
            used += align(nbytes, PART_ALIGNMENT)
            offset, left, start = offset + nbytes, left - nbytes, start + part.size
            if device is not None:
                step.device = device
                step.wanted_bytes += nbytes
                step.staged |= cast is not None or not device.is_host
                if not step.blocks or step.blocks[-1] != block:
                    step.blocks.append(block)
    return steps


def _share_out(checks: list[Checksum], steps: list[Step]) -> None:
    """Give each byte of each check to exactly one step, even where steps overlap."""
    ahead = checks[::-1]
    running: list[Checksum] = []
    hashed_to = 0
    for step in steps:
        stop = step.offset + step.nbytes
        if stop <= hashed_to:
            continue
        while ahead and ahead[-1].start < stop:
            running.append(ahead.pop())
        step.shares = [Share(c, max(c.start, hashed_to), min(c.stop, stop)) for c in running]
        running = [check for check in running if check.stop > stop]
        hashed_to = stop


def _reads(source: Source, steps: list[Step], read_bytes: int) -> list[Read]:
    reads: list[Read] = []
    for step in steps:
        last = reads[-1] if reads else None
        if (
            last is not None
            and last.offset + last.nbytes == step.offset
            and last.nbytes + step.nbytes <= read_bytes
        ):
            last.steps.append(step)
            last.nbytes += step.nbytes
        else:
            reads.append(Read(source, step.offset, step.nbytes, [step]))
    return reads
