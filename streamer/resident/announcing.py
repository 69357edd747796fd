"""Which parts of a segment are final while it is being filled, so that clients may use them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from streamer.formats.columns import Columns
from streamer.planning.blocks import Block, Slot
from streamer.planning.plan import Plan
from streamer.units import MiB


def is_final_on_arrival(plan: Plan) -> bool:
    """Whether a complete block has passed its checksums. One of a whole file passes only last."""
    if plan.route is not None:
        return False
    if not plan.checks:
        return True
    entries = (slot.entry for block in plan.blocks for slot in block.slots)
    storages = {(it.source, it.offset, it.offset + it.nbytes) for it in entries}
    checks = (check for check in plan.checks if check.start < check.stop)
    return all(not check.always and check[:3] in storages for check in checks)


def cut_slabs(plan: Plan) -> Plan:
    """The same layout in smaller blocks, so that a tensor does not wait for another file."""
    return replace(plan, blocks=[part for block in plan.blocks for part in _parts(block)])


def _parts(block: Block) -> Iterator[Block]:
    entries, _, starts, _ = block.slots.columns
    keys = [(entry.source, start // MiB) for entry, start in zip(entries, starts, strict=True)]
    firsts = [n for n, key in enumerate(keys) if not n or key != keys[n - 1]]
    for first, after in pairwise([*firsts, len(keys)]):
        start, stop = starts[first], starts[after] if after < len(keys) else block.nbytes
        own, dtypes, places, sizes = block.slots[first:after].columns
        stored = {at: entry.nbytes for at, entry in zip(places, own, strict=True) if entry.nbytes}
        slots = Columns(Slot, own, dtypes, [at - start for at in places], sizes)
        part = Block(block.device, stop - start, slots, stored_bytes=sum(stored.values()))
        part.start = block.start + start
        yield part
