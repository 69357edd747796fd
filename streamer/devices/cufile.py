"""Every cuFile call. The driver stays open for the life of the process, as others may share it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_MODES = (
    "PROPERTIES_ALLOW_COMPAT_MODE",
    "FORCE_COMPAT_MODE",
    "PROPERTIES_POSIX_IO_MODE",
    "GDS_FALLBACK_IO",
)
_opening = threading.Lock()


class CuFileError(Exception):
    """Never reaches a caller: the bytes take the pinned path instead."""


def open_driver() -> dict[str, bool]:
    """Open it with compatibility mode off if we are first. Returns the modes that it runs with."""
    cu = _bindings()
    with _opening, _map_errors("opening the driver"):
        names = cu.BoolConfigParameter
        allow = names.PROPERTIES_ALLOW_COMPAT_MODE
        # Refused once the driver is open. The bindings' `use_count` cannot tell: it returns None.
        with suppress(cu.cuFileError):
            cu.set_parameter_bool(allow, False)
        try:
            cu.driver_open()
        except cu.cuFileError:
            # Other libraries may want that mode. A setting cannot be unset, so give the default.
            with suppress(cu.cuFileError):
                cu.set_parameter_bool(allow, True)
            raise
        modes = {}
        for name in _MODES:
            with suppress(AttributeError, cu.cuFileError):  # Older releases lack the last two.
                modes[name] = bool(cu.get_parameter_bool(getattr(names, name)))
        return modes


@contextmanager
def registered(fd: int) -> Iterator[int]:
    """A handle for a descriptor that was opened with `O_DIRECT`."""
    cu = _bindings()
    with _map_errors("registering the file"):
        description = cu.Descr()
        description.type = cu.FileHandleType.OPAQUE_FD
        description.handle.fd = fd
        description.fs_ops = 0
        handle = cu.handle_register(description.ptr)
    try:
        yield handle
    finally:
        cu.handle_deregister(handle)


def move(operation: str, handle: int, memory: torch.Tensor, start: int, n: int, offset: int) -> int:
    """One `read` or `write` of up to `n` bytes at `start` in `memory`. Returns cuFile's result."""
    with _map_errors(f"a {operation} at offset {offset}"), _context_of(memory):
        result = getattr(_bindings(), operation)(handle, memory.data_ptr() + start, n, offset, 0)
    if result is None:
        raise CuFileError("this cuda-bindings does not count the bytes moved; upgrade it")
    return int(result)


@contextmanager
def _context_of(memory: torch.Tensor) -> Iterator[None]:
    with torch.cuda.device_of(memory):  # type: ignore[no-untyped-call]
        if memory.is_cuda:
            torch.cuda.current_stream().query()  # A runtime call binds the context to this thread.
        yield


@contextmanager
def _map_errors(action: str) -> Iterator[None]:
    try:
        yield
    # Besides their own error, the bindings raise RuntimeError for a missing library or function,
    # and ValueError when they take an errno for one of cuFile's codes.
    except (_bindings().cuFileError, RuntimeError, ValueError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CuFileError(f"cuFile failed in {action} ({cause})") from None


def _bindings() -> Any:
    try:
        from cuda.bindings import cufile
    except ImportError:
        raise CuFileError("it needs cuda-bindings, from tensor-streamer's `gds` extra") from None
    return cufile
