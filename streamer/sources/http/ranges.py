"""Reading one range from a store over the network, whatever goes wrong on the way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import MiB

from .retry import Attempts
from .stalls import TransientError, Watch

_IOV_MAX = 1024


class Body(Protocol):
    def receive(self, buffers: Sequence[memoryview]) -> int: ...
    def close(self) -> None: ...


class Part(NamedTuple):
    """The answer to a request for a range. It may begin earlier, and end earlier or later."""

    body: Body
    start: int
    stop: int


Request = Callable[[int, int, Watch], Part]


class RangeReader(Reader):
    """Streams one range, resuming after a fault from the last byte received."""

    def __init__(self, job: Job, source: Source, request: Request, start: int, stop: int) -> None:
        self._request = request
        self._position = start
        self._stop = stop
        self._attempts = Attempts(job, source.name)
        self._attempts.watch.ranged = not source.sequential
        self._body: Body | None = None
        self._body_stop = stop

    def fill(self, buffers: Sequence[memoryview]) -> None:
        for first in range(0, len(buffers), _IOV_MAX):
            wanted = [view for view in buffers[first : first + _IOV_MAX] if view]
            while wanted:
                try:
                    wanted = _split(wanted, self._receive(wanted))[1]
                except TransientError as fault:
                    self.close()
                    self._attempts.failed(fault)

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None

    def _receive(self, buffers: list[memoryview]) -> int:
        body = self._body or self._open()
        count = body.receive(_split(buffers, self._body_stop - self._position)[0])
        if not count:
            raise TransientError(f"the body ended at byte {self._position} of {self._body_stop}")
        self._position += count
        self._attempts.progressed()
        if self._position == self._body_stop:
            self._attempts.watch.finished()
            self.close()
        return count

    def _open(self) -> Body:
        self._body, start, stop = self._request(self._position, self._stop, self._attempts.watch)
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


def _split(buffers: list[memoryview], count: int) -> tuple[list[memoryview], list[memoryview]]:
    """The first `count` bytes of the buffers, and the rest."""
    if sum(map(len, buffers)) > count:
        for number, buffer in enumerate(buffers):
            if count < len(buffer):
                before = [buffer[:count]] if count else []
                return buffers[:number] + before, [buffer[count:], *buffers[number + 1 :]]
            count -= len(buffer)
    return buffers, []
