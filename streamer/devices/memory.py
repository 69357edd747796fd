"""Host memory mappings that unmap when their last view is dropped.

These call libc because Python's `mmap` cannot align a mapping and holds a descriptor for each.
"""

import ctypes
import errno
import mmap
import os
import weakref
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import numpy.typing as npt

from streamer.errors import BudgetError
from streamer.units import KiB, MiB, align, format_size

if TYPE_CHECKING:
    import torch

Bytes = npt.NDArray[np.uint8]
Memory: TypeAlias = Union[Bytes, "torch.Tensor"]
"""Flat bytes: an array on the host, or a tensor on a GPU."""

HUGE_PAGE = 2 * MiB

_HEAP_PIECE = 120 * KiB  # From 128 KiB on, malloc makes a mapping instead.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Region:
    """The base object of an array over raw memory. It keeps `owner` alive."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def bytes_at(address: int, nbytes: int, owner: object) -> Bytes:
    """An array over memory that stays valid for as long as `owner` lives."""
    if not nbytes:
        return np.empty(0, np.uint8)
    return np.asarray(_Region(address, nbytes, owner))


def address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def allocate(nbytes: int) -> Bytes:
    """Fresh memory in huge pages, which fill several times faster than 4 KiB ones."""
    array = _map(nbytes, _ANONYMOUS, -1, None)
    _libc.madvise(address_of(array), nbytes, _MADV_HUGEPAGE)
    return array


def allocate_for_dma(nbytes: int) -> Bytes:
    """Memory that a `fork` leaves alone. Copy-on-write could move it away from a device's DMA."""
    array = allocate(nbytes)
    _libc.madvise(address_of(array), nbytes, _MADV_WIPEONFORK)
    return array


def grow_heap(nbytes: int) -> None:
    """Make room in this thread's heap for that many bytes of small objects.

    glibc would add a page at a time, and wait each time for the readers' page faults.
    """
    pieces = [np.empty(_HEAP_PIECE, np.uint8) for _ in range(nbytes // _HEAP_PIECE)]
    pieces.clear()


def trim_heap() -> None:
    """Give the kernel back what malloc has freed. Only glibc can, and only glibc needs to."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def map_shared(fd: int, nbytes: int) -> Bytes:
    """A mapping whose writes go to the file."""
    return _map(nbytes, mmap.MAP_SHARED, fd, None)


def map_private(fd: int, nbytes: int, keep: object = None, offset: int = 0) -> Bytes:
    """A copy-on-write mapping. `keep` lives until it is unmapped."""
    return _map(nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE, fd, keep, offset)


def make_huge(address: int) -> bool:
    """Back one aligned stretch of shared memory with a huge page. False if that never works.

    Distributions turn huge pages off for shared memory, but Linux 6.1 and later honour an explicit
    collapse all the same, provided that the stretch holds one small page.
    """
    failed = _libc.madvise(address, mmap.PAGESIZE, _MADV_POPULATE_WRITE) or _libc.madvise(
        address, HUGE_PAGE, _MADV_COLLAPSE
    )
    return not failed or ctypes.get_errno() in (errno.EAGAIN, errno.EBUSY)


def _map(nbytes: int, flags: int, fd: int, keep: object, offset: int = 0) -> Bytes:
    if not nbytes:
        return np.empty(0, np.uint8)
    length = align(nbytes, mmap.PAGESIZE)
    # Reserve a little more than needed, to start on a huge-page boundary.
    reserved = _mmap(None, length + HUGE_PAGE, _PROT_NONE, _ANONYMOUS | _MAP_NORESERVE, -1)
    address = align(reserved, HUGE_PAGE)
    try:
        _mmap(address, length, _READ_WRITE, flags | _MAP_FIXED, fd, offset)
    except BaseException:
        _libc.munmap(reserved, length + HUGE_PAGE)
        raise
    if address > reserved:
        _libc.munmap(reserved, address - reserved)
    _libc.munmap(address + length, reserved + HUGE_PAGE - address)
    region = _Region(address, nbytes, keep)
    # Not at exit: other exit handlers and daemon threads may still use the tensors.
    weakref.finalize(region, _libc.munmap, address, length).atexit = False
    return np.asarray(region)


def _mmap(
    address: int | None, length: int, protection: int, flags: int, fd: int, at: int = 0
) -> int:
    result: int = _libc.mmap(address, length, protection, flags, fd, at)
    if result != _MAP_FAILED:
        return result
    code = ctypes.get_errno()
    if code == errno.ENOMEM:
        raise BudgetError(
            f"the kernel refused to map {format_size(length)} of host memory; "
            "free some, or raise `ulimit -v` or vm.max_map_count"
        )
    raise OSError(code, os.strerror(code))
