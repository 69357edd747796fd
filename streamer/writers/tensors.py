"""Records from live tensors, on any device and with any strides, a bounded piece at a time."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch

from streamer.devices import HOST
from streamer.devices.tensors import row_major_bits
from streamer.dtypes import from_torch
from streamer.errors import OptionError, quote
from streamer.regions import View, extent

from .downloads import Downloads
from .records import Chunk, Member, Record


def checked(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors, detached and with all work on them done, so that any thread may read them."""
    if not isinstance(tensors, Mapping):
        raise OptionError(
            f"tensors must map names to tensors, not be a {type(tensors).__name__}; "
            "for a module, pass its state_dict()"
        )
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise OptionError(f"a tensor's name must be a string, not {quote(name)}")
        if fault := _fault(tensor):
            raise OptionError(f"cannot save {quote(name)}: {fault}")
    for card in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.synchronize(card)
    return {str.__str__(name): tensor.detach() for name, tensor in tensors.items()}


def _fault(tensor: object) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"it is a {type(tensor).__name__}; pass a flat mapping of tensors"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__} wraps its values; pass them as plain tensors"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it is sparse, nested or quantized; pass its parts as dense tensors"
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return "it has no values yet (it is lazy, or on the meta device); load or initialise it"
    reach = extent(tensor.shape, tensor.stride())
    needed = (int(tensor.storage_offset()) + reach) * tensor.itemsize
    if reach and (not tensor.data_ptr() or needed > tensor.untyped_storage().nbytes()):
        return "its storage has been freed, as sharded training does; gather it first"
    return None


def records_of(
    tensors: Mapping[str, torch.Tensor], limit: int, keeps_views: bool, downloads: Downloads
) -> list[Record]:
    groups: dict[object, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        plain = keeps_views and tensor.numel() and not (tensor.is_conj() or tensor.is_neg())
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr(), storage.nbytes(), tensor.dtype) if plain else name
        groups.setdefault(key, {})[name] = tensor
    records = []
    for whole, members in map(_whole_of, groups.values()):
        if whole.is_cuda:
            chunks = downloads.book(list(_pieces(whole, limit)))
        else:
            chunks = partial(chunks_of, whole, limit)
        records.append(Record(members, from_torch(whole.dtype), whole.nbytes, chunks))
    return records


def _whole_of(group: dict[str, torch.Tensor]) -> tuple[torch.Tensor, list[Member]]:
    """What must be written for tensors that share a storage, and where each lies in it."""
    name, whole = next(iter(group.items()))
    if len(group) == 1:
        return whole, [Member(name, tuple(whole.shape))]
    starts = {name: int(tensor.storage_offset()) for name, tensor in group.items()}
    first = min(starts.values())
    end = max(starts[name] + extent(t.shape, t.stride()) for name, t in group.items())
    return whole.as_strided((end - first,), (1,), first), [
        Member(name, tuple(tensor.shape), View(starts[name] - first, tensor.stride()))
        for name, tensor in group.items()
    ]


def chunks_of(tensor: torch.Tensor, limit: int) -> Iterator[Chunk]:
    """The values, in row-major order, of a tensor that is not on a GPU."""
    for piece in _pieces(tensor, limit):
        piece = row_major_bits(piece)
        yield Chunk(HOST.bytes_of(piece.cpu()).data, piece if is_on_gpu(piece) else None)


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _pieces(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    if tensor.nbytes <= limit:
        if tensor.nbytes:
            yield tensor
        return
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    rows = limit // (tensor.nbytes // len(tensor))
    for first in range(0, len(tensor), rows or 1):
        if rows:
            yield tensor[first : first + rows]
        else:
            yield from _pieces(tensor[first], limit)
