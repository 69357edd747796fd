"""Copies to and on a GPU, on the current stream, with small tensors taken together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from streamer.dtypes import Cast
from streamer.units import MiB, batches, power_of_two_above

from .base import Run, Scatter
from .ranges import Numbers, addresses_of, copy_ranges, end_to_end
from .tensors import BITS, bytes_reached, reach, to_torch

Pair = tuple[torch.Tensor, torch.Tensor]
"""A destination and its source, of one shape."""

SMALL_BYTES = MiB
"""Below this, a call takes about as long as the copy that it starts."""
BATCH_BYTES = 16 * MiB
_FEW = 8  # Up to this many copies start sooner than one copy followed by a scatter.
_WIDEST = 16


class Scratch:
    """GPU memory that one thread uses again for each scatter, in the order of its stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._held: dict[str, torch.Tensor] = {}

    def take(self, purpose: str, nbytes: int) -> torch.Tensor:
        if purpose not in self._held or self._held[purpose].numel() < nbytes:
            room = power_of_two_above(nbytes)
            self._held[purpose] = torch.empty(room, dtype=torch.uint8, device=self.device)
        return self._held[purpose][:nbytes]


def pairs_of(staged: torch.Tensor, runs: Sequence[Run]) -> list[Pair]:
    """One copy for each destination."""
    pairs, whole = [], staged.nbytes
    for start, _, cast, destinations in runs:
        for destination in map(bytes_reached, destinations):
            nbytes = destination.nbytes
            if cast is None:
                source = staged if nbytes == whole else staged[start : start + nbytes]
            else:
                destination = destination.view(to_torch(cast[1]))
                nbytes = destination.numel() * cast[0].itemsize
                source = staged[start : start + nbytes].view(to_torch(cast[0]))
            pairs.append((destination, source))
            start += nbytes
    return pairs


def scatter(buffers: Sequence[Scatter], scratch: Scratch) -> None:
    """Fill the buffers' destinations. Each run is aligned for its cast."""
    uploads: list[Pair] = []
    for staged, runs in buffers:
        count, casts = 0, False
        for _, _, cast, destinations in runs:
            count += len(destinations)
            casts = casts or cast is not None
        if count <= _FEW and not casts and staged.is_cpu:
            uploads += pairs_of(staged, runs)
        else:
            _scatter_on_gpu(staged, runs, scratch, few=count <= _FEW, casts=casts)
    if uploads:
        # From the host this is a copy for each pair, but with one call and one release of the GIL.
        targets, sources = zip(*uploads, strict=True)
        torch._foreach_copy_(targets, sources, True)


def _scatter_on_gpu(
    staged: torch.Tensor, runs: Sequence[Run], scratch: Scratch, *, few: bool, casts: bool
) -> None:
    if (casts or not few) and staged.device != scratch.device:
        first = runs[0][0] - runs[0][0] % _WIDEST
        wanted = staged[first : _stop(runs)]
        staged = scratch.take("upload", wanted.numel()).copy_(wanted, non_blocking=True)
        runs = [(start - first, nbytes, cast, to) for start, nbytes, cast, to in runs]
    if few:
        for destination, source in pairs_of(staged, runs):
            destination.copy_(source, non_blocking=True)
        return
    by_cast: defaultdict[Cast | None, list[Run]] = defaultdict(list)
    for run in runs:
        by_cast[run[2]].append(run)
    for cast, alike in by_cast.items():
        _scatter_bytes(*(_cast_whole(staged, alike, cast, scratch) if cast else (staged, alike)))


def _cast_whole(
    staged: torch.Tensor, runs: Sequence[Run], cast: Cast, scratch: Scratch
) -> tuple[torch.Tensor, list[Run]]:
    """Cast the runs in one kernel, along with whatever lies between them, which is not used."""
    stored, final = map(to_torch, cast)
    first = runs[0][0]

    def scaled(nbytes: int) -> int:
        return nbytes // stored.itemsize * final.itemsize

    source = staged[first : _stop(runs)]
    result = scratch.take("cast", scaled(source.numel()))
    result.view(final).copy_(source.view(stored))
    return result, [(scaled(start - first), scaled(n), None, to) for start, n, _, to in runs]


def _scatter_bytes(staged: torch.Tensor, runs: Sequence[Run]) -> None:
    starts, lengths, _, groups = zip(*runs, strict=True)
    destinations = [destination for group in groups for destination in group]
    sizes = _sizes_of(destinations)
    # A run's sources lie as they would end to end, but for the gaps before that run.
    gaps = np.array(starts) - end_to_end(0, np.array(lengths))
    sources = end_to_end(staged.data_ptr(), sizes) + np.repeat(gaps, list(map(len, groups)))
    copy_ranges(staged.device, addresses_of(destinations), sources, sizes)


def _stop(runs: Sequence[Run]) -> int:
    start, nbytes, _, _ = runs[-1]
    return start + nbytes


def copy_all(pairs: Iterable[Pair]) -> None:
    """`destination.copy_(source)` for each pair, with small ones on one GPU taken together.

    The number of kernels follows the number of distinct casts and strided layouts.
    """
    groups: defaultdict[object, list[Pair]] = defaultdict(list)
    for destination, source in pairs:
        on_one_gpu = destination.is_cuda and source.device == destination.device
        if not on_one_gpu or source.is_conj() or source.is_neg():
            destination.copy_(source)
            continue
        if not destination.is_contiguous():
            # In the order of its strides, a channels-last or transposed tensor is contiguous.
            order = sorted(range(destination.dim()), key=destination.stride, reverse=True)
            destination, source = destination.permute(order), source.permute(order)
        if reach(source) >= SMALL_BYTES or not destination.is_contiguous():
            _copy_one(destination, source)
        elif source.numel():
            layout = None if source.is_contiguous() else (source.shape, source.stride())
            groups[source.device, source.dtype, destination.dtype, layout].append(
                (destination, source)
            )
    for group in groups.values():
        for batch in batches(group, lambda pair: reach(pair[1]), BATCH_BYTES):
            if len(batch) > 2:
                _copy_alike(batch)
                continue
            for pair in batch:
                _copy_one(*pair)


def clone_all(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    clones = [torch.empty_like(tensor) for tensor in tensors]
    copy_all(zip(clones, tensors, strict=True))
    return clones


def _copied_as(source: torch.Tensor, destination: torch.Tensor) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes for a copy: integers, which keep every bit, unless it is a cast."""
    stored, final = source.dtype, destination.dtype
    return (BITS[stored.itemsize],) * 2 if stored == final else (stored, final)


def _copy_one(destination: torch.Tensor, source: torch.Tensor) -> None:
    stored, final = _copied_as(source, destination)
    destination.view(final).copy_(source.view(stored))


def _copy_alike(pairs: Sequence[Pair]) -> None:
    """Gather the sources, reorder or cast them all in one kernel, and scatter the result."""
    destination, source = pairs[0]
    stored, final = _copied_as(source, destination)
    sources, destinations = [it for _, it in pairs], [it for it, _ in pairs]
    device, addresses, sizes = source.device, addresses_of(sources), _sizes_of(destinations)
    if stored != final or not source.is_contiguous():
        reaches = np.array(list(map(reach, sources)))
        gathered = source.new_empty(int(reaches.sum()) // stored.itemsize, dtype=stored)
        copy_ranges(device, end_to_end(gathered.data_ptr(), reaches), addresses, reaches)
        if not source.is_contiguous():
            stride = (len(gathered) // len(pairs), *source.stride())
            gathered = gathered.as_strided((len(pairs), *source.shape), stride)
        result = gathered.new_empty(gathered.shape, dtype=final).copy_(gathered)
        addresses = end_to_end(result.data_ptr(), sizes)
    copy_ranges(device, addresses_of(destinations), addresses, sizes)


def _sizes_of(tensors: Sequence[torch.Tensor]) -> Numbers:
    return np.array([tensor.nbytes for tensor in tensors])
