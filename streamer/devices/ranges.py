"""Copying many ranges of one GPU's memory in a few kernels, with no call to torch for each.

`torch._foreach_copy_` copies hundreds of tensors in one launch. It is only ever given bytes: it
lacks the rarer dtypes, and passes 16-bit floats through float32, which changes a NaN's bits.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import torch

Numbers = npt.NDArray[np.int64]

_MANY = 256
_turn = threading.RLock()


@contextmanager
def making_tensors(count: int) -> Iterator[None]:
    """Let one thread at a time make or drop many tensors.

    torch releases the GIL for each, so two such threads would spend their time passing it on.
    """
    if count < _MANY:
        yield
        return
    with _turn:
        yield


class RawMemory:
    """GPU addresses that `torch.as_tensor` can take as bytes. The tensor keeps this alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),  # torch refuses the read-only flag.
            "version": 3,
        }


def addresses_of(tensors: Sequence[torch.Tensor]) -> Numbers:
    return np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))


def end_to_end(address: int, sizes: Numbers) -> Numbers:
    """Where ranges of these sizes start, if they follow one another from `address`."""
    return address + np.cumsum(sizes) - sizes


def copy_ranges(
    device: torch.device, destinations: Numbers, sources: Numbers, sizes: Numbers
) -> None:
    """Queue the copies on the current stream. The caller keeps the memory. No range is empty."""
    # Ranges that follow one another on both sides are one range.
    follows = (np.diff(destinations) == sizes[:-1]) & (np.diff(sources) == sizes[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    sizes = np.add.reduceat(sizes, firsts)
    with making_tensors(len(sizes)):
        torch._foreach_copy_(
            _views(device, destinations[firsts], sizes), _views(device, sources[firsts], sizes)
        )


def _views(device: torch.device, addresses: Numbers, sizes: Numbers) -> list[torch.Tensor]:
    """The ranges as tensors, cut from one that spans them all and is itself never touched."""
    lowest = int(addresses.min())
    starts = addresses - lowest
    stops = starts + sizes
    span = torch.as_tensor(RawMemory(lowest, int(stops.max())), device=device)
    order = np.argsort(starts)
    lengths = np.diff(np.column_stack([starts[order], stops[order]]).ravel())
    if (lengths < 0).any():  # Some overlap, as tied tensors do.
        return [span[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
    # One call cuts them all, and the gaps between them, at a fifth of the cost of a slice each.
    kept = lengths > 0
    pieces = span.unsafe_split_with_sizes(lengths[kept].tolist())
    places = (np.cumsum(kept) - 1)[::2][np.argsort(order)]
    return [pieces[place] for place in places.tolist()]
