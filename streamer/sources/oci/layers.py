"""Listing a layer, and opening its files.

A plain file or a tar is read by ranges. A compressed tar of one named file streams to its reader.
Any other compressed tar can be listed only by a pass over all of it, so that pass keeps its files.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from streamer.errors import FormatError, IntegrityError
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import PROBE_BYTES, Reader, Source, copy_across
from streamer.sources.http.endpoint import Endpoint
from streamer.sources.http.source import HttpSource
from streamer.sources.memory import BytesReader
from streamer.units import KiB, MiB

from .manifest import Layer
from .registry import Registry
from .streams import LayerStream, Spool, compression_of, require_digest
from .tar import Kind, Limits, Member, is_tar, list_members
from .tree import is_system_file, parts_of

_SHORTEST_WINDOW, _LONGEST_WINDOW = 16 * KiB, 8 * MiB
_LARGEST_SIDE_LAYER = 64 * MiB
_SIDE_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken", ".py")

Check = Callable[[], object]


class _Seen(NamedTuple):
    """A file that has passed by in a layer whose digest was right."""

    sha256: bytes
    kept_at: int | None


class LayerFiles:
    """What a job and its children know of one layer."""

    def __init__(self, registry: Registry, layer: Layer, is_image: bool, spool: Spool) -> None:
        self._registry, self._layer, self._is_image, self._spool = registry, layer, is_image, spool
        self._name = f"the layer {layer.short_name} of {registry.reference.name}"
        self._lock = threading.Lock()
        self._is_archive, self._is_streamed = layer.is_archive, False
        self._has_weights = False
        self._members: list[Member] = []
        self._seen: dict[int, _Seen] = {}
        """By offset."""
        self.compression: str | None = None

    def members(self, job: Job, limits: Limits, check: Check) -> Sequence[Member]:
        layer = self._layer
        if self._is_archive and layer.size:
            blob = self._blob(job)
            self.compression = compression_of(blob.head)
            # `oras push --config` can make plain files look like the layers of an image.
            self._is_archive = bool(self.compression or is_tar(blob.head) or not layer.path)
        if not self._is_archive:
            limits.count(1, len(layer.path or ""))
            return [Member(layer.path or "", Kind.FILE, 0, layer.size)]
        if not layer.size:
            return []
        self._is_streamed = bool(self.compression) or blob.sequential
        if not self._is_streamed:
            read = _Windows(blob, check).read
            self._members = list(list_members(self._name, read, blob.size, limits))
        else:
            self._members = self._only_file(job, limits) or self._pass(
                job, limits, check, keep=True
            )
        self._has_weights = any(
            layouts.is_weights(name := it.path.rpartition("/")[2]) and not name.endswith(".json")
            for it in (self._members if layer.size <= _LARGEST_SIDE_LAYER else ())
        )
        return self._members

    def open(self, job: Job, name: str, member: Member) -> Source:
        layer = self._layer
        if member.kind is Kind.SPARSE:
            raise FormatError(f"{name} is a sparse file in its tar; pack it without `--sparse`")
        version = f"{layer.digest}:{member.offset}:{member.size}"
        find_sha256 = partial(self._sha256_of, job, member)
        if not member.size:
            source: Source = _File(name, 0, partial(BytesReader, b""), find_sha256)
        elif not self._is_archive:
            source = _Blob(self._registry.blob(job, name, layer.digest), layer)
        elif not self._is_streamed:
            blob = self._blob(job)
            source = _File(
                name, member.size, lambda at, n: blob.reader(member.offset + at, n), find_sha256
            )
        elif (seen := self._seen.get(member.offset)) and (start := seen.kept_at) is not None:
            source = _File(
                name, member.size, lambda at, _: self._spool.reader(start + at), find_sha256
            )
            source.sha256 = seen.sha256
        else:
            stream = partial(self._stream, job, job.raise_if_cancelled)
            source = _File(name, member.size, partial(_Streamed, name, stream, member), find_sha256)
            source.sequential = True
        is_cheap = max(layer.size, member.size) <= _LARGEST_SIDE_LAYER and not self._has_weights
        if is_cheap and name.endswith(_SIDE_SUFFIXES):
            source = _SideFile(source)
        source.version = version
        return source

    def _blob(self, job: Job) -> Source:
        # Not made within `job.shared`, whose lock every request takes.
        opened = job.shared(self, list[Source])
        if not opened:
            name = self._registry.reference.name
            opened.append(_Blob(self._registry.blob(job, name, self._layer.digest), self._layer))
        return opened[0]

    def _stream(self, job: Job, check: Check) -> LayerStream:
        return LayerStream(self._name, self._layer, self._blob(job), check)

    def _only_file(self, job: Job, limits: Limits) -> list[Member]:
        """ModelPack gives each file a layer of its own, and names it in the manifest."""
        if self._is_image or not self._layer.path:
            return []
        wanted, members = parts_of(self._layer.path), []
        with closing(self._stream(job, job.raise_if_cancelled)) as stream:
            for member in stream.members(limits):
                members.append(member)
                parts = parts_of(member.path)
                if member.kind is Kind.FILE and parts == wanted:
                    return members
                if member.kind is not Kind.FOLDER or len(parts) >= len(wanted):
                    break
        return []

    def _pass(self, job: Job, limits: Limits, check: Check, *, keep: bool) -> list[Member]:
        """Read the whole layer, check its digest, and note that of each file."""
        members, seen = [], {}
        with closing(self._stream(job, check)) as stream:
            for member in stream.members(limits):
                members.append(member)
                if member.kind is not Kind.FILE:
                    continue
                is_kept = keep and not (self._is_image and is_system_file(member.path))
                kept_at = position = self._spool.reserve(member.size) if is_kept else None
                hasher = hashlib.sha256()
                for piece in stream.pieces(member.offset, member.size):
                    hasher.update(piece)
                    if position is not None:
                        self._spool.write(position, piece)
                        position += len(piece)
                seen[member.offset] = _Seen(hasher.digest(), kept_at)
            stream.finish()
        if self._members and members != self._members:
            raise IntegrityError(
                f"{self._name} holds other files than its manifest or its first reading showed; "
                "push it again"
            )
        self._seen = seen
        return members

    def _sha256_of(self, job: Job, member: Member) -> bytes:
        """A layer's digest vouches for its files only through a pass over all of it."""
        if not member.size:
            return hashlib.sha256().digest()
        with self._lock:
            if not self._seen:
                self._pass(job, Limits(self._name), job.raise_if_cancelled, keep=False)
            return self._seen[member.offset].sha256


class _Blob(HttpSource):
    def __init__(self, endpoint: Endpoint, layer: Layer) -> None:
        super().__init__(endpoint)
        if self.size != layer.size:
            raise IntegrityError(
                f"the blob {layer.short_name} of {self.name} has {layer.size} bytes by its "
                f"manifest, but the registry gives {self.size}; push it again",
                source=self.name,
            )
        self.sha256 = layer.sha256


class _SideFile(Source):
    """A config, a tokenizer or an index. Other libraries parse it, so it is always checked."""

    remote = True

    def __init__(self, file: Source) -> None:
        self.name, self.size, self.head, self.sha256 = file.name, file.size, file.head, file.sha256
        self._file, self._lock = file, threading.Lock()
        self._data: bytes | None = None
        if self.size == len(self.head):
            self._checked()

    def reader(self, offset: int, nbytes: int) -> Reader:
        return BytesReader(self._checked(), offset, nbytes)

    def find_sha256(self) -> bytes | None:
        self.sha256 = self._file.find_sha256()
        return self.sha256

    def _checked(self) -> bytes:
        with self._lock:
            if self._data is None:
                data, expected = self._file.read(0, self.size), self._file.find_sha256()
                assert expected is not None
                require_digest(self.name, expected, hashlib.sha256(data).digest())
                self._data = data
            return self._data


class _File(Source):
    remote = True

    def __init__(
        self,
        name: str,
        size: int,
        open_reader: Callable[[int, int], Reader],
        find_sha256: Callable[[], bytes],
    ) -> None:
        self.name, self.size = name, size
        self._open_reader, self._find_sha256 = open_reader, find_sha256
        self.head = self.read(0, min(size, PROBE_BYTES))

    def reader(self, offset: int, nbytes: int) -> Reader:
        return self._open_reader(offset, nbytes)

    def find_sha256(self) -> bytes | None:
        self.sha256 = self._find_sha256()
        return self.sha256


class _Streamed(Reader):
    """A range of a file, from a pass that starts at its layer's first byte."""

    def __init__(
        self, name: str, stream: Callable[[], LayerStream], member: Member, offset: int, nbytes: int
    ) -> None:
        self._stream, self._rest = stream(), memoryview(b"")
        self._pieces = self._read(name, member, offset, nbytes)

    def _read(self, name: str, member: Member, offset: int, nbytes: int) -> Iterator[bytes]:
        left = member.size - offset
        for piece in self._stream.pieces(member.offset + offset, nbytes):
            if not (left := left - len(piece)):  # The last bytes wait for the digest.
                self._stream.finish(name)
            yield piece

    def fill(self, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            while buffer:
                self._rest = self._rest or memoryview(next(self._pieces))
                count = copy_across([self._rest], [buffer])
                buffer, self._rest = buffer[count:], self._rest[count:]

    def close(self) -> None:
        self._stream.close()


class _Windows:
    """Reads a tar's headers. Where files are small, each request covers twice as many."""

    def __init__(self, blob: Source, check: Check) -> None:
        self._blob, self._check, self._start, self._data = blob, check, 0, blob.head

    def read(self, offset: int, nbytes: int) -> bytes:
        nbytes, stop = min(nbytes, self._blob.size - offset), self._start + len(self._data)
        if nbytes <= 0:
            return b""
        if offset + nbytes > stop:
            self._check()
            is_near = offset < stop + len(self._data)
            window = min(2 * len(self._data), _LONGEST_WINDOW) if is_near else _SHORTEST_WINDOW
            data = bytearray(min(max(nbytes, window), self._blob.size - offset))
            with self._blob.reader(offset, len(data)) as reader:
                reader.fill([memoryview(data)])
            self._start, self._data = offset, bytes(data)
        return self._data[offset - self._start : offset - self._start + nbytes]
