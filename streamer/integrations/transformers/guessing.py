"""Not waiting for the dry run, where a model will most likely take each tensor as it is stored.

transformers spends longer on its first model of a process than a warm file takes to read. A wrong
guess costs time, and never changes a result.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate

import torch

from streamer import Checkpoint, Inspection, Read

from ..request import Request
from .builder import ModelBuilder

_AHEAD_BYTES = 4 << 30  # About what can be read during a dry run. It bounds a wrong guess too.
_OBSERVERS = ("transform", "progress", "group", "verify")

Tensors = dict[str, torch.Tensor]


def is_wanted_as_stored(builder: ModelBuilder, info: Inspection, request: Request) -> bool:
    """Whether to guess so. Only for the host, and only where nothing would notice a spare read."""
    options, tensors = request.options, info.tensors.values()
    return (
        not (builder.quantised or builder.has_device_map or any(map(options.get, _OBSERVERS)))
        and str(options["device"]) in ("None", "cpu")
        and builder.model_class.__name__ in (builder.config.architectures or ())
        and all(it.dtype == builder.dtype and not it.tied_to for it in tensors)
    )


@contextmanager
def reading_ahead(checkpoint: Checkpoint, guess: bool) -> Iterator[Callable[[list[Read]], Tensors]]:
    """With `guess`, start on the first tensors now. Gives a function that does the chosen reads."""
    stored = checkpoint.info.tensors
    sizes = accumulate(it.bytes for it in stored.values()) if guess else ()
    names = [name for name, size in zip(stored, sizes, strict=False) if size <= _AHEAD_BYTES]

    def read(reads: list[Read]) -> Tensors:
        early = ahead.pop().result() if ahead else {}
        same = (it.name for it in reads if it.dtype in (None, stored[it.name].dtype))
        early = {name: early[name] for name in same if name in early}
        rest = [it for it in reads if it.name not in early]
        return early | (read_all(checkpoint, rest) if rest or not early else {})

    with ThreadPoolExecutor(1) as pool:
        ahead = [pool.submit(read_all, checkpoint, list(map(Read, names)))] if names else []
        try:
            yield read
        finally:
            if ahead:  # The dry run has refused the checkpoint.
                checkpoint.close()
                ahead.clear()


def read_all(checkpoint: Checkpoint, reads: Sequence[Read]) -> Tensors:
    return dict(zip((it.name for it in reads), checkpoint.read(reads), strict=True))
