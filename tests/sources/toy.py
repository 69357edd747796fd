"""The least that a new source has to be: `toy://bucket/key`, kept in the folder `TOY_URL`."""

import os
import zlib
from pathlib import Path

from streamer.errors import IntegrityError, NotFoundError
from streamer.sources.base import (
    PROBE_BYTES,
    BucketLocation,
    OutageError,
    Reader,
    Source,
    map_errors,
)


class ToyLocation(BucketLocation):
    def open(self):
        with map_errors(lambda _: NotFoundError(f"{self.name} does not exist"), OSError):
            return ToySource(self.name, self._path())

    def children(self):
        return [path.name + "/" * path.is_dir() for path in self._path().glob("*")]

    def _path(self):
        self.job.guard.check_url(self.name, self.name)
        bucket = Path(os.environ["TOY_URL"], self.bucket)
        if not bucket.exists():
            raise OutageError(f"{self.name} cannot be reached")
        return bucket / self.key


class ToySource(Source):
    remote = True

    def __init__(self, name, path):
        self.name, self._path, self._data = name, path, path.read_bytes()
        self.size, self.version = len(self._data), f"{name}:{zlib.crc32(self._data)}"
        self.head = self.read(0, min(self.size, PROBE_BYTES))

    def reader(self, offset, nbytes):
        if self._path.read_bytes() != self._data:
            raise IntegrityError(f"{self.name} changed during the load", source=self.name)
        return ToyReader(memoryview(self._data)[offset : offset + nbytes])


class ToyReader(Reader):
    def __init__(self, data):
        self._rest = data

    def fill(self, buffers):
        for buffer in buffers:
            buffer[:], self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
