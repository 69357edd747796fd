"""Telling a request that has stalled, or crawls, from a server that is merely slow.

Every wait on the network lasts one tick at most. Between two, the waiting thread asks its `Watch`
whether to go on, which is also how a deadline or a cancellation reaches it.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from streamer.runtime.job import Job

T = TypeVar("T")

TICK = 0.05

_LEAST_PATIENCE = 0.25
_LONE_PATIENCE = 2.0
_LATENCIES_OF_PATIENCE = 8  # Also the round trips that a new connection needs to get up to speed.
_GROWTH = 3
_CRAWL = 5  # How many times slower than its neighbours a range must be.
_FEWEST_SAMPLES = 3


class TransientError(Exception):
    """A fault that another attempt may not meet.

    `after` is the wait that the server asked for; `verdict`, what to raise if the fault lasts.
    """

    def __init__(self, cause: str, after: float = 0.0, verdict: Exception | None = None) -> None:
        super().__init__(cause)
        self.after = after
        self.verdict = verdict


class StalledError(TransientError):
    """We gave up on a request that might yet have ended well, so it costs no attempt."""


class Pace:
    """What one server's recent ranges achieved."""

    def __init__(self) -> None:
        self.latencies: deque[float] = deque(maxlen=32)
        self.round_trips: deque[float] = deque(maxlen=32)
        """Like `latencies`, but each reply counts as the quickest so far."""
        self.quickest = math.inf
        self.rates: deque[float] = deque(maxlen=32)


class Watch:
    """Follows the requests for one range. Only time between `judge` and `record` counts."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._growth = 1
        self._mark = 0.0
        self.ranged = False
        """Set for ranges of weights: they can be compared, and resume where they broke off."""
        self.requests = 0
        """How many requests for the range have been sent."""
        self.begin()

    def begin(self, pace: Pace | None = None) -> None:
        """A request starts, or a step towards one."""
        self.requests += pace is not None
        self._pace = pace if self.ranged else None
        self._due: int | None = None
        self._received = self._window_bytes = 0
        self._spent = self._silent = self._window = 0.0

    def answered(self, nbytes: int) -> None:
        """The headers are in, and announce a body of `nbytes`."""
        if self._pace:
            self._pace.latencies.append(self._spent)
            self._pace.quickest = min(self._pace.quickest, self._spent)
            self._pace.round_trips.append(self._pace.quickest)
        self._due, self._silent = nbytes, 0.0

    def finished(self) -> None:
        if self._pace and self._received and self._spent:
            self._pace.rates.append(self._received / self._spent)

    def judge(self) -> None:
        """Call before each wait. Raises if it is not worth making."""
        self._job.raise_if_cancelled()
        if self._silent >= self._job.config.timeout:
            raise TransientError(f"the server was silent for {self._job.config.timeout:g} s")
        if max(self._silent, self._window) >= _LEAST_PATIENCE:
            patience = self._patience(flowing=False)
            if self._silent >= (self._patience(flowing=True) if self._received else patience):
                self._give_up(f"the server was silent for {self._silent:.2f} s")
            if self._window >= patience:
                self._judge_window(patience)
        self._mark = time.monotonic()

    def record(self, count: int) -> None:
        """Call after each wait, with the bytes that it brought."""
        elapsed = time.monotonic() - self._mark
        self._spent += elapsed
        # Beyond that, the thread was waiting for a CPU and not for the server.
        waited = min(elapsed, 1.5 * TICK)
        if self._due is None:
            self._silent += waited
            return
        self._silent = 0.0 if count else self._silent + waited
        self._received += count
        self._window += waited
        self._window_bytes += count

    def wait_for(self, future: Future[T], size: Callable[[T], int] = lambda _: 0) -> T:
        try:
            while True:
                self.judge()
                if wait([future], TICK).done:
                    result = future.result()
                    self.record(size(result))
                    return result
                self.record(0)
        finally:
            future.cancel()

    def _patience(self, *, flowing: bool) -> float:
        latency = None
        if self._pace:
            # A queue at the server delays the first byte, but excuses no silence after it.
            latency = _median(self._pace.round_trips if flowing else self._pace.latencies)
        if latency is not None:
            return max(_LEAST_PATIENCE, _LATENCIES_OF_PATIENCE * latency) * self._growth
        # What cannot resume loses all the time that it has been receiving.
        invested = 0.0 if self.ranged else self._spent - self._silent
        return max(_LONE_PATIENCE * self._growth, invested)

    def _judge_window(self, patience: float) -> None:
        rate = self._window_bytes / self._window
        self._window, self._window_bytes = 0.0, 0
        if self._pace and rate:
            usual = _median(self._pace.rates) or 0.0
            self._pace.rates.append(rate)
            nearly_done = (self._due or 0) - self._received < rate * patience
            if rate * _CRAWL * self._growth < usual and not nearly_done:
                self._give_up(f"{rate:.0f} bytes came in a second, against {usual:.0f} usually")

    def _give_up(self, cause: str) -> None:
        if self._pace:
            # Should most requests stall, the server is overloaded, and haste would add to that.
            for samples in (self._pace.latencies, self._pace.round_trips):
                samples.append(_LONE_PATIENCE / _LATENCIES_OF_PATIENCE)
        # Requests that each bring a fair share of what is left soon end without more patience.
        if not (self.ranged and self._due and self._received >= self._due / 4):
            self._growth *= _GROWTH
        raise StalledError(cause)


def interruptibly(job: Job, call: Callable[[], T]) -> T:
    """Make a call that nothing can interrupt, such as a DNS query, on a thread that may be left."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="streamer-lookup", daemon=True)
    thread.start()
    while thread.is_alive():
        job.raise_if_cancelled()
        thread.join(TICK)
    return outcome.result()


def _median(samples: deque[float]) -> float | None:
    ordered = sorted(samples.copy())
    return ordered[len(ordered) // 2] if len(ordered) >= _FEWEST_SAMPLES else None
