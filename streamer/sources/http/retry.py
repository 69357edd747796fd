"""Retrying a request, and resuming a range from the last byte received."""

import logging
import random
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from email.utils import parsedate_to_datetime
from functools import partial
from typing import TypeVar

from streamer.runtime.job import Job
from streamer.sources.base import OutageError, Reader, Source, fill_from, split
from streamer.units import MiB

from .stalls import StallDetector, StalledError, TransientError

T = TypeVar("T")
Attempt = Callable[[StallDetector], T]
Receive = Callable[[Sequence[memoryview]], int]
"""Puts a body's next bytes in the buffers and counts them. Zero means that the body has ended."""

logger = logging.getLogger(__name__)

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 4.0
_LONGEST_RETRY_AFTER = 60.0


def retry(job: Job, name: str, attempt: Attempt[T], detector: StallDetector | None = None) -> T:
    """Call `attempt` until it raises no `TransientError`, or `Config.retries` are used up."""
    detector, failures = detector or StallDetector(job), 0
    while True:
        try:
            return attempt(detector)
        except StalledError as error:
            job.raise_if_cancelled()
            job.meter.retries.add()
            logger.debug("%s: stalled (%s); retrying at once", name, error)
        except TransientError as error:
            job.raise_if_cancelled()
            failures += 1
            if failures > job.config.retries:
                times = "once" if failures == 1 else f"{failures} times in a row"
                raise error.final_error or OutageError(
                    f"{name} failed {times}, last with: {error}; "
                    "check the server and the network, or raise Config.retries"
                ) from None
            job.meter.retries.add()
            ceiling = min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** min(failures - 1, 16))
            delay = error.after + random.uniform(ceiling / 4, ceiling)
            logger.debug(
                "%s: attempt %d failed (%s); retrying in %.2f s", name, failures, error, delay
            )
            job.sleep(delay)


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

    def fill(self, buffers: Sequence[memoryview]) -> None:
        fill_from(self._receive_with_retries, buffers)

    def close(self) -> None:
        self._body = None
        self._request.close()

    def _receive_with_retries(self, buffers: list[memoryview]) -> int:
        # Not a closure, which an error's traceback would keep alive along with the buffers.
        attempt = partial(self._receive, buffers)
        return retry(self._source.job, self._source.name, attempt, self._detector)

    def _receive(self, buffers: list[memoryview], _: StallDetector) -> int:
        try:
            receive = self._body = self._body or self._open()
            count = receive(split(buffers, self._body_stop - self._position)[0])
            if not count:
                cause = f"the body ended at byte {self._position} of {self._body_stop}"
                raise TransientError(cause)
        except TransientError:
            self.close()
            raise
        self._position += count
        if self._position == self._body_stop:
            self._detector.finished()
            self.close()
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
