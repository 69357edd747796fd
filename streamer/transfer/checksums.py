"""Running checksums over chunks that arrive out of order, on the threads that read them."""

import threading
from bisect import bisect_right
from collections.abc import Sequence

from streamer.errors import IntegrityError
from streamer.formats.index import Checksum, Hasher
from streamer.planning.reads import Chunk
from streamer.runtime.job import Job


class Verifier:
    """A checksum takes its bytes in order, so each chunk waits for the hasher of the last."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._turn = threading.Condition()
        self._running: dict[tuple[int, int], Hasher] = {}

    def wake(self) -> None:
        with self._turn:
            self._turn.notify_all()

    def feed(self, chunk: Chunk, views: Sequence[memoryview]) -> None:
        """Hash a chunk's bytes, once each of its checks has had all the bytes before them."""
        offsets = [op.offset for op in chunk.ops]
        # Begin with the checks that start here: they need not wait, and others may wait for them.
        for check, position, stop in reversed(chunk.checksums):
            hasher = (
                check.hasher()
                if position == check.start
                else self._wait_for_hasher(check, position)
            )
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

    def _wait_for_hasher(self, check: Checksum, position: int) -> Hasher:
        with self._turn:
            while (id(check), position) not in self._running:
                self._job.raise_if_cancelled()
                self._turn.wait()
            return self._running.pop((id(check), position))


def _compare(check: Checksum, digest: bytes) -> None:
    if digest != check.expected:
        file = check.file or check.source.name
        raise IntegrityError(
            f"{file}: {check.subject} fails its {check.algorithm} check "
            f"(expected {check.expected.hex()}, got {digest.hex()}); fetch the file again",
            source=file,
        )
