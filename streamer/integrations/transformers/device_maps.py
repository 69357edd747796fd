"""Following transformers' `device_map` with our own transfer, so that weights skip host memory."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch

from streamer.devices import HOST, Device, cuda, open_device
from streamer.devices.copies import BATCH_BYTES, bytes_reached
from streamer.nn.holders import is_plain
from streamer.runtime.job import Job
from streamer.transfer.pool import Pool
from streamer.units import power_of_two_below

_THREADS = 4  # As many as transformers moves tensors on.


def open_devices(device_map: Mapping[str, Any]) -> dict[str, Device]:
    """The same map of our devices. All but a GPU's share goes by way of the host."""
    gpus: dict[str, Device] = {}

    def opened(place: Any) -> Device:
        if not _is_gpu(place):
            return HOST
        device = open_device(place)
        return gpus.setdefault(device.name, device)

    return {name: opened(place) for name, place in device_map.items()}


class Uploader:
    """Takes host tensors to a GPU through its pinned pool, when transformers asks for each.

    That is for loads whose places are not known beforehand, as under a quantiser.
    """

    def __init__(self, job: Job, tensors: Iterable[torch.Tensor]) -> None:
        self._job = job
        largest = max((it.nbytes for it in tensors if is_plain(it)), default=1)
        most = min(BATCH_BYTES, job.config.staging_bytes // _THREADS)
        self._buffer_bytes = power_of_two_below(min(2 * max(largest, 1), most))

    def move(self, tensor: torch.Tensor, place: Any) -> torch.Tensor:
        plain = type(tensor) is torch.Tensor and is_plain(tensor) and tensor.is_contiguous()
        if not (plain and tensor.is_cpu and tensor.numel() and _is_gpu(place)):
            return tensor.to(place)
        moved = torch.empty_like(tensor, device=place)
        pool = self._job.shared(Pool, partial(self._open_pool, moved.device))
        pool.upload(bytes_reached(moved), bytes_reached(tensor.detach()))
        return moved

    def _open_pool(self, place: torch.device) -> Pool:
        pool = Pool(self._job, open_device(place), self._buffer_bytes, _THREADS)
        self._job.add_cleanup(pool.close)
        return pool


def _is_gpu(place: Any) -> bool:
    return (isinstance(place, int) or str(place).startswith("cuda")) and cuda.gpu_count() > 0
