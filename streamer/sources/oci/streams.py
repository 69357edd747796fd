"""Reading a layer from its start: decompressing it, checking its digest, and keeping its files."""

import gzip
import hashlib
import io
import math
import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import zstandard

from streamer.errors import BudgetError, IntegrityError, SourceError
from streamer.runtime.workers import raise_if_exhausted
from streamer.sources.base import Reader, Source, fill_from, map_errors
from streamer.units import KiB, MiB, format_size

from .manifest import Layer
from .tar import MAX_RATIO, Limits, Member, damaged, is_tar, list_members

# A blob keeps this much, which is enough to unpack its first header and that file's head.
_START_BYTES = 320 * KiB
_PIECE = MiB


def compression_of(head: bytes) -> str | None:
    """By the bytes, since media types are often wrong."""
    if is_tar(head):
        return None
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    is_skippable_frame = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
    return "zstd" if head.startswith(b"\x28\xb5\x2f\xfd") or is_skippable_frame else None


def require_digest(name: str, expected: bytes, digest: bytes, file: str | None = None) -> None:
    if digest != expected:
        raise IntegrityError(
            f"{name} fails its SHA-256 check (expected {expected.hex()}, got {digest.hex()}); "
            "check the registry, or push it again",
            source=file or name,
        )


class _Stored(io.RawIOBase):
    """A blob's bytes in order, hashed as they pass."""

    def __init__(self, blob: Source, check: Callable[[], object]) -> None:
        self._blob, self._check, self._position = blob, check, 0
        self._start = blob.read(0, min(blob.size, _START_BYTES))
        self._reader: Reader | None = None
        self.hasher = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._check()
        blob, start = self._blob, self._position
        if start == blob.size:
            return 0
        if start < len(self._start):
            view = memoryview(buffer)[: len(self._start) - start]
            view[:] = self._start[start : start + len(view)]
        else:
            self._reader = self._reader or blob.reader(start, blob.size - start)
            self._reader.fill([view := memoryview(buffer)[: blob.size - start]])
        self.hasher.update(view)
        self._position += len(view)
        return len(view)

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        super().close()


class LayerStream:
    """One pass over a layer's tar archive. `check` is called often, and raises to end it."""

    def __init__(self, name: str, layer: Layer, blob: Source, check: Callable[[], object]) -> None:
        self._name, self._layer, self._check, self._position = name, layer, check, 0
        self._stored = _Stored(blob, check)
        self._plain: Any = io.BufferedReader(self._stored, _PIECE)
        self._buffered = self._plain  # Dropping it would close the blob.
        self._compression = compression = compression_of(blob.head)
        if compression == "gzip":
            self._plain = gzip.GzipFile(fileobj=self._buffered)
        elif compression == "zstd":
            decompressor = zstandard.ZstdDecompressor()
            self._plain = decompressor.stream_reader(self._buffered, read_across_frames=True)

    def members(self, limits: Limits) -> Iterator[Member]:
        """One that unpacks to too much is refused by its header, before any of it is unpacked."""
        end, allowed = (
            math.inf if self._compression else self._layer.size,
            MAX_RATIO * self._layer.size,
        )
        for member in list_members(self._name, self._read, end, limits):
            if (stop := member.offset + member.size) > allowed:
                limits.count_beyond_ratio(stop - allowed)
                allowed = stop
            yield member

    def _read(self, offset: int, nbytes: int) -> bytes:
        while self._position < offset:
            if not self._next(offset - self._position):
                return b""
        pieces = []
        while nbytes and (piece := self._next(nbytes)):
            pieces.append(piece)
            nbytes -= len(piece)
        return b"".join(pieces)

    def pieces(self, offset: int, nbytes: int) -> Iterator[bytes]:
        for start in range(offset, offset + nbytes, _PIECE):
            wanted = min(_PIECE, offset + nbytes - start)
            if len(piece := self._read(start, wanted)) < wanted:
                raise damaged(self._name, "it ends within a file")
            yield piece

    def finish(self, file: str | None = None) -> None:
        """Read what is left of the blob, and check its digest. `file` is blamed for a failure."""
        scratch = bytearray(_PIECE)
        while self._stored.readinto(scratch):
            pass
        require_digest(self._name, self._layer.sha256, self._stored.hasher.digest(), file)

    def close(self) -> None:
        self._stored.close()

    def _next(self, nbytes: int) -> bytes:
        self._check()
        errors = (gzip.BadGzipFile, EOFError, zlib.error, zstandard.ZstdError)
        with map_errors(lambda it: damaged(self._name, f"it cannot be unpacked ({it})"), *errors):
            piece: bytes = self._plain.read(min(nbytes, _PIECE))
        self._position += len(piece)
        return piece


class Spool:
    """A temporary file with no name, for files that have streamed by before they are asked for."""

    def __init__(self, name: str) -> None:
        self._name, self._lock, self._resources = name, threading.Lock(), ExitStack()
        self._fd: int | None = None
        self._end = 0

    def reserve(self, nbytes: int) -> int:
        """The offset of so many new bytes."""
        with self._lock, map_errors(self._no_room, OSError):
            if self._fd is None:
                self._fd = self._resources.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
            if nbytes >= MiB:  # Refuse now, rather than once the disk is full.
                disk = os.fstatvfs(self._fd)
                if nbytes > disk.f_bavail * disk.f_frsize:
                    raise OSError(0, f"there is no room for {format_size(nbytes)}")
            self._end += nbytes
            return self._end - nbytes

    def write(self, offset: int, data: bytes) -> None:
        assert self._fd is not None
        done = 0
        with map_errors(self._no_room, OSError):
            while done < len(data):
                done += os.pwrite(self._fd, memoryview(data)[done:], offset + done)

    def reader(self, offset: int) -> Reader:
        assert self._fd is not None
        return _SpoolReader(self._name, self._fd, offset)

    def close(self) -> None:
        self._resources.close()

    def _no_room(self, error: OSError) -> Exception:
        raise_if_exhausted(error)
        return BudgetError(
            f"{self._name} has a compressed layer, whose files cannot be kept in the temporary "
            f"folder: {error.strerror}; set TMPDIR to a larger disk, or publish it uncompressed"
        )


class _SpoolReader(Reader):
    def __init__(self, name: str, fd: int, offset: int) -> None:
        self._name, self._fd, self._offset = name, fd, offset

    def fill(self, buffers: Sequence[memoryview]) -> None:
        with map_errors(self._lost, OSError):
            fill_from(self._read, buffers)

    def _read(self, buffers: list[memoryview]) -> int:
        if not (count := os.preadv(self._fd, buffers, self._offset)):
            raise OSError(0, "it has been cut short")
        self._offset += count
        return count

    def _lost(self, error: OSError) -> Exception:
        return SourceError(
            f"the temporary copy of {self._name} cannot be read: {error.strerror}; check TMPDIR"
        )
