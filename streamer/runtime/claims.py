"""Claiming host memory before it is taken, so that a load is refused and never killed.

The kernel grants any mapping, and kills the process when a page of it cannot be had. So the loads
of one process count what the others have yet to take. Other processes, and the consumer of a
stream, cannot be asked. So a load also looks again as it goes, more often as memory runs short.
"""

import os
import threading
from collections.abc import Callable

from streamer.errors import BudgetError
from streamer.units import MiB, format_size

from .capacity import available_memory

HEADROOM = 32 * MiB
"""What is always left free, for threads, sockets and the handling of the refusal itself."""
_UNCHECKED_BYTES = 2 * MiB  # Looking takes longer than filling this much.
_PAGE_TABLES = 256  # Page tables and the kernel's other records take less than this fraction.
_LOOKS = 8  # Between two looks, a load takes at most this fraction of what is spare.
_PAUSE_SECONDS, _MOST_PAUSES = 0.002, 500

_lock = threading.RLock()
_claims: set["Claim"] = set()


def spare_memory() -> int:
    """The host memory that may still be taken: what is free, less the headroom and all claims."""
    with _lock:
        return available_memory() - HEADROOM - sum(claim.left for claim in _claims)


def shortage(subject: str, needed: int, device: str, available: int) -> BudgetError:
    return BudgetError(
        f"{subject} needs {format_size(needed)} ({needed} bytes) on {device}, which has "
        f"{format_size(max(0, available))} available; free memory, or load less with include, "
        "exclude or a narrower dtype"
    )


class Claim:
    """Host memory that a stage will take, and has not taken yet. Any thread may call it."""

    def __init__(self) -> None:
        self.left = 0
        self.beyond = 0
        """How much more it will fill than it has claimed, in memory that it expects to reuse."""
        self._unchecked = self._credit = self._pending = 0

    def add(self, subject: str, nbytes: int) -> None:
        """Claim more, or raise `BudgetError`."""
        with _lock:
            self._unchecked += nbytes
            if self._unchecked > _UNCHECKED_BYTES:
                self._unchecked, spare = 0, spare_memory()
                if nbytes + nbytes // _PAGE_TABLES > spare:
                    raise shortage(subject, nbytes, "cpu", spare - nbytes // _PAGE_TABLES)
                self._credit = spare // _LOOKS
            self.add_granted(nbytes)

    def add_granted(self, nbytes: int) -> None:
        """Claim memory for which the caller has made room."""
        with _lock:
            self.left += nbytes
            self._credit = max(self._credit, _UNCHECKED_BYTES)
            _claims.add(self)

    def before_taking(self, subject: str, nbytes: int, sleep: Callable[[float], object]) -> None:
        """Wait until `nbytes` may be filled, or raise `BudgetError`. Call `taken` once they are.

        Near the end of memory, only half of what is spare is filled at once, in case another
        process is doing the same. The wait is limited, since other bytes may be waiting for these.
        """
        for pauses_left in reversed(range(_MOST_PAUSES)):
            with _lock:
                if nbytes > self._credit:
                    self._look(subject, nbytes, may_wait=bool(self._pending and pauses_left))
                if nbytes <= self._credit:
                    self._credit -= nbytes
                    self._pending += nbytes
                    return
            sleep(_PAUSE_SECONDS)

    def taken(self, nbytes: int) -> None:
        """These bytes now show as memory in use. The claim shrinks once nothing is `beyond` it."""
        with _lock:
            self._pending -= nbytes
            reused = min(nbytes, self.beyond)
            self.beyond -= reused
            self.left = max(0, self.left - (nbytes - reused))

    def release(self) -> None:
        with _lock:
            self.left = 0
            _claims.discard(self)

    def _look(self, subject: str, nbytes: int, *, may_wait: bool) -> None:
        spare = available_memory() - HEADROOM
        if self._pending + nbytes <= (spare // 2 if may_wait else spare):
            self._credit = max(nbytes, min(spare // _LOOKS, spare // 2 - self._pending))
        elif not may_wait:
            raise shortage(f"the rest of {subject}", nbytes, "cpu", spare - self._pending)


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _claims.clear()


os.register_at_fork(after_in_child=_forget_in_child)
