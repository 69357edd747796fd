"""Retrying a request, and resuming a range from the last byte received."""

import logging
import random
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from typing import TypeVar

from streamer.config import Config, given_retries
from streamer.runtime.job import Job
from streamer.sources.base import OutageError, Reader, Source, fill_from, split
from streamer.units import MiB

from .limit import ConcurrencyLimit, Slot, limit_for
from .stalls import NoDescriptorError, StallDetector, StalledError, TransientError

T = TypeVar("T")
Attempt = Callable[[StallDetector], T]
Receive = Callable[[Sequence[memoryview]], int]
"""Puts a body's next bytes in the buffers and counts them. Zero means that the body has ended."""

logger = logging.getLogger(__name__)

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 4.0
_LONGEST_RETRY_AFTER = 60.0
_PATIENCE = 90.0  # With a server that throttles every request.


def retry(job: Job, name: str, attempt: Attempt[T], detector: StallDetector | None = None) -> T:
    """Call `attempt` until it raises no `TransientError`, or the retries are used up.

    Each attempt may wait for its turn at the server, so hold no lock that another attempt takes.
    """
    limit, slot = limit_for(job, name), Slot()
    try:
        return _retry(job, name, attempt, detector or StallDetector(job), limit, slot)
    finally:
        limit.release(slot)


def _retry(
    job: Job,
    name: str,
    attempt: Attempt[T],
    detector: StallDetector,
    limit: ConcurrencyLimit,
    slot: Slot,
) -> T:
    """As `retry`, but the caller releases the slot."""
    state, successes = _RetryState(name, job.config), limit.successes
    try:
        while True:
            limit.take(slot)
            try:
                result = attempt(detector)
            except TransientError as error:
                job.raise_if_cancelled()
                others_served, successes = limit.successes != successes, limit.successes
                crowded = detector.was_kept_out(error) and (others_served or limit.any_parked)
                pushed_back = crowded or error.throttled or isinstance(error, NoDescriptorError)
                if isinstance(error, StalledError):
                    job.meter.retries.add()
                    logger.debug("%s: stalled (%s); retrying at once", name, error)
                    if pushed_back:
                        limit.failed(slot, pushed_back=True)
                    continue
                delay = state.delay_after(error, others_served=others_served)
                job.meter.retries.add()
                if limit.failed(slot, pushed_back=pushed_back):
                    job.meter.waiting_for = _obstacle(error)
                job.sleep(delay)
            else:
                limit.succeeded(slot)
                return result
    finally:
        job.meter.waiting_for = None


@dataclass
class _RetryState:
    """The failures of one request. All but `attempts` start again when the server serves others."""

    name: str
    config: Config
    attempts: int = 0
    failures: int = 0
    refusals: int = 0
    """Throttled attempts that are being waited out. They are not among the `failures`."""
    waited: float = 0.0

    def delay_after(self, error: TransientError, *, others_served: bool) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
        if others_served:
            self.failures, self.refusals, self.waited = 0, 0, 0.0
        self.attempts += 1
        if error.throttled and given_retries(self.config) is None:
            self.refusals += 1
        else:
            self.failures += 1
        in_a_row, retries = self.failures + self.refusals, self.config.retries
        if self.failures > retries or (self.refusals > retries and self.waited >= _PATIENCE):
            times = "once" if in_a_row == 1 else f"{in_a_row} times in a row"
            raise error.final_error or OutageError(
                f"{self.name} failed {times}, last with: {error}; "
                "check the server and the network, or raise Config.retries"
            ) from None
        # A request that spends no attempts must still slow down.
        doublings = (self.attempts if others_served else in_a_row) - 1
        ceiling = min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** min(doublings, 16))
        delay = error.after + random.uniform(ceiling / 4, ceiling)
        self.waited += delay
        logger.debug(
            "%s: attempt %d failed (%s); retrying in %.2f s", self.name, self.attempts, error, delay
        )
        return delay


def _obstacle(error: TransientError) -> str:
    if isinstance(error, NoDescriptorError):
        return "a free file descriptor"
    return "the server, which is " + ("throttling" if error.throttled else "failing")


def retry_after(header: str | None) -> float:
    """The seconds that a `Retry-After` header asks for, within reason."""
    text = (header or "").strip()
    try:
        if text.isdigit():
            return min(int(text), _LONGEST_RETRY_AFTER)
        seconds = parsedate_to_datetime(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
    return min(max(seconds, 0.0), _LONGEST_RETRY_AFTER)


class RemoteSource(Source):
    """A source that retries and resumes its reads. A subclass defines `request`, not `reader`."""

    remote = True
    job: Job

    @abstractmethod
    def request(
        self, start: int, stop: int, detector: StallDetector
    ) -> AbstractContextManager[tuple[Receive, int, int]]:
        """Ask once for a range. Gives the body and its own start and stop, which may differ."""

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _RangeReader(self, offset, offset + nbytes)


class _RangeReader(Reader):
    """Streams one range. Each byte received resets the count of failures."""

    def __init__(self, source: RemoteSource, start: int, stop: int) -> None:
        self._source = source
        self._detector = StallDetector(source.job, ranged=not source.sequential)
        self._position = start
        self._stop = self._body_stop = stop
        self._request = ExitStack()
        self._body: Receive | None = None
        self._limit = limit_for(source.job, source.name)
        self._slot = Slot()

    def fill(self, buffers: Sequence[memoryview]) -> None:
        try:
            fill_from(self._receive_with_retries, buffers)
        except BaseException:
            self.close()
            raise
        if self._body is not None:
            self._limit.park(self._slot, self._hang_up)

    def close(self) -> None:
        self._limit.unpark(self._slot)
        self._hang_up()  # First, so that the next request finds this connection idle.
        self._limit.release(self._slot)

    def _hang_up(self) -> None:
        self._body = None
        self._request.close()

    def _receive_with_retries(self, buffers: list[memoryview]) -> int:
        # Not a closure, which an error's traceback would keep alive along with the buffers.
        attempt, job = partial(self._receive, buffers), self._source.job
        count = _retry(job, self._source.name, attempt, self._detector, self._limit, self._slot)
        job.meter.received(count)
        if self._position == self._body_stop:
            self._detector.finished()
            self.close()
        return count

    def _receive(self, buffers: list[memoryview], _: StallDetector) -> int:
        try:
            receive = self._body = self._body or self._open()
            count = receive(split(buffers, self._body_stop - self._position)[0])
            if not count:
                cause = f"the body ended at byte {self._position} of {self._body_stop}"
                raise TransientError(cause)
        except TransientError:
            self._hang_up()
            raise
        self._position += count
        return count

    def _open(self) -> Receive:
        request = self._source.request(self._position, self._stop, self._detector)
        receive, start, stop = self._request.enter_context(request)
        if not start <= self._position < stop:
            raise TransientError(f"asked for byte {self._position}, got {start} to {stop}")
        self._body_stop = min(self._stop, stop)
        unwanted = self._position - start
        scratch = memoryview(bytearray(min(unwanted, MiB)))
        while unwanted:
            if not (count := receive([scratch[:unwanted]])):
                raise TransientError(f"the body ended before byte {self._position}")
            unwanted -= count
        return receive
