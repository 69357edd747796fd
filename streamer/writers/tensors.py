"""The storages of live tensors, on any device and with any strides, a bounded chunk at a time."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch

from streamer.devices import HOST, Device, open_device
from streamer.devices.copies import SMALL_BYTES, copy_all
from streamer.devices.gds import Gds
from streamer.devices.tensors import as_tensor, row_major_bits
from streamer.dtypes import from_torch
from streamer.errors import OptionError, quote
from streamer.regions import View, extent
from streamer.runtime.job import Job
from streamer.transfer.pool import Pool
from streamer.units import align, power_of_two_above

from .base import Chunks, OutputStorage, OutputTensor
from .options import SaveOptions

_BUFFERS = 4  # One for each thread that writes.
_ALIGNMENT = 16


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
        if refusal := _refusal(tensor):
            raise OptionError(f"cannot save {quote(name)}: {refusal}")
    for gpu in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.synchronize(gpu)
    return {str.__str__(name): tensor.detach() for name, tensor in tensors.items()}


def _refusal(tensor: object) -> str | None:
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


def gds_for(tensors: Mapping[str, torch.Tensor], options: SaveOptions) -> Gds | None:
    """GPUDirect Storage, if it was asked for and this save can use it."""
    if not options.config.gds:
        return None
    gds = Gds()
    if not any(map(is_on_gpu, tensors.values())):
        gds.give_up("no tensor is on a GPU")
    elif options.remote:
        gds.give_up(f"{options.path} is not on a local file system")
    elif options.key is not None:
        gds.give_up("encryption runs on the host")
    return gds if gds.working else None


def storages_of(
    job: Job, tensors: Mapping[str, torch.Tensor], options: SaveOptions
) -> list[OutputStorage]:
    limit, keeps_views = options.chunk_bytes, options.keeps_views
    groups: dict[object, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        plain = keeps_views and tensor.numel() and not (tensor.is_conj() or tensor.is_neg())
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr(), storage.nbytes(), tensor.dtype) if plain else name
        groups.setdefault(key, {})[name] = tensor
    storages, downloader = [], _Downloader(job, limit)
    for whole, views in map(_whole_of, groups.values()):
        chunks = downloader.add(whole) if whole.is_cuda else partial(host_chunks, whole, limit)
        storages.append(OutputStorage(views, from_torch(whole.dtype), whole.nbytes, chunks))
    return storages


def _whole_of(group: dict[str, torch.Tensor]) -> tuple[torch.Tensor, list[OutputTensor]]:
    """What must be written for tensors that share a storage, and where each lies in it."""
    name, whole = next(iter(group.items()))
    if len(group) == 1:
        return whole, [OutputTensor(name, tuple(whole.shape))]
    starts = {name: int(tensor.storage_offset()) for name, tensor in group.items()}
    first = min(starts.values())
    end = max(starts[name] + extent(t.shape, t.stride()) for name, t in group.items())
    return whole.as_strided((end - first,), (1,), first), [
        OutputTensor(name, tuple(tensor.shape), View(starts[name] - first, tensor.stride()))
        for name, tensor in group.items()
    ]


def host_chunks(tensor: torch.Tensor, limit: int) -> Chunks:
    """The values, in row-major order, of a tensor that is not on a GPU."""
    for part in _slices(tensor, limit):
        part = row_major_bits(part)
        yield HOST.bytes_of(part.cpu()).data, part if is_on_gpu(part) else None


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _slices(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """The tensor in row-major order, in parts of at most `limit` bytes."""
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
            yield from _slices(tensor[first], limit)


@dataclass
class _Batch:
    """Small tensors of one GPU, which are downloaded when the first of them is needed."""

    tensors: list[torch.Tensor] = field(default_factory=list)
    nbytes: int = 0
    chunks: dict[int, tuple[memoryview, torch.Tensor]] | None = None
    """Those that are downloaded, and are still to be written."""
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _Downloader:
    """Copies GPU tensors to the host through pinned buffers, and small ones together.

    `add` every tensor first, in the order of writing. Then any thread may take their chunks.
    """

    _job: Job
    _limit: int
    _filling: dict[torch.device, _Batch] = field(default_factory=dict)
    _longest: int = 0
    _count: int = 0

    def add(self, whole: torch.Tensor) -> Callable[[], Chunks]:
        parts = list(_slices(whole, self._limit))
        if len(parts) != 1 or parts[0].nbytes >= SMALL_BYTES:
            self._count += len(parts)
            self._longest = max([self._longest, *(part.nbytes for part in parts)])
            return partial(self._one_by_one, parts)
        tensor, size = parts[0], align(parts[0].nbytes, _ALIGNMENT)
        batch = self._filling.get(tensor.device)
        if batch is None or batch.nbytes + size > self._limit:
            batch = self._filling[tensor.device] = _Batch()
            self._count += 1
        batch.tensors.append(tensor)
        batch.nbytes += size
        self._longest = max(self._longest, batch.nbytes)
        return partial(self._from_batch, batch, len(batch.tensors) - 1)

    def _one_by_one(self, parts: Sequence[torch.Tensor]) -> Chunks:
        for part in parts:
            device, pool = self._open(part.device)
            with pool.borrowed() as buffer:
                with device.copying():
                    on_gpu = row_major_bits(part)
                    buffer.tensor[: part.nbytes].copy_(on_gpu, non_blocking=True)
                yield buffer.view[: part.nbytes], on_gpu

    def _from_batch(self, batch: _Batch, number: int) -> Chunks:
        with batch.lock:
            if batch.chunks is None:
                batch.chunks = dict(enumerate(self._together(batch.tensors)))
        yield batch.chunks.pop(number)

    def _together(self, tensors: Sequence[torch.Tensor]) -> list[tuple[memoryview, torch.Tensor]]:
        *starts, nbytes = accumulate((align(it.nbytes, _ALIGNMENT) for it in tensors), initial=0)
        spans = [slice(at, at + it.nbytes) for at, it in zip(starts, tensors, strict=True)]
        device, pool = self._open(tensors[0].device)
        with pool.borrowed() as buffer:
            with device.copying():
                packed = as_tensor(device.scratch(nbytes))
                copy_all(
                    (packed[span].view(tensor.dtype).view(tensor.shape), tensor)
                    for span, tensor in zip(spans, tensors, strict=True)
                )
                buffer.tensor[:nbytes].copy_(packed, non_blocking=True)
            # Copy it out of the pool, since other threads may write some of these much later.
            data = memoryview(bytearray(buffer.view[:nbytes]))
        return [(data[span], packed[span]) for span in spans]

    def _open(self, gpu: torch.device) -> tuple[Device, Pool]:
        """One pool, made for the first GPU to ask, serves all GPUs."""
        device = self._job.shared(gpu, partial(open_device, gpu))

        def open_pool() -> Pool:
            size = min(self._limit, power_of_two_above(self._longest))
            pool = Pool(self._job, device, size, min(self._count, _BUFFERS))
            self._job.add_cleanup(pool.close)
            return pool

        return device, self._job.shared(Pool, open_pool)
