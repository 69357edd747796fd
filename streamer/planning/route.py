"""Deciding, with the other ranks, who reads which bytes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from streamer.config import Config
from streamer.distributed.ranks import Ranks
from streamer.formats.index import Checksum, Index
from streamer.runtime.collector import collector_paused
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import MiB, align

from .partition import ALIGNMENT, Bond, Hand, Span, Want, covers, deal, merge
from .pieces import Scattered, lattice_of, ranges_of
from .selection import Target
from .sizing import most_read_ahead


@dataclass(frozen=True)
class Route:
    """How a load's bytes reach this rank. All but the targets are the same on every rank."""

    direct: Sequence[Target]
    """Runs of bytes that no other rank wants, which an ordinary transfer reads."""
    relayed: Sequence[Target]
    sources: Sequence[Source]
    spans: Sequence[Span]
    hands: Sequence[Hand]
    parcel_bytes: int
    read_ahead: int
    checks: Sequence[Checksum]
    """Those that fall to this rank."""


def number_sources(index: Index) -> dict[Source, int]:
    """What the ranks call each source among themselves."""
    used = [entry.source for entry in index.entries] + [check.source for check in index.checks]
    return {source: number for number, source in enumerate(dict.fromkeys(used))}


def plan_route(
    job: Job,
    index: Index,
    targets: Sequence[Target],
    checks: Sequence[Checksum],
    ranks: Ranks | None,
) -> Route:
    numbers = number_sources(index)
    sources = list(numbers)
    with collector_paused():
        mine = [
            Want(numbers[e.source], *run, e.dtype.itemsize, isinstance(e, Scattered))
            for e in (target.entry for target in targets)
            if e.nbytes
            for run in ranges_of(lattice_of(e, 1))
        ]
    wants = [mine]
    if ranks is not None:
        shared = ranks.share(json.dumps(mine).encode())
        parsed = {text: [Want(*row) for row in json.loads(text)] for text in set(shared)}
        wants = [parsed[text] for text in shared]
    spans = merge(wants)
    bonds = [Bond(numbers[c.source], c.start, c.stop, c.always) for c in checks]
    bonds += [Bond(numbers[s], 0, s.size, False) for s in sources if s.sequential]
    # A bond's bytes go one way or the other together, or they would be read twice.
    bound = {bond.source for bond in bonds}
    spans = [span for span in spans if span.only_for is None or span.source in bound]
    size, read_ahead = _sizes(job.config, spans, len(wants))
    hands = deal(spans, bonds, len(wants), size)
    direct: list[Target] = []
    relayed: list[Target] = []
    for target in targets:
        entry = target.entry
        carried = isinstance(entry, Scattered) or covers(spans, numbers[entry.source], entry.offset)
        (relayed if carried and entry.nbytes else direct).append(target)
    own = [checks[n] for n in hands[ranks.rank if ranks else 0].bonds if n < len(checks)]
    return Route(direct, relayed, sources, spans, hands, size, read_ahead, own)


def _sizes(config: Config, spans: Sequence[Span], ranks: int) -> tuple[int, int]:
    """The bytes in a parcel, and how far a rank reads ahead."""
    share = sum(align(span.stop - span.start, ALIGNMENT) for span in spans) // ranks + 1
    read_ahead = most_read_ahead(config)
    if ranks > 1:
        # What is read at once ends at once, and the last of it is exchanged with no overlap.
        read_ahead = min(read_ahead, max(share // 8, 4 * MiB))
    largest = min(config.chunk_bytes, read_ahead // 2) // ALIGNMENT * ALIGNMENT
    # Equal parcels, so that every rank reads as much.
    return align(-(-share // -(-share // largest)), ALIGNMENT), read_ahead
