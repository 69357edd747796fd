"""Bringing GPU tensors to the host for a save: through pinned buffers, and small ones together."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch

from streamer.devices import Device, open_device
from streamer.devices.copies import SMALL_BYTES, copy_all
from streamer.devices.tensors import as_tensor, row_major_bits
from streamer.runtime.job import Job
from streamer.transfer.pool import Pool
from streamer.units import align, power_of_two_above

from .records import Chunk

_BUFFERS = 4  # One for each thread that writes.
_ALIGNMENT = 16


@dataclass
class _Batch:
    """Small tensors of one GPU, which come down when the first of them is asked for."""

    tensors: list[torch.Tensor] = field(default_factory=list)
    nbytes: int = 0
    chunks: dict[int, Chunk] | None = None
    """Those that have come down, and are still to be written."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class Downloads:
    """Book every tensor first, in the order of writing. Then any thread may take their chunks."""

    def __init__(self, job: Job, limit: int) -> None:
        self._job = job
        self._limit = limit
        self._filling: dict[torch.device, _Batch] = {}
        self._longest = self._count = 0

    def book(self, pieces: Sequence[torch.Tensor]) -> Callable[[], Iterator[Chunk]]:
        """`pieces` are one tensor's, in order, and none is larger than the limit."""
        if len(pieces) != 1 or pieces[0].nbytes >= SMALL_BYTES:
            self._count += len(pieces)
            self._longest = max([self._longest, *(piece.nbytes for piece in pieces)])
            return partial(self._one_by_one, pieces)
        tensor, size = pieces[0], align(pieces[0].nbytes, _ALIGNMENT)
        batch = self._filling.get(tensor.device)
        if batch is None or batch.nbytes + size > self._limit:
            batch = self._filling[tensor.device] = _Batch()
            self._count += 1
        batch.tensors.append(tensor)
        batch.nbytes += size
        self._longest = max(self._longest, batch.nbytes)
        return partial(self._from_batch, batch, len(batch.tensors) - 1)

    def _one_by_one(self, pieces: Sequence[torch.Tensor]) -> Iterator[Chunk]:
        for piece in pieces:
            device = self._device_of(piece)
            with self._pool_for(device).borrowed() as buffer:
                with device.copying():
                    on_gpu = row_major_bits(piece)
                    buffer.tensor[: piece.nbytes].copy_(on_gpu, non_blocking=True)
                yield Chunk(buffer.view[: piece.nbytes], on_gpu)

    def _from_batch(self, batch: _Batch, number: int) -> Iterator[Chunk]:
        with batch.lock:
            if batch.chunks is None:
                batch.chunks = dict(enumerate(self._together(batch.tensors)))
        yield batch.chunks.pop(number)

    def _together(self, tensors: Sequence[torch.Tensor]) -> list[Chunk]:
        *starts, nbytes = accumulate((align(it.nbytes, _ALIGNMENT) for it in tensors), initial=0)
        spans = [slice(at, at + it.nbytes) for at, it in zip(starts, tensors, strict=True)]
        device = self._device_of(tensors[0])
        with self._pool_for(device).borrowed() as buffer:
            with device.copying():
                packed = as_tensor(device.scratch(nbytes))
                copy_all(
                    (packed[span].view(tensor.dtype).view(tensor.shape), tensor)
                    for span, tensor in zip(spans, tensors, strict=True)
                )
                buffer.tensor[:nbytes].copy_(packed, non_blocking=True)
            # A copy, since other threads may write some of these much later.
            data = memoryview(bytearray(buffer.view[:nbytes]))
        return [Chunk(data[span], packed[span]) for span in spans]

    def _device_of(self, tensor: torch.Tensor) -> Device:
        return self._job.shared(tensor.device, partial(open_device, tensor.device))

    def _pool_for(self, device: Device) -> Pool:
        """That of the first GPU to ask serves them all."""

        def open_pool() -> Pool:
            size = min(self._limit, power_of_two_above(self._longest))
            pool = Pool(self._job, device, size, min(self._count, _BUFFERS))
            self._job.add_cleanup(pool.close)
            return pool

        return self._job.shared(Pool, open_pool)
