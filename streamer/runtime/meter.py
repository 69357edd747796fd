"""Counters that a load's threads update, and from which `Stats` snapshots are taken."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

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


@dataclass
class _Arrival:
    """A remote chunk that is being received."""

    nbytes: int
    in_place: Sequence[tuple[int, int]]
    """The start and the length of each part that goes straight to its destination."""
    received: int = 0

    @property
    def completed(self) -> int:
        received = self.received
        return sum(min(max(received - start, 0), nbytes) for start, nbytes in self.in_place)


class Meter:
    def __init__(self) -> None:
        self.started = time.perf_counter()
        self._host = HostGauge()
        self._held: MemoryUse | None = None
        self.gpu: Gauge | None = None
        self.upstream: Stats | None = None
        """The progress of the daemon that loads for us. It is shown until ours has passed it."""
        self.waiting_for: str | None = None
        """What holds the load up, as in "the server, which is throttling"."""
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
        self._arrivals: dict[int, _Arrival] = {}
        """By thread, so that `received` finds its chunk through any cache or decoder."""
        self._shown = 0, 0
        self._showing = threading.Lock()

    @contextmanager
    def arriving(self, nbytes: int, in_place: Sequence[tuple[int, int]]) -> Iterator[None]:
        """While this thread reads a chunk, show what it has `received`. Count the chunk after."""
        self._arrivals[threading.get_ident()] = _Arrival(nbytes, in_place)
        try:
            yield
        finally:
            del self._arrivals[threading.get_ident()]

    def received(self, nbytes: int) -> None:
        """Call as bytes come from the network. Those of headers belong to no chunk."""
        if arrival := self._arrivals.get(threading.get_ident()):
            # A decoder may read more bytes than it gives.
            arrival.received = min(arrival.received + nbytes, arrival.nbytes)

    def hold_host_figure(self) -> None:
        """Fix the host figure now. Shared memory leaves the resident set once it is unmapped."""
        self._held = self._host.sample()

    def snapshot(self, *, done: bool = False) -> Stats:
        if self.upstream and not done and self.completed.value <= self.upstream.bytes:
            return replace(self.upstream, done=False)
        completed, read = self.live_bytes()
        return Stats(
            done=done,
            path=self.path,
            bytes=completed,
            total_bytes=self.total_bytes,
            tensors=self.tensors.value,
            total_tensors=self.total_tensors,
            read_bytes=read,
            read_seconds=self.reading.seconds,
            copy_bytes=self.copied.value,
            copy_seconds=self.copying.seconds,
            buffer_wait_seconds=self.waiting.seconds,
            seconds=time.perf_counter() - self.started,
            retries=self.retries.value,
            host_memory=self._held or self._host.sample(),
            gpu_memory=self.gpu.sample() if self.gpu else None,
        )

    def live_bytes(self) -> tuple[int, int]:
        """The bytes completed and the bytes read, with those of chunks that are still arriving."""
        with self._showing:
            # A chunk leaves the arrivals before it joins the counters. Reading the counters first
            # never counts it twice, and the last figures cover the moment when it is in neither.
            completed, read = self.completed.value, self.read.value
            for arrival in self._arrivals.copy().values():
                completed += arrival.completed
                read += arrival.received
            self._shown = max(self._shown[0], completed), max(self._shown[1], read)
            return self._shown
