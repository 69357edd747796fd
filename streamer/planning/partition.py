"""Pure: dealing the bytes that the ranks want into parcels, each of which one rank reads.

Sources go by number here, so that every rank works out the same deal from the same wants.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from streamer.units import align

ALIGNMENT = 16  # The widest element. Parcels are cut, and tensors placed, at multiples of it.


class Want(NamedTuple):
    """Bytes that one rank needs."""

    source: int
    start: int
    stop: int
    itemsize: int
    scattered: bool


class Bond(NamedTuple):
    """Bytes that one rank must read in order: a checksum's, or a source that cannot seek."""

    source: int
    start: int
    stop: int
    always: bool


class Span(NamedTuple):
    """Wants that overlap, merged."""

    source: int
    start: int
    stop: int
    widest: Want
    only_for: int | None
    """The one rank that wants it, if that rank can read it straight into its tensors."""


class Segment(NamedTuple):
    source: int
    start: int
    stop: int
    position: int
    """In its parcel."""


@dataclass
class Hand:
    """What one rank reads."""

    parcels: list[list[Segment]] = field(default_factory=list)
    bonds: list[int] = field(default_factory=list)
    filled: int = 0
    """Counted through all its parcels."""

    def take(self, source: int, start: int, stop: int, aligned: int, size: int) -> int:
        """Take what fits one parcel, keeping the offset `aligned` so, and say where that ends."""
        self.filled = align(self.filled, ALIGNMENT) + (start - aligned) % ALIGNMENT
        number, position = divmod(self.filled, size)
        if number == len(self.parcels):
            self.parcels.append([])
        stop = min(stop, start + size - position)
        self.parcels[number].append(Segment(source, start, stop, position))
        self.filled += stop - start
        return stop


def parcel_bytes(parcel: Sequence[Segment]) -> int:
    return parcel[-1].position + parcel[-1].stop - parcel[-1].start


def merge(wants_by_rank: Sequence[Sequence[Want]]) -> list[Span]:
    """Spans in file order, no two of which overlap."""
    spans: list[Span] = []
    for want, rank in sorted((w, rank) for rank, wants in enumerate(wants_by_rank) for w in wants):
        only_for = None if want.scattered else rank
        if spans and (last := spans[-1]).source == want.source and want.start < last.stop:
            spans[-1] = Span(
                last.source,
                last.start,
                max(last.stop, want.stop),
                want if want.itemsize > last.widest.itemsize else last.widest,
                only_for if only_for == last.only_for else None,
            )
        else:
            spans.append(Span(want.source, want.start, want.stop, want, only_for))
    return spans


def span_before(spans: Sequence[Span], source: int, offset: int) -> int:
    """The number of the last span that starts before this place, or -1."""
    return bisect_left(spans, (source, offset)) - 1


def covers(spans: Sequence[Span], source: int, offset: int) -> bool:
    number = span_before(spans, source, offset + 1)
    return number >= 0 and spans[number].source == source and offset < spans[number].stop


def deal(spans: Sequence[Span], bonds: Sequence[Bond], ranks: int, size: int) -> list[Hand]:
    """Give each span's bytes to one rank, a parcel at a time to whichever has the fewest."""
    hands = [Hand() for _ in range(ranks)]
    hand = hands[0]

    def full(hand: Hand) -> int:
        return align(hand.filled, ALIGNMENT) // size

    for turn, (tied, bound) in enumerate(_lots(spans, bonds)):
        if not tied:
            hands[turn % ranks].bonds += bound
            continue
        hand.bonds += bound
        before = full(hand)
        for source, start, stop, widest, _ in tied:
            while start < stop:
                start = hand.take(source, start, stop, widest.start, size)
                if not bound and full(hand) > before:
                    hand = min(hands, key=full)
                    before = full(hand)
        if full(hand) > before:
            hand = min(hands, key=full)
    return hands


def _lots(
    spans: Sequence[Span], bonds: Sequence[Bond]
) -> Iterator[tuple[list[Span], Collection[int]]]:
    """Each free span alone, and spans together with the numbers of the bonds that join them."""
    marks = sorted(
        [(*span[:3], False, n) for n, span in enumerate(spans)]
        + [(*bond[:3], True, n) for n, bond in enumerate(bonds) if bond.start < bond.stop]
    )
    lots: list[tuple[list[Span], list[int]]] = []
    reach = (-1, 0)
    for source, start, stop, is_bond, number in marks:
        if (source, start) >= reach:
            lots.append(([], []))
        reach = max(reach, (source, stop))
        if is_bond:
            lots[-1][1].append(number)
        else:
            lots[-1][0].append(spans[number])
    return (lot for lot in lots if lot[0] or any(bonds[number].always for number in lot[1]))
