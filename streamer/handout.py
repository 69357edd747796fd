"""From complete blocks to the tensors that the caller gets."""

from collections.abc import Callable

import torch

from .blocks import Block
from .caller import Transform
from .carve import Placed, carve
from .collector import collector_paused
from .errors import OptionError, quote
from .memory import trim_heap
from .sizes import MiB
from .transfer import Receive

Batch = list[tuple[str, torch.Tensor]]
Deliver = Callable[[Batch, Callable[[], None]], None]
"""Given tensors, and a function to call once they are consumed. Called on a worker thread."""


def placed(block: Block, base: int = 0) -> list[Placed]:
    return [
        (entry.name, dtype, entry.shape, base + start, nbytes, entry.view)
        for entry, dtype, start, nbytes in block.slots
    ]


def receiver(deliver: Deliver, transform: Transform | None) -> Receive:
    def receive(block: Block, memory: torch.Tensor, release: Callable[[], None]) -> None:
        if block.into is not None:
            batch = [(block.slots[0].entry.name, block.into)]
        else:
            with collector_paused():
                batch = carve(memory, placed(block))
        deliver(transformed(batch, transform), release)

    return receive


def transformed(batch: Batch, transform: Transform | None) -> Batch:
    if transform is None:
        return batch
    results = []
    for name, tensor in batch:
        result = transform(name, tensor)
        if tensor.is_cpu and tensor.nbytes >= MiB:
            # Its temporaries leave holes between its results, which would grow with every layer.
            trim_heap()
        if not isinstance(result, torch.Tensor):
            raise OptionError(
                f"transform returned {type(result).__name__} for {quote(name)}; return a tensor"
            )
        results.append((name, result))
    return results
