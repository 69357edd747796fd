"""From complete blocks to the tensors that the caller gets."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import torch

from streamer.devices.caller import Caller, Transform
from streamer.devices.copies import BATCH_BYTES, batches, clone_all
from streamer.devices.cuda import settle
from streamer.devices.memory import trim_heap
from streamer.devices.tensors import Placed, carve, carve_apart
from streamer.errors import OptionError, quote
from streamer.planning.blocks import Block
from streamer.runtime.collector import collector_paused
from streamer.transfer.allocation import Memory
from streamer.transfer.executor import Receive
from streamer.units import MiB

Batch = list[tuple[str, torch.Tensor]]
Deliver = Callable[[Batch, Callable[[], None]], None]
"""Given tensors, and a function to call once they are consumed. Called on a worker thread."""
_NAME, _TENSOR = attrgetter("entry.name"), itemgetter(1)


@dataclass(frozen=True)
class Transformer:
    """Applies the caller's transform, as the caller, and waits for its results."""

    transform: Transform
    caller: Caller
    shared: Collection[str]
    """The tensors that must not be written. A transform may work in place, so it gets copies."""

    def apply(self, batch: Batch) -> Batch:
        results = []
        with self.caller.adopted():
            for group in map(self._private, groups_of(batch)) if self.shared else [batch]:
                for name, tensor in group:
                    results.append((name, self._call(name, tensor)))
            settle(map(_TENSOR, results))
        return results

    def _private(self, group: Batch) -> Batch:
        shared = {name: tensor for name, tensor in group if name in self.shared}
        own = dict(zip(shared, clone_all(list(shared.values())), strict=True))
        return [(name, own.get(name, tensor)) for name, tensor in group]

    def _call(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        result = self.transform(name, tensor)
        if tensor.is_cpu and tensor.nbytes >= MiB:
            # Its temporaries leave holes between its results, which would grow with every layer.
            trim_heap()
        if not isinstance(result, torch.Tensor):
            raise OptionError(
                f"transform returned {type(result).__name__} for {quote(name)}; return a tensor"
            )
        return result


def groups_of(batch: Batch) -> Iterator[Batch]:
    """What is transformed at once: one host tensor, or GPU tensors that share a copy and a wait."""
    return batches(batch, lambda named: BATCH_BYTES if named[1].is_cpu else named[1].nbytes)


def placed(block: Block, base: int = 0) -> list[Placed]:
    return [
        (entry.name, dtype, entry.shape, base + start, nbytes, entry.view)
        for entry, dtype, start, nbytes in block.slots
    ]


def receiver(deliver: Deliver, transformer: Transformer | None) -> Receive:
    def receive(block: Block, memory: Memory, release: Callable[[], None]) -> None:
        batch = _tensors_of(block, memory)
        deliver(transformer.apply(batch) if transformer else batch, release)

    return receive


def _tensors_of(block: Block, memory: Memory) -> Batch:
    if len(block.into) == len(block.slots):
        return [(slot.entry.name, block.into[slot.start]) for slot in block.slots]
    if block.is_plain:
        return list(zip(map(_NAME, block.slots), memory, strict=True))
    if block.starts and len(block.slots) == 1 and not block.has_views:
        entry, dtype, _, _ = block.slots[0]
        return [(entry.name, memory[0].view(dtype).resize_(entry.shape))]
    with collector_paused():
        if block.starts:
            return carve_apart(dict(zip(block.starts, memory, strict=True)), placed(block))
        return carve(memory[0], placed(block))
