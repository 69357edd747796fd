"""A device whose memory is torch tensors, and whose copies end after they return."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from streamer.dtypes import UINT8
from streamer.errors import BudgetError, DeviceError
from streamer.regions import extent

from .base import Device, Event, Scatter, Shaped, StridedCopy
from .copies import Pair, pairs_of
from .host import HOST
from .memory import Bytes
from .tensors import BITS, bytes_reached, to_torch


class Accelerator(Device):
    """Its defaults make one copy for each destination, through `copy`."""

    alignment = 256
    is_host = False

    @abstractmethod
    def allocate(self, nbytes: int) -> torch.Tensor: ...

    @abstractmethod
    def copy(self, pairs: Sequence[Pair]) -> Event:
        """Start copying each pair, casting where their dtypes differ. Call it while `copying`."""

    def allocate_all(self, wanted: Sequence[Shaped], kept: bool = False) -> list[torch.Tensor]:
        flat = (self.allocate(math.prod(shape) * dtype.itemsize) for shape, dtype in wanted)
        return [
            it if (shape, dtype) == (it.shape, UINT8) else it.view(to_torch(dtype)).view(shape)
            for it, (shape, dtype) in zip(flat, wanted, strict=True)
        ]

    def bytes_of(self, tensor: Any) -> torch.Tensor:
        return bytes_reached(tensor)

    def to_host(self, memory: Any) -> Bytes:
        return HOST.bytes_of(memory.cpu())

    @contextmanager
    def copying(self) -> Iterator[None]:
        with map_cuda_errors(), super().copying():
            yield

    def scatter(self, buffers: Sequence[Scatter]) -> Event:
        return self.copy([pair for buffer in buffers for pair in pairs_of(*buffer)])

    def gather(self, copies: Sequence[StridedCopy]) -> Event:
        pairs = []
        for destination, source, region, cast in copies:
            sizes, strides, steps = zip(*region.axes or [(1, 0, 0)], strict=True)
            stored, final = map(to_torch, cast) if cast else [BITS[region.itemsize]] * 2
            into = _strided(destination, region.start, final, sizes, steps)
            pairs.append((into, _strided(source, region.offset, stored, sizes, strides)))
        return self.copy(pairs)


@contextmanager
def map_cuda_errors() -> Iterator[None]:
    """Turn CUDA errors, which torch raises as `RuntimeError`, into ours."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "out of memory" in cause:
            raise BudgetError(f"{cause[:300]}; free some, or load in a narrower dtype") from None
        raise DeviceError(f"the GPU failed: {cause}; check it with `streamer doctor`") from error


def _strided(
    memory: torch.Tensor,
    start: int,
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    """Elements of some bytes, with `start` and `strides` counted in bytes."""
    steps = [stride // dtype.itemsize for stride in strides]
    flat = memory[start : start + extent(sizes, steps) * dtype.itemsize].view(dtype)
    return flat.as_strided(sizes, steps)
