"""Running checksums over steps that arrive out of order, on the threads that read them."""

import threading
from bisect import bisect_right
from collections.abc import Sequence

from streamer.errors import IntegrityError
from streamer.formats.index import Checksum, Hasher
from streamer.planning.reads import Step
from streamer.runtime.job import Job


class Checker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._turn = threading.Condition()
        self._running: dict[tuple[int, int], Hasher] = {}

    def wake(self) -> None:
        with self._turn:
            self._turn.notify_all()

    def feed(self, step: Step, views: Sequence[memoryview]) -> None:
        """Hash a step's bytes, once each of its checks has had all the bytes before them."""
        offsets = [part.offset for part in step.parts]
        # Checks that start here need no turn, and later steps may be waiting for them.
        for check, position, stop in reversed(step.shares):
            hasher = check.hasher() if position == check.start else self._inherit(check, position)
            while position < stop:
                number = bisect_right(offsets, position) - 1
                data = views[number][position - offsets[number] : stop - offsets[number]]
                hasher.update(data)
                position += len(data)
            if stop == check.stop:
                _compare(check, hasher.digest())
            else:
                with self._turn:
                    self._running[id(check), stop] = hasher
                    self._turn.notify_all()

    def _inherit(self, check: Checksum, position: int) -> Hasher:
        with self._turn:
            while (id(check), position) not in self._running:
                self._job.raise_if_cancelled()
                self._turn.wait()
            return self._running.pop((id(check), position))


def _compare(check: Checksum, digest: bytes) -> None:
    if digest != check.expected:
        raise IntegrityError(
            f"{check.source.name}: {check.subject} fails its {check.algorithm} check "
            f"(expected {check.expected.hex()}, got {digest.hex()}); fetch the file again",
            source=check.source.name,
        )
