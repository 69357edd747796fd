"""Pure: cutting a model's segment into the ranges that peers pass around.

The cuts depend on the layout alone, so every daemon makes the same ones. They are part of peer
protocol `v2`.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

from streamer.formats.columns import Columns
from streamer.formats.index import Checksum
from streamer.planning.blocks import Block, Slot
from streamer.planning.plan import Plan
from streamer.sources.base import Source
from streamer.units import MiB, batches, power_of_two_above

_SHORTEST, _USUAL_LONGEST = 4 * MiB, 64 * MiB
_USUAL_COUNT, _LARGEST_COUNT = 1024, 4096  # A mask of twice the latter still fits in a header.


@dataclass
class Range:
    blocks: list[Block]
    """Small blocks, or a piece of a large one, as they are read from the origin."""
    tensors: int
    """Those that end in it."""

    def __post_init__(self) -> None:
        self.span = range(self.blocks[0].start, self.blocks[-1].start + self.blocks[-1].nbytes)
        self.stored_bytes = sum(block.stored_bytes for block in self.blocks)
        self.checks: list[Checksum] = []


@dataclass
class Ranges:
    """A set of ranges is a bit mask."""

    plan: Plan
    ranges: list[Range]
    units: list[int]
    """For each range: those that one daemon must read with it, as when one checksum covers all."""

    def plan_for(self, numbers: Sequence[int]) -> Plan:
        """How to read these ranges from the origin."""
        chosen = [self.ranges[number] for number in numbers]
        blocks = [block for it in chosen for block in it.blocks]
        checks = list({id(check): check for it in chosen for check in it.checks}.values())
        direct = [block for block in blocks if not block.gathered]
        if len(direct) == len(blocks):
            return Plan(self.plan.config, direct, checks)
        gathered = [block for block in self.plan.blocks if block.gathered]
        return Plan(self.plan.config, gathered + direct, checks, self.plan.route)


def range_bytes(size: int) -> int:
    usual = min(_USUAL_LONGEST, power_of_two_above(size // _USUAL_COUNT + 1))
    return max(_SHORTEST, usual, power_of_two_above(size // _LARGEST_COUNT + 1))


def cut(plan: Plan, size: int) -> Ranges:
    length = range_bytes(size)
    pieces = (piece for block in plan.blocks if block.nbytes for piece in _pieces(block, length))
    ranges = [
        Range([block for block, _ in group], sum(tensors for _, tensors in group))
        for group in batches(pieces, lambda piece: piece[0].nbytes, length)
    ]
    ranges[0].tensors += sum(len(block.slots) for block in plan.blocks if not block.nbytes)
    return Ranges(plan, ranges, _units(_ties(ranges, plan.checks), len(ranges)))


def _pieces(block: Block, length: int) -> Iterator[tuple[Block, int]]:
    """Cut a block that is one storage. Each piece comes with the number of tensors that it ends."""
    if block.nbytes <= length or block.slots[-1].start:
        yield block, len(block.slots)
        return
    entry, dtype, _, _ = block.slots[-1]
    for start in range(0, block.nbytes, length):
        nbytes = min(length, block.nbytes - start)
        skipped, stored = (n // dtype.itemsize * entry.dtype.itemsize for n in (start, nbytes))
        part = entry._replace(offset=entry.offset + skipped, nbytes=stored)
        slots = Columns.of(Slot, [Slot(part, dtype, 0, nbytes)])
        piece = replace(block, nbytes=nbytes, slots=slots, stored_bytes=stored)
        piece.start += start
        yield piece, len(block.slots) * (start + nbytes == block.nbytes)


def _ties(ranges: Sequence[Range], checks: Sequence[Checksum]) -> list[list[int]]:
    """Give each range its checks, and list the ranges that each check or pass ties together."""
    tied: defaultdict[object, list[int]] = defaultdict(list)
    reads: defaultdict[Source, list[tuple[int, int, int]]] = defaultdict(list)
    for number, block in ((n, block) for n, it in enumerate(ranges) for block in it.blocks):
        if block.gathered:
            tied["gathered"].append(number)
            continue
        for source, entries in groupby(block.slots.columns[0], attrgetter("source")):
            if source.sequential:
                tied[source].append(number)
            if checks:
                reads[source] += ((it.offset, it.offset + it.nbytes, number) for it in entries)
    # Storages that checksums cover never overlap, so their ends are in order too.
    ordered = {source: sorted(it for it in own if it[0] < it[1]) for source, own in reads.items()}
    for check in checks:
        own = ordered.get(check.source, [])
        first = bisect_right(own, check.start, key=lambda read: read[1])
        stop = bisect_left(own, check.stop, key=lambda read: read[0])
        # One that covers no wanted byte may still be due, so someone must run it.
        tied[id(check)] = list({number for _, _, number in own[first:stop]}) or [0]
        for number in tied[id(check)]:
            ranges[number].checks.append(check)
    return list(tied.values())


def _units(ties: list[list[int]], count: int) -> list[int]:
    last = list(range(count))
    for numbers in ties:
        last[min(numbers)] = max(last[min(numbers)], *numbers)
    units: list[int] = []
    stop = 0
    for number in range(count):
        stop = max(stop, last[number] + 1)
        if stop == number + 1:
            units += [(1 << stop) - (1 << len(units))] * (stop - len(units))
    return units
