"""Pure: laying tensors out in blocks, the units in which memory is allocated and handed out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter, lt
from typing import NamedTuple

import torch

from streamer.devices import Device
from streamer.formats.index import TensorEntry
from streamer.sources.base import Source
from streamer.units import MiB

from .selection import Target

SLAB_BYTES = 16 * MiB
_SMALL_BYTES = 4 * MiB  # Below this, a tensor on its own would get hardly any huge pages.
_SOURCE = attrgetter("entry.source")
_OFFSET = attrgetter("entry.offset")


class Slot(NamedTuple):
    """A tensor's storage within its block. Tensors that share a storage have the same `start`."""

    entry: TensorEntry
    dtype: torch.dtype
    start: int
    nbytes: int


@dataclass
class Block:
    """One large storage, or small ones that are filled and handed out together.

    Small storages share a slab on the host. On a GPU each is an allocation of its own, since torch
    can neither send a part of an allocation to another process nor record a stream for one.
    """

    device: Device
    nbytes: int = 0
    slots: list[Slot] = field(default_factory=list)
    starts: list[int] | None = None
    """Where each allocation starts, as if they lay end to end. `None` if the block is just one."""
    into: dict[int, torch.Tensor] = field(default_factory=dict)
    """The caller's tensors that are filled in place of allocations, by their starts."""
    has_views: bool = False

    @property
    def is_plain(self) -> bool:
        """It is several tensors, each the whole of an allocation, as most small ones are."""
        return 1 < len(self.starts or ()) == len(self.slots) and not self.has_views


def lay_out(
    targets: Sequence[Target], *, slabs: bool = True, gpu_slabs: bool = False
) -> list[Block]:
    """Blocks in the order in which their bytes are read. `gpu_slabs` is for a resident model."""
    blocks: list[Block] = []
    block: Block | None = None
    last: Target | None = None
    last_offset, in_slab = -1, False
    for target in _in_file_order(targets):
        entry, dtype, device, into = target
        _, stored, _, _, offset, nbytes, view = entry
        if offset == last_offset and block and last and _share(last, target):
            block.slots.append(block.slots[-1]._replace(entry=entry))
            continue
        last, last_offset = target, offset
        if dtype is not stored:
            nbytes = nbytes // stored.itemsize * dtype.itemsize
        apart = not (device.is_host or gpu_slabs)
        small = nbytes < _SMALL_BYTES and (apart or (slabs and into is None))
        start = block.nbytes if block else 0
        if not apart:
            start += -start % device.alignment
        fits = small and in_slab and start + nbytes <= SLAB_BYTES
        if block is None or not fits or block.device is not device:
            blocks.append(block := Block(device, starts=[] if apart else None))
            start, in_slab = 0, small
        if block.starts is not None and nbytes:
            block.starts.append(start)
            block.has_views |= view is not None
        if into is not None:
            block.into[start] = into
        # Past the named tuple's constructor, which would be a third of this loop's time.
        block.slots.append(tuple.__new__(Slot, (entry, dtype, start, nbytes)))
        block.nbytes = start + nbytes
    return blocks


def _in_file_order(targets: Sequence[Target]) -> list[Target]:
    ordered: list[Target] = []
    by_source: defaultdict[Source, list[Target]] = defaultdict(list)
    for source, run in groupby(targets, _SOURCE):
        by_source[source] += run
    for group in by_source.values():
        offsets = list(map(_OFFSET, group))
        ordered += group if all(map(lt, offsets, offsets[1:])) else sorted(group, key=_position)
    return ordered


def _position(target: Target) -> tuple[int, int, str]:
    """Makes neighbours of the tensors that can share a storage."""
    return target.entry.offset, target.entry.nbytes, str(target.entry.dtype)


def _share(first: Target, second: Target) -> bool:
    a, b = first.entry, second.entry
    return (
        (a.source, a.nbytes, a.dtype, first.dtype) == (b.source, b.nbytes, b.dtype, second.dtype)
        and first.device is second.device
        and first.into is None
        and second.into is None
    )
