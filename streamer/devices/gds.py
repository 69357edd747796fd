"""GPUDirect Storage: whole pages between a file and a GPU, and the pinned path for the rest."""

import mmap
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from streamer.errors import StreamerWarning
from streamer.units import KiB, align

from . import cufile
from .cufile import CuFileError

# Never less than the kernel's page, so that direct and buffered writes share none.
PAGE = max(4 * KiB, mmap.PAGESIZE)


def pages_within(offset: int, nbytes: int) -> tuple[int, int]:
    """The start and stop of the whole pages in a range. They are equal if it has none."""
    start = min(align(offset, PAGE), offset + nbytes)
    return start, max(start, (offset + nbytes) // PAGE * PAGE)


def pages_around(offset: int, nbytes: int) -> tuple[int, int]:
    return offset // PAGE * PAGE, align(offset + nbytes, PAGE)


def move_all(move: Callable[[int, int], int], nbytes: int, needed: int) -> None:
    """Call `move(start, count)` on `nbytes` of whole pages until the first `needed` have moved."""
    done = 0
    while done < needed:
        count = move(done, nbytes - done)
        if not 0 <= count <= nbytes - done:
            raise CuFileError(f"cuFile answered {count} to a request for {nbytes - done} bytes")
        if done + count >= needed:
            return
        if count < PAGE:
            raise CuFileError(f"cuFile stopped after {done + count} of {needed} bytes")
        done += count // PAGE * PAGE  # A page that was cut short is moved again.


def why_not_direct(modes: Mapping[str, bool]) -> str | None:
    """With any of these modes on, a call succeeds even if its bytes went through host memory."""
    if "PROPERTIES_ALLOW_COMPAT_MODE" not in modes:
        return "cuFile does not say whether it runs in compatibility mode"
    if on := [name.lower() for name, value in modes.items() if value]:
        return f"cuFile runs with {' and '.join(on)}, which may copy through the host unseen"
    return None


class Gds:
    """One load's or one save's use of cuFile. Its first failure ends that use, with a warning."""

    def __init__(self) -> None:
        self.working = True
        self._lock = threading.Lock()

    def give_up(self, reason: str) -> None:
        with self._lock:
            first, self.working = self.working, False
        if first:
            message = f"GPUDirect Storage is not used, so bytes go through host memory: {reason}"
            warnings.warn(message, StreamerWarning, stacklevel=1)

    @contextmanager
    def opened(self, fd: int, name: str, access: int) -> Iterator[int]:
        """A handle on the very file that `fd` has open. It means nothing unless `working`."""
        with ExitStack() as held:
            handle = 0
            try:
                if self.working:
                    if reason := why_not_direct(cufile.open_driver()):
                        raise CuFileError(reason)
                    direct = os.open(f"/proc/self/fd/{fd}", access | os.O_DIRECT)
                    held.callback(os.close, direct)
                    handle = held.enter_context(cufile.registered(direct))
            except OSError as error:
                self.give_up(f"{name} cannot be opened with O_DIRECT ({error.strerror})")
            except CuFileError as error:
                self.give_up(f"for {name}, {error}")
            yield handle

    def read(self, handle: int, offset: int, pages: torch.Tensor, needed: int) -> bool:
        """Fill at least the first `needed` bytes of `pages`, since a file may end in mid-page."""
        return self._move("read", handle, offset, pages, 0, pages.nbytes, needed)

    def write(self, handle: int, offset: int, memory: torch.Tensor) -> tuple[int, int]:
        """Write the whole pages. Returns their start and stop in `memory`; the rest is left."""
        start, stop = pages_within(offset, memory.nbytes)
        if self._move("write", handle, start, memory, start - offset, stop - start, stop - start):
            return start - offset, stop - offset
        return 0, 0

    def _move(
        self,
        operation: str,
        handle: int,
        offset: int,
        memory: torch.Tensor,
        start: int,
        nbytes: int,
        needed: int,
    ) -> bool:
        if not self.working:
            return False
        call = partial(cufile.move, operation, handle, memory)
        try:
            move_all(lambda done, count: call(start + done, count, offset + done), nbytes, needed)
        except CuFileError as error:
            self.give_up(str(error))
            return False
        return True
