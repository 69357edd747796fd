"""Keeping the cache from holding a load up.

A reader writes what it has just received, from the load's own memory, while the other readers keep
the network busy. So the cache holds no buffers, and has all it will get when the load returns.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from streamer.runtime.meter import BusyTimer, Counter

_GRACE_SECONDS = 2.0
_FAST_DISK = 500e6
_UNNOTICED_SHARE = 0.1


class Pace:
    """One job's account of the time that its readers spend on the network and on the disk."""

    def __init__(self) -> None:
        self._fetching_ns = Counter()
        self._writing_ns = Counter()
        self._written = Counter()
        self._disk = BusyTimer()
        self.patient = True
        """Still worth waiting for ranges that another process is fetching."""

    def may_write(self) -> bool:
        """False while the disk is both slow and what the readers are waiting for."""
        unnoticed = self._writing_ns.value <= _UNNOTICED_SHARE * self._fetching_ns.value
        return unnoticed or self._disk.seconds <= _GRACE_SECONDS + self._written.value / _FAST_DISK

    @contextmanager
    def fetching(self) -> Iterator[None]:
        started = time.perf_counter_ns()
        yield
        self._fetching_ns.add(time.perf_counter_ns() - started)

    @contextmanager
    def writing(self, nbytes: int) -> Iterator[None]:
        started = time.perf_counter_ns()
        with self._disk:
            yield
        self._writing_ns.add(time.perf_counter_ns() - started)
        self._written.add(nbytes)
