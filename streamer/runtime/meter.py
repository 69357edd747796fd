"""Counters that a load's threads update, and from which `Stats` snapshots are taken."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from streamer.stats import MemoryUse, Stats

from .capacity import resident_memory


class Counter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.value = 0

    def add(self, amount: int = 1) -> None:
        with self._lock:
            self.value += amount


class BusyTimer:
    """Adds up the time during which at least one activity is running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._since = 0.0
        self._total = 0.0
        self.marks: list[tuple[int, float]] | None = None
        """When tracing: each activity's key and time, at its start and again at its end."""

    def start(self, keys: Iterable[int] | None = None) -> None:
        """`keys` name the activity's tracks in a trace. By default that is this thread's."""
        with self._lock:
            now = time.perf_counter()
            if not self._running:
                self._since = now
            self._running += 1
            if self.marks is not None:
                self.marks += [(key, now) for key in keys or [threading.get_ident()]]

    def end(self, keys: Iterable[int] | None = None) -> None:
        with self._lock:
            now = time.perf_counter()
            self._running -= 1
            if not self._running:
                self._total += now - self._since
            if self.marks is not None:
                self.marks += [(key, now) for key in keys or [threading.get_ident()]]

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.end()

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._total + (time.perf_counter() - self._since if self._running else 0.0)


class Gauge:
    """Follows one kind of memory by sampling it."""

    def __init__(self, probe: Callable[[], int]) -> None:
        self._probe = probe
        self._before = self._peak = probe()

    def sample(self) -> MemoryUse:
        now = self._probe()
        self._peak = max(self._peak, now)
        return MemoryUse(before=self._before, peak=self._peak, after=now)


class HostGauge:
    """Follows the resident set. The kernel's high-water mark catches peaks between samples."""

    def __init__(self) -> None:
        self._first = resident_memory()
        self._peak = self._first.now

    def sample(self) -> MemoryUse:
        now, high_water = resident_memory()
        self._peak = max(self._peak, now, high_water if high_water > self._first.high_water else 0)
        return MemoryUse(before=self._first.now, peak=self._peak, after=now)


class Meter:
    def __init__(self) -> None:
        self.started = time.perf_counter()
        self._host = HostGauge()
        self._held: MemoryUse | None = None
        self.gpu: Gauge | None = None
        self.upstream: Stats | None = None
        """The progress of the daemon that loads for us. It is shown until ours has passed it."""
        self.path = "direct"
        self.total_bytes = 0
        self.total_tensors = 0
        self.completed = Counter()
        self.tensors = Counter()
        self.read = Counter()
        self.copied = Counter()
        self.retries = Counter()
        self.reading = BusyTimer()
        self.copying = BusyTimer()
        self.waiting = BusyTimer()

    def hold_host_figure(self) -> None:
        """Fix the host figure now. Shared memory leaves the resident set once it is unmapped."""
        self._held = self._host.sample()

    def snapshot(self, *, done: bool = False) -> Stats:
        if self.upstream and not done and self.completed.value <= self.upstream.bytes:
            return replace(self.upstream, done=False)
        return Stats(
            done=done,
            path=self.path,
            bytes=self.completed.value,
            total_bytes=self.total_bytes,
            tensors=self.tensors.value,
            total_tensors=self.total_tensors,
            read_bytes=self.read.value,
            read_seconds=self.reading.seconds,
            copy_bytes=self.copied.value,
            copy_seconds=self.copying.seconds,
            buffer_wait_seconds=self.waiting.seconds,
            seconds=time.perf_counter() - self.started,
            retries=self.retries.value,
            host_memory=self._held or self._host.sample(),
            gpu_memory=self.gpu.sample() if self.gpu else None,
        )
