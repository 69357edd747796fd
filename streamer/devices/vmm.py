"""Every CUDA driver call: GPU memory that travels between processes as a file descriptor.

Unlike CUDA IPC, it needs no shared PID or IPC namespace, can be mapped read-only, and lives until
its last holder lets go.
"""

import os
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from streamer.errors import BudgetError, DeviceError
from streamer.units import align

from .accelerator import map_cuda_errors
from .ranges import RawMemory

_read_only: "weakref.WeakKeyDictionary[RawMemory, range]" = weakref.WeakKeyDictionary()


def is_read_only(address: int) -> bool:
    """Whether a GPU address lies in an attachment, where a write would end the CUDA context."""
    return any(address in span for span in list(_read_only.values()))


def create(gpu: int, nbytes: int) -> tuple[int, int]:
    """Allocate at least `nbytes`. Returns a descriptor, which alone holds it, and its size."""
    cu = _driver()
    wanted = cu.CUmemAllocationProp()
    wanted.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    wanted.location.id = gpu
    wanted.requestedHandleTypes = _as_descriptor()
    least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    with _current(gpu):
        size = align(max(nbytes, 1), int(_call("cuMemGetAllocationGranularity", wanted, least)))
        handle = _call("cuMemCreate", size, wanted, 0)
        try:
            return int(_call("cuMemExportToShareableHandle", handle, _as_descriptor(), 0)), size
        finally:
            _call("cuMemRelease", handle)


def map_descriptor(
    gpu: int, fd: int, size: int, *, writable: bool, keep: object = None
) -> torch.Tensor:
    """The allocation's bytes, mapped until their last view is dropped. `keep` lives as long."""
    _unmap_unused()
    cu = _driver()
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = gpu
    flags = cu.CUmemAccess_flags
    access.flags = (
        flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        if writable
        else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    )
    with _current(gpu), ExitStack() as undo:
        handle = _call("cuMemImportFromShareableHandle", fd, _as_descriptor())
        undo.callback(_call, "cuMemRelease", handle)
        address = int(_call("cuMemAddressReserve", size, 0, 0, 0))
        undo.callback(_call, "cuMemAddressFree", address, size)
        _call("cuMemMap", address, size, 0, handle, 0)
        undo.callback(_call, "cuMemUnmap", address, size)
        _call("cuMemSetAccess", address, size, [access], 1)
        mapping = RawMemory(address, size)
        if not writable:
            _read_only[mapping] = range(address, address + size)
        weakref.finalize(
            mapping, _retire, _Unused(os.getpid(), gpu, undo.pop_all(), keep)
        ).atexit = False
    return torch.as_tensor(mapping, device=torch.device("cuda", gpu))


class _Unused(NamedTuple):
    """A mapping whose last view is dropped. `keep` lives until it is unmapped."""

    pid: int
    gpu: int
    undo: ExitStack
    keep: object


_unused: deque[_Unused] = deque()
os.register_at_fork(after_in_child=_unused.clear)


def _retire(mapping: _Unused) -> None:
    # A forked child inherits the tensors, but neither the mapping nor the use of CUDA.
    if mapping.pid == os.getpid():
        _unused.append(mapping)
        _unmap_unused()


def _unmap_unused() -> None:
    """Unmapping waits for the GPU, which would spoil a graph capture. Then a later call does it."""
    while _unused and not torch.cuda.is_current_stream_capturing():
        try:
            mapping = _unused.popleft()
        except IndexError:  # Another thread was first.
            return
        with _current(mapping.gpu), mapping.undo:
            _call("cuCtxSynchronize")  # Queued kernels may still read it.


@contextmanager
def _current(gpu: int) -> Iterator[None]:
    """Use the GPU's primary context, which is torch's, from any thread."""
    with map_cuda_errors():
        torch.cuda.mem_get_info(gpu)  # Has torch start that context, and keep it.
    device = _call("cuDeviceGet", gpu)
    with ExitStack() as undo:
        context = _call("cuDevicePrimaryCtxRetain", device)
        undo.callback(_call, "cuDevicePrimaryCtxRelease", device)
        _call("cuCtxPushCurrent", context)
        undo.callback(_call, "cuCtxPopCurrent")
        yield


def _as_descriptor() -> Any:
    return _driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _call(name: str, *arguments: object) -> Any:
    cu = _driver()
    with map_cuda_errors():  # The bindings raise if the driver is missing or too old.
        status, *results = getattr(cu, name)(*arguments)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise BudgetError(f"the GPU is out of memory in {name}; unload a model, or load to cpu")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"cannot share GPU memory: {name} gave {status.name}; load to cpu")
    return results[0] if results else None


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError(
            "sharing GPU memory needs cuda-bindings; install tensor-streamer's `cuda` extra"
        ) from None
    return driver
