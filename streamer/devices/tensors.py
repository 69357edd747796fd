"""Making tensors out of a block's bytes, each with a storage of its own and without a copy."""

from collections.abc import Callable, Iterable, Mapping

import torch

from streamer.formats.index import View

from .host import host_bytes

_Cutter = Callable[[int, int, torch.dtype], torch.Tensor]
Placed = tuple[str, torch.dtype, tuple[int, ...], int, int, View | None]
"""A tensor's name, dtype and shape, its storage's start and length in a block, and its view."""


def carve(block: torch.Tensor, placed: Iterable[Placed]) -> list[tuple[str, torch.Tensor]]:
    """Tensors that share a storage must be adjacent in `placed`."""
    return _carve(_host_cutter(block) if block.is_cpu else _storage_cutter(block), block, placed)


def carve_apart(
    storages: Mapping[int, torch.Tensor], placed: Iterable[Placed]
) -> list[tuple[str, torch.Tensor]]:
    """The same for a block whose storages are allocations of their own, given by their starts."""
    return _carve(lambda start, _, dtype: storages[start].view(dtype), storages[0], placed)


def _carve(
    cut: _Cutter, block: torch.Tensor, placed: Iterable[Placed]
) -> list[tuple[str, torch.Tensor]]:
    tensors = []
    whole = last_start = last_bytes = last_dtype = None
    for name, dtype, shape, start, nbytes, view in placed:
        if not nbytes:
            # Not `torch.empty`, whose deterministic mode has no fill for the rarer dtypes.
            tensors.append((name, block.new_empty(0).view(dtype).reshape(shape)))
            continue
        if whole is None or start != last_start or nbytes != last_bytes or dtype is not last_dtype:
            whole = cut(start, nbytes, dtype)
            last_start, last_bytes, last_dtype = start, nbytes, dtype
            if view is None and shape:
                # Half the cost of a view, and the size is the same, so nothing moves.
                tensors.append((name, whole.resize_(*shape)))
                continue
        if view is None:
            tensors.append((name, whole.view(shape)))
        else:
            tensors.append((name, whole.as_strided(shape, view.stride, view.offset)))
    return tensors


def _host_cutter(block: torch.Tensor) -> _Cutter:
    memory = host_bytes(block)

    def cut(start: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.frombuffer(memory, dtype=dtype, count=nbytes // dtype.itemsize, offset=start)

    return cut


def _storage_cutter(block: torch.Tensor) -> _Cutter:
    storage, base = block.untyped_storage(), int(block.storage_offset())

    def cut(start: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        # A slice of a storage is a new storage that keeps the whole alive.
        piece = storage[base + start : base + start + nbytes]
        return torch.empty(0, dtype=dtype, device=block.device).set_(piece)

    return cut
