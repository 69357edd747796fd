"""Pure: dividing the bytes that the ranks want into bundles, each of which one rank reads.

Sources go by number here, so that every rank works out the same division from the same requests.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from streamer.units import align

ALIGNMENT = 16  # The widest element. Bundles are cut, and tensors placed, at multiples of it.


class RangeRequest(NamedTuple):
    """Bytes that one rank needs."""

    source: int
    start: int
    stop: int
    itemsize: int
    strided: bool


class AtomicRange(NamedTuple):
    """Bytes that one rank must read in order: a checksum's, or a source that cannot seek."""

    source: int
    start: int
    stop: int
    always: bool


class MergedRange(NamedTuple):
    """Requests that overlap, merged."""

    source: int
    start: int
    stop: int
    widest: RangeRequest
    only_for: int | None
    """The one rank that wants it, if that rank can read it straight into its tensors."""


class BundleRange(NamedTuple):
    source: int
    start: int
    stop: int
    position: int
    """Where it starts in its bundle."""


Bundle = Sequence[BundleRange]
"""Ranges of files that one rank reads into one buffer, and sends as one message."""


@dataclass
class RankAssignment:
    """What one rank reads."""

    bundles: list[list[BundleRange]] = field(default_factory=list)
    atomic: list[int] = field(default_factory=list)
    """The numbers of the atomic ranges that fall to it."""
    filled: int = 0
    """The bytes that are used, counted through all its bundles."""

    def take(self, source: int, start: int, stop: int, aligned: int, size: int) -> int:
        """Add as much as fits one bundle, and return where that stops. `aligned` stays aligned."""
        self.filled = align(self.filled, ALIGNMENT) + (start - aligned) % ALIGNMENT
        number, position = divmod(self.filled, size)
        if number == len(self.bundles):
            self.bundles.append([])
        stop = min(stop, start + size - position)
        self.bundles[number].append(BundleRange(source, start, stop, position))
        self.filled += stop - start
        return stop


def bundle_size(bundle: Bundle) -> int:
    return bundle[-1].position + bundle[-1].stop - bundle[-1].start


def merge(requests_by_rank: Sequence[Sequence[RangeRequest]]) -> list[MergedRange]:
    """Ranges in file order, no two of which overlap."""
    ranges: list[MergedRange] = []
    for request, rank in sorted(
        (w, rank) for rank, requests in enumerate(requests_by_rank) for w in requests
    ):
        only_for = None if request.strided else rank
        if ranges and (last := ranges[-1]).source == request.source and request.start < last.stop:
            ranges[-1] = MergedRange(
                last.source,
                last.start,
                max(last.stop, request.stop),
                request if request.itemsize > last.widest.itemsize else last.widest,
                only_for if only_for == last.only_for else None,
            )
        else:
            ranges.append(
                MergedRange(request.source, request.start, request.stop, request, only_for)
            )
    return ranges


def range_before(ranges: Sequence[MergedRange], source: int, offset: int) -> int:
    """The number of the last range that starts before this place, or -1."""
    return bisect_left(ranges, (source, offset)) - 1


def are_aligned(requests: Sequence[RangeRequest]) -> bool:
    """Whether overlapping requests agree on where elements start, as in every real format."""
    ranges = merge([requests])
    widest = (ranges[range_before(ranges, it.source, it.stop)].widest for it in requests)
    return not any((a.start - b.start) % a.itemsize for a, b in zip(requests, widest, strict=True))


def partition(
    ranges: Sequence[MergedRange], atomic: Sequence[AtomicRange], ranks: int, size: int
) -> list[RankAssignment]:
    """Give each range's bytes to one rank, a bundle at a time to whichever has the fewest."""
    assignments = [RankAssignment() for _ in range(ranks)]
    assignment = assignments[0]

    def full(assignment: RankAssignment) -> int:
        return align(assignment.filled, ALIGNMENT) // size

    for turn, (linked, numbers) in enumerate(_groups(ranges, atomic)):
        if not linked:
            assignments[turn % ranks].atomic += numbers
            continue
        assignment.atomic += numbers
        before = full(assignment)
        for source, start, stop, widest, _ in linked:
            while start < stop:
                start = assignment.take(source, start, stop, widest.start, size)
                if not numbers and full(assignment) > before:
                    assignment = min(assignments, key=full)
                    before = full(assignment)
        if full(assignment) > before:
            assignment = min(assignments, key=full)
    return assignments


def _groups(
    ranges: Sequence[MergedRange], atomic: Sequence[AtomicRange]
) -> Iterator[tuple[list[MergedRange], Collection[int]]]:
    """Each free range alone, and linked ones together with the atomic ranges that link them."""
    marks = sorted(
        [(*merged[:3], False, n) for n, merged in enumerate(ranges)]
        + [(*each[:3], True, n) for n, each in enumerate(atomic) if each.start < each.stop]
    )
    groups: list[tuple[list[MergedRange], list[int]]] = []
    reach = (-1, 0)
    for source, start, stop, is_atomic, number in marks:
        if (source, start) >= reach:
            groups.append(([], []))
        reach = max(reach, (source, stop))
        if is_atomic:
            groups[-1][1].append(number)
        else:
            groups[-1][0].append(ranges[number])
    return (
        group for group in groups if group[0] or any(atomic[number].always for number in group[1])
    )
