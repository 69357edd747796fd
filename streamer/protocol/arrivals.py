"""Which bytes of a model that is still loading are final, as the daemon announces them."""

import json
import select
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence

from streamer.errors import UnreachableError, error_for
from streamer.runtime.job import Job

from . import attach as wire
from .http_client import is_ready

Ranges = Sequence[tuple[int, int]]
"""Starts and stops, in order, of which none touches the next."""
HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS = 0.05


def with_range(ranges: Ranges, start: int, stop: int) -> Ranges:
    touching = [(start, stop), *(it for it in ranges if it[0] <= stop and start <= it[1])]
    start, stop = min(touching)[0], max(end for _, end in touching)
    return sorted([(start, stop), *(it for it in ranges if it[1] < start or stop < it[0])])


def covers(ranges: Ranges, start: int, stop: int) -> bool:
    before = bisect_right(ranges, start, key=lambda it: it[0])
    return start == stop or (before > 0 and stop <= ranges[before - 1][1])


def arrivals_frame(ranges: Ranges) -> bytes:
    return wire.frame(json.dumps({"arrived": ranges}).encode())


class Arrivals:
    """The client's end. Whichever thread waits reads the connection for all."""

    def __init__(self, job: Job, grant: wire.Grant) -> None:
        self.ranges: Ranges = ()
        self._job, self._lease, self._id = job, grant.lease, grant.manifest.id
        self._turn = threading.Lock()
        self._failure: tuple[str, str] | None = None

    def wait_for(self, start: int, stop: int) -> None:
        self.wait_until(lambda ranges: covers(ranges, start, stop))

    def wait_until(self, is_enough: Callable[[Ranges], bool]) -> None:
        """Raises the load's own error, or `UnreachableError` if the daemon is gone or silent."""
        # Count polls and not time, which also passes while both sides are suspended.
        seen, silent = self.ranges, 0
        while not is_enough(self.ranges):
            self._job.raise_if_cancelled()
            if self._failure:
                raise error_for(*self._failure)
            if self._turn.acquire(timeout=_POLL_SECONDS):
                try:
                    silent = self._listen(silent if seen is self.ranges else 0)
                finally:
                    self._turn.release()
                seen = self.ranges

    def _listen(self, silent: int) -> int:
        try:
            if not is_ready(self._lease, select.POLLIN, _POLL_SECONDS):
                if silent * _POLL_SECONDS > wire.QUIET_SECONDS + wire.ANSWER_SECONDS:
                    raise TimeoutError("it has fallen silent")
                return silent + 1
            while not self._failure and is_ready(self._lease, select.POLLIN, 0):
                news = json.loads(wire.receive_frame(self._lease, []))
                if "code" in news:
                    self._failure = news["code"], news["message"]
                elif "arrived" in news:
                    self.ranges = [(start, stop) for start, stop in news["arrived"]]
        except OSError as error:
            cause = f"the process that loads the model {self._id} has gone ({error}); load it again"
            self._failure = UnreachableError.code, cause
        return 0
