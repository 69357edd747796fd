"""Every CUDA runtime call of the pipeline. (Sharing between processes is in `vmm`.)"""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch

from streamer.dtypes import UINT8
from streamer.errors import BudgetError, DeviceError
from streamer.units import MiB, align, format_size

from . import copies
from .accelerator import Accelerator, map_cuda_errors
from .base import Device, Event, Scatter, Shaped
from .copies import Pair
from .memory import Bytes, address_of
from .pinned import PinnedPool, cpus_near
from .ranges import making_tensors
from .tensors import to_torch

_REGISTER_PORTABLE = 1  # Pinned for every GPU, not just the current one.
_HIGH_PRIORITY = -1  # So that a scatter gets the next free multiprocessor on a busy GPU.
_ROUNDING = 512  # torch's caching allocator rounds every size up to a multiple of this.
_LARGE_BYTES = MiB  # It keeps larger allocations in a pool of their own.


class Gpu:
    """What this process keeps for one GPU between loads. Get it from `gpu`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.copy_stream = self._new_stream()
        self.pool = PinnedPool(self.pin, self.unpin, cpus_near(_pci_address(index)))

    @cached_property
    def collective_stream(self) -> torch.cuda.Stream:
        """So that a collective queues behind neither the caller's kernels nor our copies."""
        return self._new_stream()

    def pin(self, memory: Bytes) -> None:
        # Not `pin_memory()`, which rounds up to a power of two and never gives the memory back.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with map_cuda_errors(), torch.cuda.device(self.index):
            code = runtime.cudaHostRegister(address_of(memory), memory.nbytes, _REGISTER_PORTABLE)
        if int(code):
            raise BudgetError(
                f"cannot pin {format_size(memory.nbytes)} of host memory (CUDA error {int(code)}); "
                "lower Config.staging_bytes, or raise `ulimit -l`"
            )

    def unpin(self, memory: Bytes) -> None:
        with map_cuda_errors(), torch.cuda.device(self.index):
            torch.cuda.cudart().cudaHostUnregister(address_of(memory))  # type: ignore[no-untyped-call]

    def _new_stream(self) -> torch.cuda.Stream:
        with map_cuda_errors(), torch.cuda.device(self.index):
            return torch.cuda.Stream(priority=_HIGH_PRIORITY)  # type: ignore[no-untyped-call]


_gpus: dict[int, Gpu] = {}
# A forked child has neither the streams nor the pinned pages, and a pool's lock may be held.
os.register_at_fork(after_in_child=_gpus.clear)


def gpu(index: int) -> Gpu:
    return _gpus.get(index) or _gpus.setdefault(index, Gpu(index))


class _AllocatorStats(NamedTuple):
    """The caching allocator's own figures."""

    allocations: int
    frees: int
    cached_bytes: int
    splits: bool
    """It cuts cached memory of any size, as it does unless `max_split_size_mb` is set."""


class CudaDevice(Accelerator):
    """A GPU, as seen from the thread that makes this object.

    Tensors are allocated on that thread's current stream, so that the caching allocator treats
    them as the caller's own, and are filled on the GPU's copy stream. That stream serves every
    load, so it never waits for a caller: the thread that allocates does.
    """

    index: int

    def __init__(self, index: int | None) -> None:
        self.index = _require_gpu(index)
        self.name = f"cuda:{self.index}"
        self._device = torch.device("cuda", self.index)
        self._gpu = gpu(self.index)
        self.pool = self._gpu.pool
        self._callers = _current_stream(self.index)
        self._thread = threading.local()
        self._allocating = threading.RLock()
        self._followed: _AllocatorStats | None = None
        """The figures from just before the latest wait for the caller, and our own part since."""

    def reopened(self) -> Device:
        return CudaDevice(self.index)

    def available(self) -> int:
        return self._memory()[0] + self._allocator_stats().cached_bytes

    def used(self) -> int:
        free, total = self._memory()
        return total - free

    def allocate(self, nbytes: int) -> torch.Tensor:
        return self.allocate_all([((nbytes,), UINT8)])[0]

    def allocate_all(self, wanted: Sequence[Shaped], kept: bool = False) -> list[torch.Tensor]:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in wanted]
        with self._allocating, map_cuda_errors(), using(self._callers):
            if torch.are_deterministic_algorithms_enabled():
                # `torch.empty` then queues a fill, which it lacks for the rarer dtypes.
                flat = self._empty([((nbytes,), UINT8) for nbytes in sizes])
                self.follow_caller()
                pairs = zip(flat, wanted, strict=True)
                return [it.view(to_torch(dtype)).view(shape) for it, (shape, dtype) in pairs]
            memory, reserved = self._by_size(wanted, sizes) if kept else (self._empty(wanted), 0)
            if self._may_be_in_use(len(sizes) - sizes.count(0) + reserved, reserved):
                self.follow_caller()
        return memory

    def scratch(self, nbytes: int) -> torch.Tensor:
        with map_cuda_errors(), using(self._gpu.copy_stream):
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def follow_caller(self) -> None:
        with self._allocating:
            before = self._allocator_stats()
            _wait_for(self._callers)
            self._followed = before

    @contextmanager
    def copying(self) -> Iterator[None]:
        self._thread.scratch = copies.Scratch(self._device)
        try:
            with map_cuda_errors(), using(self._gpu.copy_stream), super().copying():
                yield
        finally:
            del self._thread.scratch

    def copy(self, pairs: Sequence[Pair]) -> Event:
        copies.copy_all(pairs)
        return _record(self._gpu.copy_stream)

    def scatter(self, buffers: Sequence[Scatter]) -> Event:
        copies.scatter(buffers, self._thread.scratch)
        return _record(self._gpu.copy_stream)

    def drain(self) -> None:
        _wait_for(self._gpu.copy_stream)

    def _empty(self, wanted: Sequence[Shaped]) -> list[torch.Tensor]:
        empty, device = torch.empty, self._device
        with making_tensors(len(wanted)):
            # Unpack the shape, which torch parses faster than a tuple.
            return [
                empty(*shape or [()], dtype=to_torch(dtype), device=device)
                for shape, dtype in wanted
            ]

    def _by_size(
        self, wanted: Sequence[Shaped], sizes: Sequence[int]
    ) -> tuple[list[torch.Tensor], int]:
        """Cut large tensors of one size from one stretch, and count the stretches.

        A stretch goes back to the driver only when all of it is free. Tensors of one size, such as
        experts, tend to be dropped together, so that few stretches are left part empty.
        """
        if (
            max(sizes) <= _LARGE_BYTES
            or not _is_native()
            or not (stats := self._allocator_stats()).splits
        ):
            return self._empty(wanted), 0
        alike: defaultdict[int, list[int]] = defaultdict(list)
        for number, nbytes in enumerate(sizes):
            alike[nbytes if nbytes > _LARGE_BYTES else 0].append(number)
        memory: dict[int, torch.Tensor] = {}
        reserved, cached = 0, stats.cached_bytes
        for nbytes, numbers in sorted(alike.items(), reverse=True):
            stretch = len(numbers) * align(nbytes, _ROUNDING)
            if stretch <= cached:  # What torch has cached may serve them.
                cached -= stretch
            elif len(numbers) > 2:
                reserved += self._reserve(stretch)
            memory.update(zip(numbers, self._empty([wanted[n] for n in numbers]), strict=True))
        return [memory[number] for number in range(len(wanted))], reserved

    def _reserve(self, nbytes: int) -> bool:
        """Leave a stretch in the allocator's cache. False if there is no room for it."""
        with suppress(torch.OutOfMemoryError):
            torch.empty(nbytes, dtype=torch.uint8, device=self._device)
            return True
        return False

    def _may_be_in_use(self, allocations: int, frees: int) -> bool:
        """Whether the caller's stream may have work queued on memory that was just allocated.

        The allocator recycles memory at once, so it may if any was freed since the latest wait.
        The arguments are this thread's own allocations and frees since it last asked.
        """
        if self._followed is None or not _is_native():
            return True
        before, self._followed = self._followed, self._allocator_stats()
        was_reset = self._followed.allocations < before.allocations + allocations
        return was_reset or self._followed.frees != before.frees + frees

    def _allocator_stats(self) -> _AllocatorStats:
        with map_cuda_errors():
            stats = torch.cuda.memory_stats_as_nested_dict(self.index)
        calls = stats["allocation"]["all"]
        reserved, used = (
            stats[f"{it}_bytes"]["all"]["current"] for it in ("reserved", "allocated")
        )
        splits = stats["max_split_size"] <= 0
        return _AllocatorStats(calls["allocated"], calls["freed"], reserved - used, splits)

    def _memory(self) -> tuple[int, int]:
        with map_cuda_errors():
            return torch.cuda.mem_get_info(self.index)


@contextmanager
def using(stream: torch.cuda.Stream) -> Iterator[None]:
    """Make a stream and its GPU current on this thread."""
    # Set the GPU first, since a new thread starts on GPU 0 and must not make a context there.
    with torch.cuda.device(stream.device_index), torch.cuda.stream(stream):
        yield


def current_streams(device: Device) -> list[torch.cuda.Stream]:
    """What a new thread must make current, in this order, to queue its work as this one does.

    The last is the stream of `device` or, if that is the host, of the current GPU.
    """
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    main = device.index if isinstance(device, CudaDevice) else torch.cuda.current_device()
    has_context = cast(Any, torch._C)._cuda_hasPrimaryContext  # Only CUDA builds have this.
    in_use = filter(has_context, range(torch.cuda.device_count()))
    streams = map(_current_stream, sorted(in_use, key=lambda index: index == main))
    # A new thread has the default streams, whose handle is 0, already.
    return [stream for stream in streams if stream.cuda_stream or stream.device_index == main]


def _current_stream(index: int) -> torch.cuda.Stream:
    # The first such call asks the current GPU about streams, which would make a context there.
    with map_cuda_errors(), torch.cuda.device(index):
        return torch.cuda.current_stream(index)


def _record(stream: torch.cuda.Stream) -> torch.cuda.Event:
    # Make it a blocking event, or waiting for it would spin a core.
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


def _wait_for(stream: torch.cuda.Stream) -> None:
    with map_cuda_errors(), torch.cuda.device(stream.device_index):
        if not stream.query():
            _record(stream).synchronize()


def _is_native() -> bool:
    """Whether torch's own allocator is in use. Others count no frees, and may queue the call."""
    return torch.cuda.get_allocator_backend() == "native"


def _pci_address(index: int) -> str:
    """The GPU's PCI address, or an empty string if this torch does not report it."""
    with map_cuda_errors():
        found: Any = torch.cuda.get_device_properties(index)
    if not hasattr(found, "pci_bus_id"):
        return ""
    return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_uuid(index: int) -> str:
    """A name for the GPU that all processes agree on, however each numbers them."""
    with map_cuda_errors():
        return str(torch.cuda.get_device_properties(index).uuid)


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for this thread's work on these tensors, so that any stream may use them."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        with map_cuda_errors():
            torch.cuda.current_stream(device).synchronize()


def _require_gpu(index: int | None) -> int:
    count = gpu_count()
    if not count:
        cause = "no GPU is visible" if torch.version.cuda else "this torch was built without CUDA"
        raise DeviceError(f"cannot load to cuda: {cause}; fix that, or ask for device='cpu'")
    if index is not None and index >= count:
        raise DeviceError(f"cannot load to cuda:{index}: choose from cuda:0 to cuda:{count - 1}")
    with map_cuda_errors():
        return torch.cuda.current_device() if index is None else index
