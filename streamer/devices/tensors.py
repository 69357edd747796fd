"""Between bytes and torch's tensors, in both directions and without a copy."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import torch

from streamer.dtypes import DType
from streamer.errors import FormatError
from streamer.regions import Placed, extent

from .memory import Bytes, Memory

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""By element size, a dtype whose copies keep every bit, and which every device can copy."""

Batch = list[tuple[str, torch.Tensor]]
_Cutter = Callable[[int, int, torch.dtype], torch.Tensor]
"""Given a start, a length in bytes and a dtype, gives a flat tensor with a storage of its own."""


@cache
def to_torch(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise FormatError(
            f"the checkpoint has the dtype {dtype.name!r}, which this torch does not have; "
            "upgrade torch, or exclude those tensors"
        )
    return found


def as_tensor(memory: Memory) -> torch.Tensor:
    return memory if isinstance(memory, torch.Tensor) else torch.from_numpy(memory)


def is_plain(tensor: torch.Tensor) -> bool:
    """Its storage holds its values, which is not so of quantised, sparse or distributed ones."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def reach(tensor: torch.Tensor) -> int:
    """The number of bytes from a tensor's first element to its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return extent(tensor.shape, tensor.stride()) * tensor.itemsize


def bytes_reached(tensor: torch.Tensor) -> torch.Tensor:
    """Its storage from its first element to its last, as flat bytes."""
    if tensor.stride() == (1,):
        return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)
    return tensor.as_strided((reach(tensor) // tensor.itemsize,), (1,)).view(torch.uint8)


def row_major_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Its values as flat bytes. They are copied only if they do not lie so already."""
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.view(BITS[tensor.itemsize]).contiguous()
    return bytes_reached(tensor)


def tensors_from_block(block: Memory, placed: Iterable[Placed]) -> Batch:
    """Give each tensor a storage of its own. Those that share one must be adjacent in `placed`."""
    if isinstance(block, torch.Tensor):
        return _tensors(_storage_cutter(block), block.device, placed)
    return _tensors(_host_cutter(block), "cpu", placed)


def tensors_from_storages(storages: Mapping[int, torch.Tensor], placed: Iterable[Placed]) -> Batch:
    """The same for a block whose storages are allocations of their own, given by their starts."""
    return _tensors(lambda start, _, dtype: storages[start].view(dtype), storages[0].device, placed)


def _tensors(cut: _Cutter, device: torch.device | str, placed: Iterable[Placed]) -> Batch:
    tensors = []
    whole = last_start = last_bytes = last_dtype = None
    shaped: dict[tuple[int, ...], torch.Tensor] = {}
    for name, dtype, shape, start, nbytes, view in placed:
        if not nbytes:
            # Make it from bytes, since deterministic mode has no fill for the rarer dtypes.
            empty = torch.empty(0, dtype=torch.uint8, device=device)
            tensors.append((name, empty.view(to_torch(dtype)).reshape(shape)))
            continue
        if whole is None or start != last_start or nbytes != last_bytes or dtype is not last_dtype:
            whole = cut(start, nbytes, to_torch(dtype))
            last_start, last_bytes, last_dtype = start, nbytes, dtype
            if view is None and shape:
                # Resize it in place, at half the cost of a view. Its size is the same. torch takes
                # a shape from a tensor faster than from numbers.
                if (like := shaped.get(shape)) is None:
                    shaped[shape] = whole.resize_(*shape)
                else:
                    whole.resize_as_(like)
                tensors.append((name, whole))
                continue
        if view is None:
            tensors.append((name, whole.view(shape)))
        else:
            tensors.append((name, whole.as_strided(shape, view.stride, view.offset)))
    return tensors


def _host_cutter(block: Bytes) -> _Cutter:
    memory = block.data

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
