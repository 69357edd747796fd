"""From complete blocks to the tensors that the caller gets."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from streamer.devices.copies import BATCH_BYTES, clone_all
from streamer.devices.cuda import synchronize
from streamer.devices.memory import grow_heap, trim_heap
from streamer.devices.tensors import Batch, tensors_from_block, tensors_from_storages, to_torch
from streamer.errors import OptionError, quote
from streamer.formats.columns import column
from streamer.formats.index import Index
from streamer.planning.blocks import Block
from streamer.planning.overlap import overlapping
from streamer.planning.selection import Target, targets_for
from streamer.transfer.destination import Destination, Release
from streamer.units import MiB, batches

from .options import Options

Deliver = Callable[[Batch, Release], None]
"""Given tensors, and a function to call once they are consumed. Called on a worker thread."""
_SECOND = itemgetter(1)


def chosen_by_options(index: Index, options: Options) -> Sequence[Target]:
    return targets_for(index, options.spec, options.device)


@dataclass(frozen=True)
class Consumer:
    """Whoever a load's tensors are for."""

    deliver: Deliver
    choose: Callable[[Index, Options], Sequence[Target]] = chosen_by_options
    streaming: bool = False
    """It may drop what it gets, so memory follows its pace."""
    slabs: bool = True
    """Without slabs, each tensor has memory of its own, which goes when it is dropped."""


class TensorDestination(Destination):
    """Makes tensors of each block, and applies the caller's transform to them."""

    tensor_bytes = 1024  # A tensor's and its storage's objects, and its place in a dict.

    def __init__(self, targets: Sequence[Target], options: Options, consumer: Consumer) -> None:
        for dtype in set(column(targets, "dtype")):
            to_torch(dtype)  # Refuse a dtype that this torch lacks, before any byte is read.
        self._deliver = consumer.deliver
        self._transform, self._caller = options.transform, options.caller
        self._tied = overlapping(target.entry for target in targets) if self._transform else set()
        self.bounded = consumer.streaming or self._transform is not None
        # A transform may keep some inputs and drop others, and one kept would hold its whole slab.
        self.slabs = consumer.slabs and self._transform is None
        self.kept = self.slabs and not self.bounded

    def receive(self, block: Block, memory: list[Any], release: Release) -> None:
        grow_heap(len(block.slots) * self.tensor_bytes)
        batch = _tensors_of(block, memory)
        if self._transform is not None:
            read_only = block.mapping is not None and not block.device.is_host
            batch = self._transformed(batch, dict(batch).keys() if read_only else self._tied)
        self._deliver(batch, release)

    def _transformed(self, batch: Batch, shared: Collection[str]) -> Batch:
        """A transform may work in place, so it gets copies of the `shared` tensors."""
        results = []
        with self._caller.adopted():
            for group in _with_copies(batch, shared) if shared else [batch]:
                for name, tensor in group:
                    results.append((name, self._call(name, tensor)))
            synchronize(map(_SECOND, results))
        return results

    def _call(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        assert self._transform is not None
        result = self._transform(name, tensor)
        if tensor.is_cpu and tensor.nbytes >= MiB:
            # Its temporaries leave holes between its results, which would grow with every layer.
            trim_heap()
        if not isinstance(result, torch.Tensor):
            raise OptionError(
                f"transform returned {type(result).__name__} for {quote(name)}; return a tensor"
            )
        return result


def _with_copies(batch: Batch, shared: Collection[str]) -> Iterator[Batch]:
    """A little at a time: one host tensor, or GPU tensors that can be copied in one call."""
    for group in batches(
        batch, lambda it: BATCH_BYTES if it[1].is_cpu else it[1].nbytes, BATCH_BYTES
    ):
        originals = {n: tensor for n, (name, tensor) in enumerate(group) if name in shared}
        copies = dict(zip(originals, clone_all(list(originals.values())), strict=True))
        yield [(name, copies.get(n, tensor)) for n, (name, tensor) in enumerate(group)]


def _tensors_of(block: Block, memory: list[Any]) -> Batch:
    if len(block.into) == len(block.slots):
        return [(slot.entry.name, block.into[slot.start]) for slot in block.slots]
    if block.is_plain:
        return list(zip(column(block.slots, "entry.name"), memory, strict=True))
    if block.starts and len(block.slots) == 1 and not block.has_views:
        entry, dtype, _, _ = block.slots[0]
        return [(entry.name, memory[0].view(to_torch(dtype)).resize_(entry.shape))]
    if block.starts:
        storages = dict(zip(block.starts, memory, strict=True))
        return tensors_from_storages(storages, block.placed())
    return tensors_from_block(memory[0], block.placed())
