"""Pure: the route of bytes that cannot be read straight into their tensors.

They are strided, or several tensors or ranks want them. One rank reads each such byte, once, into
a bundle of raw bytes. Every rank then gathers what it wants out of the bundle, so the checksums
see the very bytes that are delivered.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from streamer.config import Config
from streamer.dtypes import Cast
from streamer.formats.index import Checksum, TensorEntry
from streamer.regions import Axis, StridedRegion, row_major, strided_region, within
from streamer.sources.base import Source
from streamer.units import MiB, align

from .blocks import Block
from .partition import (
    ALIGNMENT,
    AtomicRange,
    Bundle,
    MergedRange,
    RangeRequest,
    RankAssignment,
    merge,
    partition,
    range_before,
)
from .selection import Target
from .sizing import most_read_ahead

# A new request costs about as long as one connection takes to carry this much.
_LONGEST_GAP = 4 * MiB


class GatherOp(NamedTuple):
    """A region that a block takes from a file. Its start is counted in one of its allocations."""

    block: int
    allocation: int
    region: StridedRegion
    cast: Cast | None


@dataclass(frozen=True)
class Route:
    """All but `rank` and `checks` is the same on every rank."""

    sources: Mapping[Source, int]
    ranges: Sequence[MergedRange]
    assignments: Sequence[RankAssignment]
    bundle_bytes: int
    read_ahead: int
    rank: int
    checks: Sequence[Checksum]
    """Those that fall to this rank."""

    def split(self, targets: Sequence[Target]) -> tuple[list[Target], list[Target]]:
        """The targets that take this route, and those that are read directly."""
        carried: list[Target] = []
        direct: list[Target] = []
        for target in targets:
            (carried if self._carries(target.entry) else direct).append(target)
        return carried, direct

    def reading_config(self, config: Config) -> Config:
        """Requests short enough for many to fit in the read-ahead, and a budget that gives it."""
        return replace(
            config,
            chunk_bytes=min(config.chunk_bytes, max(self.read_ahead // 32, MiB)),
            staging_bytes=-(-config.staging_bytes * self.read_ahead // most_read_ahead(config)),
        )

    def bundles_at_once(self, config: Config) -> int:
        """How many ranks send at once. What reading ahead leaves of the budget is for them."""
        room = config.staging_bytes - most_read_ahead(config)
        return min(len(self.assignments), room // self.bundle_bytes)

    def scratch_bytes(self, config: Config) -> int:
        """The most memory that this rank's bundles take, with those that it receives."""
        own = min(self.read_ahead, self.bundle_bytes * len(self.assignments[self.rank].bundles))
        receives = len(self.assignments) > 1 and bool(self.ranges)
        return own + receives * self.bundles_at_once(config) * self.bundle_bytes

    def gather_ops(self, blocks: Sequence[Block]) -> defaultdict[int, list[GatherOp]]:
        """What the gathered blocks take from each of `ranges`, by its number."""
        ops: defaultdict[int, list[GatherOp]] = defaultdict(list)
        for number, block in enumerate(blocks):
            slots = block.slots if block.gathered else ()
            storages = {slot.start: slot for slot in slots}.values()
            for place, (entry, dtype, start, _) in enumerate(storages):
                allocation, start = (place, 0) if block.starts else (0, start)
                cast = None if dtype is entry.dtype else (entry.dtype, dtype)
                for source, region in _regions(entry, start, dtype.itemsize):
                    first = range_before(self.ranges, self.sources[source], region.offset + 1)
                    last = range_before(self.ranges, self.sources[source], region.stop)
                    for each in range(first, last + 1):
                        ops[each].append(GatherOp(number, allocation, region, cast))
        return ops

    def ops_in(self, bundle: Bundle, ops: Mapping[int, list[GatherOp]]) -> Iterator[GatherOp]:
        """The parts of `gather_ops` that a bundle holds, with their offsets counted in it."""
        for source, start, stop, position in bundle:
            for op in ops[range_before(self.ranges, source, stop)]:
                for part in within(op.region, start, stop):
                    yield op._replace(region=part._replace(offset=position + part.offset - start))

    def _carries(self, entry: TensorEntry) -> bool:
        source = self.sources[entry.source]
        number = range_before(self.ranges, source, entry.offset + 1)
        if number < 0 or not entry.nbytes:
            return False
        return self.ranges[number].source == source and entry.offset < self.ranges[number].stop


def number_sources(entries: Iterable[TensorEntry], checks: Sequence[Checksum]) -> dict[Source, int]:
    """What the ranks call each source among themselves."""
    used = [part.source for e in entries for part in (e, *(piece.entry for piece in e.pieces))]
    used += [check.source for check in checks]
    return {source: number for number, source in enumerate(dict.fromkeys(used))}


def range_requests(targets: Sequence[Target], sources: Mapping[Source, int]) -> list[RangeRequest]:
    return [
        RangeRequest(sources[source], start, stop, region.itemsize, bool(entry.pieces))
        for entry, *_ in targets
        if entry.nbytes
        for source, region in _regions(entry, 0, 1)
        for start, stop in _ranges(region)
    ]


def plan_route(
    sources: Mapping[Source, int],
    requests: Sequence[Sequence[RangeRequest]],
    rank: int,
    checks: Sequence[Checksum],
    config: Config,
) -> Route:
    """`requests` holds every rank's."""
    atomic = [AtomicRange(sources[c.source], c.start, c.stop, c.always) for c in checks]
    atomic += [AtomicRange(n, 0, s.size, False) for s, n in sources.items() if s.sequential]
    # Send all of a source with atomic ranges this way, or some of its bytes would be read twice.
    whole = {each.source for each in atomic}
    ranges = [it for it in merge(requests) if it.only_for is None or it.source in whole]
    size, read_ahead = _sizes(config, ranges, len(requests))
    assignments = partition(ranges, atomic, len(requests), size)
    own = [checks[number] for number in assignments[rank].atomic if number < len(checks)]
    return Route(sources, ranges, assignments, size, read_ahead, rank, own)


def _regions(
    entry: TensorEntry, start: int, final_itemsize: int
) -> Iterator[tuple[Source, StridedRegion]]:
    """The copies that fill a storage which is not empty, and which begins at `start`."""
    itemsize = entry.dtype.itemsize
    if not entry.pieces:
        axis = Axis(entry.nbytes // itemsize, itemsize, final_itemsize)
        yield entry.source, strided_region(entry.offset, start, [axis], itemsize)
        return
    steps = [step * final_itemsize for step in row_major(entry.shape)]
    for corner, piece in entry.pieces:
        strides = piece.view.stride if piece.view else row_major(piece.shape)
        axes = list(map(Axis, piece.shape, [stride * itemsize for stride in strides], steps))
        first = start + sum(index * step for index, step in zip(corner, steps, strict=True))
        yield piece.source, strided_region(piece.offset, first, axes, itemsize)


def _ranges(region: StridedRegion) -> Iterator[tuple[int, int]]:
    """The byte ranges to read for a region, which run through all but its longest gaps."""
    if region.axes:
        inner = region.rows(0, 1)
        if region.axes[0].stride - (inner.stop - inner.offset) > _LONGEST_GAP:
            for row in range(region.axes[0].size):
                yield from _ranges(region.rows(row, row + 1))
            return
    yield region.offset, region.stop


def _sizes(config: Config, ranges: Sequence[MergedRange], ranks: int) -> tuple[int, int]:
    """The bytes in a bundle, and how far a rank reads ahead."""
    per_rank = sum(align(each.stop - each.start, ALIGNMENT) for each in ranges) // ranks + 1
    read_ahead = most_read_ahead(config)
    if ranks > 1:
        # Read less far ahead, since no reading overlaps the exchange of the last bytes read.
        read_ahead = min(read_ahead, max(per_rank // 8, 4 * MiB))
    largest = min(config.chunk_bytes, read_ahead // 2) // ALIGNMENT * ALIGNMENT
    # Make the bundles equal, so that every rank reads as much.
    return align(-(-per_rank // -(-per_rank // largest)), ALIGNMENT), read_ahead
