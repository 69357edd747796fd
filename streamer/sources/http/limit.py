"""How many requests a load keeps open at one server: any number, until the server pushes back."""

import itertools
import math
import threading
import time
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from streamer.runtime.job import Job

_PARKED_SECONDS = 0.1
_LONGEST_INTERVAL = 64
_TICKET = attrgetter("ticket")


@dataclass(eq=False)
class Slot:
    """The right to one open request. The lowest ticket goes first, also when it is retried."""

    ticket: int = field(default_factory=itertools.count().__next__)
    granted: threading.Event = field(default_factory=threading.Event)
    thread: int = 0
    served: bool = False


class _Parked(NamedTuple):
    since: float
    hang_up: Callable[[], object]


class ConcurrencyLimit:
    """One job's limit at one server.

    A refusal lowers the limit to the number of other requests that are open, so a burst of refusals
    leaves it at the server's cap. While requests wait, it is raised on trial: ever more rarely if
    the server refuses at the same number again, and by ever more if it does not.
    """

    def __init__(self, job: Job) -> None:
        self.limit = math.inf
        self.successes = 0
        """Changes whenever the server serves anything."""
        self._job = job
        self._lock = threading.RLock()
        self._held: set[Slot] = set()
        self._waiting: list[Slot] = []
        self._parked: dict[Slot, _Parked] = {}
        self._cap = math.inf
        """The limit that the last refusal left."""
        self._trial: Slot | None = None
        self._interval = 1
        """How many requests must be served between two trials."""
        self._served = 0

    def take(self, slot: Slot) -> None:
        """Wait until the slot is held, and is not parked. `release` it, even if this raises."""
        with self._lock:
            self.unpark(slot)
            slot.thread = threading.get_ident()
            if slot in self._held:
                return
            slot.served = False
            if len(self._held) < self.limit or self._is_nested(slot):
                self._held.add(slot)
                return
            slot.granted.clear()
            insort(self._waiting, slot, key=_TICKET)
        while not slot.granted.wait(_PARKED_SECONDS):
            self._job.raise_if_cancelled()
            self._evict_parked()
        self._job.raise_if_cancelled()

    def park(self, slot: Slot, hang_up: Callable[[], object]) -> None:
        """Keep a response open while its reader waits for something other than the server.

        Until `unpark` or `take`, another thread may call `hang_up`, and release the slot.
        """
        with self._lock:
            if slot in self._held:
                self._parked[slot] = _Parked(time.monotonic(), hang_up)

    def unpark(self, slot: Slot) -> None:
        with self._lock:
            self._parked.pop(slot, None)

    @property
    def any_parked(self) -> bool:
        return bool(self._parked)

    def succeeded(self, slot: Slot) -> None:
        with self._lock:
            self.successes += 1
            self._served += not slot.served
            slot.served = True
            if self._trial is slot:
                self._trial = None
            interval = self._interval if self.limit <= self._cap + 1 else 1
            if self._waiting and self._trial is None and self._served >= interval:
                self.limit += max(1, self.limit - self._cap)
                self._served, self._trial = 0, self._grant()

    def failed(self, slot: Slot, *, pushed_back: bool) -> bool:
        """Release the slot, unless it is the last one held. Returns whether it was.

        The last is kept, so that a server that refuses everything sees one request back off,
        rather than all of them in turn.
        """
        with self._lock:
            if pushed_back:
                cap = max(1, min(self.limit, len(self._held) - 1))
                if cap != self._cap:
                    self._interval = 1
                elif self.limit > cap:
                    self._interval = min(2 * self._interval, _LONGEST_INTERVAL)
                self.limit = self._cap = cap
            if len(self._held) == 1:
                return True
            self.release(slot)
            return False

    def release(self, slot: Slot) -> None:
        with self._lock:
            self._held.discard(slot)
            if slot in self._waiting:
                self._waiting.remove(slot)
            if self._trial is slot:
                self._trial = None
            self._grant()

    def _grant(self) -> Slot | None:
        """Let waiting requests go ahead, as far as the limit allows. Returns the last of them."""
        slot = None
        while self._waiting and len(self._held) < self.limit:
            self._held.add(slot := self._waiting.pop(0))
            slot.granted.set()
        return slot

    def _is_nested(self, slot: Slot) -> bool:
        """Whether an attempt is making a request of its own, such as to renew a signature."""
        return any(it.thread == slot.thread and it not in self._parked for it in self._held)

    def _evict_parked(self) -> None:
        """If only parked readers hold the slots, hang up on the last. It resumes later.

        They may be waiting for a buffer, the consumer or a checksum's turn, and any of those may
        need the bytes of a range that has no slot.
        """
        with self._lock:
            if any(time.monotonic() - it.since < _PARKED_SECONDS for it in self._parked.values()):
                return
            while self._waiting and len(self._parked) == len(self._held):
                last = max(self._held, key=_TICKET)
                self._parked.pop(last).hang_up()
                self.release(last)


def limit_for(job: Job, name: str) -> ConcurrencyLimit:
    """The limit of the host or the bucket that holds the file `name`."""
    server = tuple(name.split("/")[:3])
    return job.shared((ConcurrencyLimit, server), partial(ConcurrencyLimit, job))
