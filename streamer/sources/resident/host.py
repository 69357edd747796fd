"""A model in a daemon's host memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from streamer.devices.memory import Bytes, map_private
from streamer.errors import SourceError
from streamer.protocol.arrivals import Arrivals
from streamer.protocol.attach import Grant
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source, fill_from
from streamer.sources.local import FileSource


class HostResident(FileSource):
    """Loads to a GPU read it as a file, since pinning its mapping would copy every page."""

    cached = True

    def __init__(self, fd: int, name: str, lease: object = None) -> None:
        super().__init__(fd, name)
        self._lease = lease

    def map(self) -> Bytes:
        return map_private(self.fd, self.size, self._lease)

    def release(self) -> None:
        """Let go of the lease, which then lasts only for as long as the mappings do."""
        self._lease = None


class ArrivingResident(Source):
    """A model that is still loading. What has not arrived reads as zeros, so every use waits."""

    cached = True

    def __init__(self, job: Job, grant: Grant, name: str) -> None:
        self.name, self.size, self.version = name, grant.manifest.size, None
        self.arrivals = Arrivals(job, grant)
        self._fd, self._lease = grant.fd, grant.lease

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _WaitingReader(self.arrivals, self._fd, offset)

    def map(self) -> Bytes:
        self.arrivals.wait_for(0, self.size)
        return self.map_window(0, self.size)

    def map_window(self, start: int, stop: int) -> Bytes:
        """Good only for the bytes that have arrived by now.

        A write to one tensor copies its pages, and a later neighbour would never show in those.
        """
        return map_private(self._fd, stop - start, self._lease, start)

    def release(self) -> None:
        del self.arrivals, self._lease


@dataclass
class _WaitingReader(Reader):
    arrivals: Arrivals
    fd: int
    offset: int

    def fill(self, buffers: Sequence[memoryview]) -> None:
        self.arrivals.wait_for(self.offset, self.offset + sum(map(len, buffers)))
        fill_from(self._read, buffers)

    def _read(self, buffers: list[memoryview]) -> int:
        if not (count := os.preadv(self.fd, buffers, self.offset)):
            raise SourceError("the daemon's memory is shorter than it said; load the model again")
        self.offset += count
        return count
