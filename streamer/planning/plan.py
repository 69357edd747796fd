"""Pure: the whole plan of a transfer."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from streamer.config import Config
from streamer.devices.memory import Memory
from streamer.formats.columns import Columns, column
from streamer.formats.index import Checksum
from streamer.sources.base import Source

from .blocks import Block, lay_out, lay_out_mapped
from .partition import are_aligned
from .reads import RangeRead, force_checks, plan_reads
from .route import Route, number_sources, plan_route, range_requests
from .selection import Target
from .sizing import Sizing, fitted, size_for


@dataclass(frozen=True)
class Plan:
    """The blocks to fill, and how the bytes of each get there.

    Most blocks are read into. A `gathered` block is copied out of the bundles of `route`, and a
    block with a `mapping` has its bytes already. Gathered blocks come first, and mapped ones last.
    """

    config: Config
    blocks: Sequence[Block] = ()
    checks: Sequence[Checksum] = ()
    """Those that this plan's own reads verify. `route` has the rest."""
    route: Route | None = None

    @cached_property
    def reads(self) -> tuple[Sizing, list[RangeRead]]:
        """The reads, and the readers and buffers that they get."""
        direct = {number: block for number, block in enumerate(self.blocks) if block.is_read}
        cores = len(os.sched_getaffinity(0))
        sizing = size_for(direct.values(), self.checks, self.config, cores)
        reads = plan_reads(direct, self.checks, sizing.read_bytes, sizing.chunk_bytes)
        return fitted(sizing, reads), reads


def make_plan(
    targets: Sequence[Target],
    checks: Sequence[Checksum],
    config: Config,
    *,
    slabs: bool = True,
    gpu_slabs: bool = False,
    mappings: Mapping[Source, Memory] | None = None,
    route: Route | None = None,
) -> Plan:
    """`mappings` may serve targets in place. `route` is the one that a group of ranks agreed on.

    `slabs` lets small tensors on the host share an allocation, and `gpu_slabs` those on a GPU.
    """
    mapped: list[Block] = []
    if mappings:
        mapped, targets = lay_out_mapped(targets, mappings, slabs=slabs)
    if mapped and checks:
        checks = force_checks(checks, mapped)
    targets = Columns.of(Target, targets)
    has_pieces = any(column(targets, "entry.pieces"))
    if route is None and (has_pieces or (checks and _read_twice(targets))):
        sources = number_sources([target.entry for target in targets], checks)
        requests = range_requests(targets, sources)
        if has_pieces or are_aligned(requests):
            route = plan_route(sources, [requests], 0, checks, config)
    gathered: list[Block] = []
    if route is not None:
        carried, targets = route.split(targets)
        blocks = lay_out(carried, slabs=slabs, gpu_slabs=gpu_slabs)
        gathered, checks = [replace(block, gathered=True) for block in blocks], ()
    direct = lay_out(targets, slabs=slabs, gpu_slabs=gpu_slabs)
    return Plan(config, [*gathered, *direct, *mapped], checks, route)


def _read_twice(targets: Sequence[Target]) -> bool:
    """Whether two storages share bytes. A checksum would cover only one of the two readings."""
    storages: defaultdict[Source, set[tuple[int, ...]]] = defaultdict(set)
    for entry, dtype, device, into in targets:
        if entry.nbytes:
            kind = (id(entry.dtype), id(dtype), id(device), id(into))
            storages[entry.source].add((entry.offset, entry.offset + entry.nbytes, *kind))
    return any(a[1] > b[0] for each in storages.values() for a, b in pairwise(sorted(each)))
