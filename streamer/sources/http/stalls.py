"""Telling a request that has stalled, or crawls, from a server that is slow for all requests.

No wait on the network lasts longer than one tick. Between waits, the thread calls
`StallDetector.check`, which is also how a deadline or a cancellation reaches it.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from streamer.runtime.job import Job

T = TypeVar("T")

TICK = 0.05

_MIN_TIMEOUT = 0.25
_DEFAULT_TIMEOUT = 2.0  # Until the server's latency is known.
_TIMEOUT_IN_LATENCIES = 8  # Also the round trips that a new connection needs to get up to speed.
_TIMEOUT_IN_PAUSES = 3
_BACKOFF = 3
_CRAWL = 5  # A range crawls if it is this many times slower than the median.
_FEWEST_SAMPLES = 3


class TransientError(Exception):
    """An error that is worth retrying, `after` the seconds that the server asked for.

    `final_error` is raised if the retries run out. `throttled` means that the server asks for
    fewer requests, so the load sends fewer at once, and waits longer before it gives up.
    """

    def __init__(
        self,
        cause: str,
        after: float = 0,
        final_error: Exception | None = None,
        *,
        throttled: bool = False,
    ) -> None:
        super().__init__(cause)
        self.after = after
        self.final_error = final_error
        self.throttled = throttled


class NoDescriptorError(TransientError):
    """This process has no descriptor for one more connection."""


class StalledError(TransientError):
    """We abandoned a request that might yet have succeeded, so it is not counted as a failure."""


class OverdueError(TransientError):
    """A call that shows no progress took too long. It may only have been slow."""


class ServerStats:
    """The latencies and rates of one server's recent ranges."""

    def __init__(self) -> None:
        self.latencies: deque[float] = deque(maxlen=32)
        self.round_trips: deque[float] = deque(maxlen=32)
        """Like `latencies`, without queueing: each reply counts as the quickest so far."""
        self.quickest = math.inf
        self.rates: deque[float] = deque(maxlen=32)
        self.pauses: deque[float] = deque(maxlen=32)
        """The longest silence within each body. A server that sends in turns has long ones."""


class StallDetector:
    """Times the requests for one range. Only time between `check` and `record` counts.

    `ranged` is for ranges of weights, which can be compared with each other, and can resume.
    """

    def __init__(self, job: Job, ranged: bool = False) -> None:
        self.ranged = ranged
        self.requests = 0
        self.make_room: Callable[[], object] | None = None
        """Set until a new connection is answered, and called for as long as that is overdue."""
        self._job = job
        self._backoff = 1
        self._mark = 0.0
        self.begin()

    def begin(self, stats: ServerStats | None = None) -> None:
        """Start timing a request or, without `stats`, a step before one, such as connecting."""
        self.requests += stats is not None
        self._stats = stats if self.ranged else None
        self._due: int | None = None
        self._received = self._window_bytes = 0
        self._spent = self._silent = self._window = self._pause = 0.0

    def answered(self, nbytes: int) -> None:
        """The headers have arrived, and announce a body of `nbytes`."""
        if self._stats:
            self._stats.latencies.append(self._spent)
            self._stats.quickest = min(self._stats.quickest, self._spent)
            self._stats.round_trips.append(self._stats.quickest)
        self._due, self._silent, self.make_room = nbytes, 0.0, None

    def was_kept_out(self, error: TransientError) -> bool:
        """Whether the request failed as it would at a server that queues or drops connections."""
        return self._due is None and (isinstance(error, StalledError) or bool(self.make_room))

    def finished(self) -> None:
        if self._stats and self._received and self._spent:
            self._stats.rates.append(self._received / self._spent)
            self._stats.pauses.append(self._pause)

    def check(self) -> None:
        """Call before each wait. Raises if the request should be abandoned."""
        self._job.raise_if_cancelled()
        if self._silent >= self._job.config.timeout:
            raise TransientError(f"the server was silent for {self._job.config.timeout:g} s")
        if max(self._silent, self._window) >= _MIN_TIMEOUT:
            if self.make_room:
                self.make_room()
            timeout = self._timeout(flowing=False)
            if self._silent >= (self._timeout(flowing=True) if self._received else timeout):
                self._give_up(f"the server was silent for {self._silent:.2f} s")
            if self._window >= timeout:
                self._check_rate(timeout)
        self._mark = time.monotonic()

    def record(self, count: int) -> None:
        """Call after each wait, with the bytes that it brought."""
        elapsed = time.monotonic() - self._mark
        self._spent += elapsed
        # Cap the wait: beyond about a tick, the thread was waiting for a CPU, not the server.
        waited = min(elapsed, 1.5 * TICK)
        if self._due is None:
            self._silent += waited
            return
        if count:
            self._pause = max(self._pause, self._silent)
        self._silent = 0.0 if count else self._silent + waited
        self._received += count
        self._window += waited
        self._window_bytes += count

    def _timeout(self, *, flowing: bool) -> float:
        latency = None
        if self._stats:
            # Once bytes flow, ignore queueing at the server, which only delays the first byte.
            latency = _median(self._stats.round_trips if flowing else self._stats.latencies)
        if latency is not None:
            timeout = max(_MIN_TIMEOUT, _TIMEOUT_IN_LATENCIES * latency) * self._backoff
            # Where most bodies pause, asking again only has the server send the same bytes twice.
            pause = self._stats and self._due is not None and _median(self._stats.pauses)
            return max(timeout, _TIMEOUT_IN_PAUSES * (pause or 0))
        # A request that cannot resume would lose its progress, so wait as long as that took.
        invested = 0.0 if self.ranged else self._spent - self._silent
        return max(_DEFAULT_TIMEOUT * self._backoff, invested)

    def _check_rate(self, timeout: float) -> None:
        rate = self._window_bytes / self._window
        self._window, self._window_bytes = 0.0, 0
        if self._stats and rate:
            usual = _median(self._stats.rates) or 0.0
            self._stats.rates.append(rate)
            nearly_done = (self._due or 0) - self._received < rate * timeout
            if rate * _CRAWL * self._backoff < usual and not nearly_done:
                self._give_up(f"{rate:.0f} bytes came in a second, against {usual:.0f} usually")

    def _give_up(self, cause: str) -> None:
        if self._stats:
            # If most requests stall, the server is overloaded: raise the timeout of them all.
            for samples in (self._stats.latencies, self._stats.round_trips):
                samples.append(_DEFAULT_TIMEOUT / _TIMEOUT_IN_LATENCIES)
            if self._due is not None:  # This silence might never have ended, so it counts for less.
                silent = min(self._silent, _DEFAULT_TIMEOUT / _TIMEOUT_IN_PAUSES)
                self._stats.pauses.append(max(self._pause, silent))
        # Lengthen the timeout, unless a quarter of the body came: then retries will finish it.
        if not (self.ranged and self._due and self._received >= self._due / 4):
            self._backoff *= _BACKOFF
        raise StalledError(cause)


def interruptibly(job: Job, call: Callable[[], T], seconds: float = math.inf) -> T:
    """Run a blocking call, such as a DNS query, on a thread that cancellation abandons.

    After `seconds`, it is abandoned with an `OverdueError`.
    """
    outcome: Future[T] = Future()
    deadline = time.monotonic() + seconds

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="streamer-lookup", daemon=True)
    thread.start()
    while thread.is_alive():
        job.raise_if_cancelled()
        if time.monotonic() > deadline:
            raise OverdueError(f"there was no answer in {seconds:g} s")
        thread.join(TICK)
    return outcome.result()


def _median(samples: deque[float]) -> float | None:
    ordered = sorted(samples.copy())
    return ordered[len(ordered) // 2] if len(ordered) >= _FEWEST_SAMPLES else None
