"""When to try a request again, and when to give up."""

import random
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import TypeVar

from streamer.errors import SourceError
from streamer.runtime.job import Job

from .stalls import StalledError, TransientError, Watch

T = TypeVar("T")

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 4.0
_LONGEST_RETRY_AFTER = 60.0


class OutageError(SourceError):
    """The server cannot be reached, or keeps failing."""


class Attempts:
    """The attempts left to one range."""

    def __init__(self, job: Job, name: str) -> None:
        self.watch = Watch(job)
        self._job = job
        self._name = name
        self._failures = 0

    def progressed(self) -> None:
        self._failures = 0

    def failed(self, fault: TransientError) -> None:
        """Wait for the next attempt, or raise if there is none."""
        self._job.raise_if_cancelled()
        if isinstance(fault, StalledError):
            self._job.meter.retries.add()
            return
        self._failures += 1
        if self._failures > self._job.config.retries:
            times = "once" if self._failures == 1 else f"{self._failures} times in a row"
            raise fault.verdict or OutageError(
                f"{self._name} failed {times}, last with: {fault}; "
                "check the server and the network, or raise Config.retries"
            ) from None
        self._job.meter.retries.add()
        ceiling = min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** min(self._failures - 1, 16))
        self._job.sleep(fault.after + random.uniform(ceiling / 4, ceiling))

    def run(self, attempt: Callable[[Watch], T]) -> T:
        while True:
            try:
                return attempt(self.watch)
            except TransientError as fault:
                self.failed(fault)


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
