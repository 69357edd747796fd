"""Retrying a request, and resuming a range from the last byte received."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Protocol, TypeVar

from streamer.runtime.job import Job
from streamer.sources.base import OutageError, Reader, Source, fill_from, split
from streamer.units import MiB

from .stalls import StallDetector, StalledError, TransientError

T = TypeVar("T")
logger = logging.getLogger(__name__)

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 4.0
_LONGEST_RETRY_AFTER = 60.0


def retry(
    job: Job,
    name: str,
    attempt: Callable[[StallDetector], T],
    detector: StallDetector | None = None,
) -> T:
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
    if not header:
        return 0.0
    try:
        seconds = (
            int(header)
            if header.strip().isdigit()
            else parsedate_to_datetime(header).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return 0.0
    return min(max(seconds, 0.0), _LONGEST_RETRY_AFTER)


class Body(Protocol):
    def receive(self, buffers: Sequence[memoryview]) -> int: ...
    def close(self) -> None: ...


RangeRequest = Callable[[int, int, StallDetector], tuple[Body, int, int]]
"""Requests `start` to `stop`. Returns the body and its own start and stop, which may differ."""


class RangeReader(Reader):
    """Streams one range. Each byte received resets the count of failures."""

    def __init__(
        self, job: Job, source: Source, request: RangeRequest, start: int, stop: int
    ) -> None:
        self._retry = partial(retry, job, source.name)
        self._detector = StallDetector(job, ranged=not source.sequential)
        self._request = request
        self._position = start
        self._stop = self._body_stop = stop
        self._body: Body | None = None

    def fill(self, buffers: Sequence[memoryview]) -> None:
        fill_from(lambda rest: self._retry(partial(self._receive, rest), self._detector), buffers)

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None

    def _receive(self, buffers: list[memoryview], detector: StallDetector) -> int:
        try:
            body = self._body or self._open()
            count = body.receive(split(buffers, self._body_stop - self._position)[0])
            if not count:
                raise TransientError(
                    f"the body ended at byte {self._position} of {self._body_stop}"
                )
        except TransientError:
            self.close()
            raise
        self._position += count
        if self._position == self._body_stop:
            detector.finished()
            self.close()
        return count

    def _open(self) -> Body:
        self._body, start, stop = self._request(self._position, self._stop, self._detector)
        if not start <= self._position < stop:
            raise TransientError(f"asked for byte {self._position}, got {start} to {stop}")
        self._body_stop = min(self._stop, stop)
        unwanted = self._position - start
        scratch = memoryview(bytearray(min(unwanted, MiB)))
        while unwanted:
            count = self._body.receive([scratch[:unwanted]])
            if not count:
                raise TransientError(f"the body ended before byte {self._position}")
            unwanted -= count
        return self._body
