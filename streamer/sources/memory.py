"""A folder whose files are bytes in this process."""

import posixpath
from collections.abc import Mapping, Sequence

from streamer.errors import NotFoundError

from .base import PROBE_BYTES, Location, Reader, Source, copy_across


class MemoryLocation(Location):
    def __init__(self, root: str, files: Mapping[str, bytes], path: str = "") -> None:
        self._root, self._files, self._path = root, files, path.strip("/")
        self.name = f"{root}/{self._path}"

    def open(self) -> Source:
        if self._path not in self._files:
            raise NotFoundError(f"{self.name} is not among the model's files; check the path")
        return _MemorySource(self.name, self._files[self._path])

    def children(self) -> list[str]:
        prefix = self._path and f"{self._path}/"
        inside = (path.removeprefix(prefix) for path in self._files if path.startswith(prefix))
        return sorted({"".join(path.partition("/")[:2]) for path in inside})

    def child(self, path: str) -> Location:
        return MemoryLocation(self._root, self._files, f"{self._path}/{path}")

    def parent(self) -> Location:
        return MemoryLocation(self._root, self._files, posixpath.dirname(self._path))


class BytesReader(Reader):
    def __init__(self, data: bytes, offset: int, nbytes: int) -> None:
        self._rest = memoryview(data)[offset : offset + nbytes]

    def fill(self, buffers: Sequence[memoryview]) -> None:
        self._rest = self._rest[copy_across([self._rest], buffers) :]


class _MemorySource(Source):
    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.size, self.head, self._data = name, len(data), data[:PROBE_BYTES], data
        self.version = None

    def reader(self, offset: int, nbytes: int) -> Reader:
        return BytesReader(self._data, offset, nbytes)
