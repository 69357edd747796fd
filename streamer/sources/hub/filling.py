"""A file of the Hub that goes into the Hub's cache as a load reads it."""

import hashlib
import logging
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from streamer.errors import IntegrityError, SourceError
from streamer.sources.base import PROBE_BYTES, Reader, Source, fill_from, map_errors
from streamer.sources.http.stalls import interruptibly
from streamer.units import MiB

from .cache_writer import CacheWriter, PendingBlob

logger = logging.getLogger(__name__)

# Until this much is read it is held in memory, so that a job that reads only headers leaves the
# blob to the one that reads the weights.
_HELD_BYTES = MiB
# What a load skips, such as an archive's framing, is fetched for it only within these limits.
_SKIPPED_SHARE = 1 / 16
_MOST_GAPS = 64


class FillingSource(Source):
    """Readers write what they receive. The last one to close checks the blob and publishes it."""

    remote = True

    def __init__(self, origin: Source, writer: CacheWriter, path: str, digest: str) -> None:
        self.name, self.size, self.version = origin.name, origin.size, origin.version
        self.head, self.sequential, self.sha256 = origin.head, origin.sequential, origin.sha256
        self._origin, self._writer, self._job = origin, writer, writer.job
        self._path, self._digest = path, digest
        self._lock = threading.RLock()
        self._readers = 0
        self._filling = True
        self._published = False
        self._received = [(0, len(self.head))]
        self._missing = self.size - len(self.head)
        """No more than what is missing, since bytes that are read twice count twice."""
        self._held = [(0, self.head)]
        self._pending: PendingBlob | None = None
        self._job.add_cleanup(self._stop_filling)
        self._finish_if_due()

    def reader(self, offset: int, nbytes: int) -> Reader:
        with self._lock:
            if self._filling:
                reader = _KeepingReader(self, self._origin.reader(offset, nbytes), offset, nbytes)
                self._readers += 1
                return reader
        if self._published:
            with suppress(OSError):
                fd = os.open(self._writer.blobs / self._digest, os.O_RDONLY)
                return _BlobReader(self.name, fd, offset)
        return self._origin.reader(offset, nbytes)

    def keep(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Take bytes that a reader has just received."""
        nbytes = sum(map(len, buffers))
        with self._writer.best_effort():
            try:
                with self._lock:
                    if not self._filling:
                        return
                    self._received.append((offset, offset + nbytes))
                    self._missing -= nbytes
                    if self.size - self._missing <= _HELD_BYTES and not self._pending:
                        self._held.append((offset, b"".join(buffers)))
                        return
                    pending = self._begin()
                pending.write(offset, buffers)
            except OSError as error:
                self._filling = False  # The last reader closes the file, which others still use.
                if not isinstance(error, BlockingIOError):
                    raise

    def reader_closed(self, *, at_end: bool) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers and not self._filling:
                self._stop_filling()
            elif not self._readers and at_end:
                self._finish_if_due()

    def _begin(self) -> PendingBlob:
        if self._pending is None:
            self._pending = PendingBlob(self._writer.blobs / self._digest, self.size)
            for offset, data in self._held:
                self._pending.write(offset, [memoryview(data)])
            self._held = []
        return self._pending

    def _finish_if_due(self) -> None:
        """No reader is open, and new ones wait for the lock, so nothing else writes meanwhile."""
        allowed = 0 if self.sequential else max(PROBE_BYTES, self.size * _SKIPPED_SHARE)
        if self._missing > allowed:
            return
        gaps = _gaps(self._received, self.size)
        if len(gaps) > _MOST_GAPS or sum(map(len, gaps)) > allowed:
            return
        try:
            with self._writer.best_effort(), suppress(BlockingIOError):
                self._finish(self._begin(), gaps)
        except SourceError as error:  # The load itself may not need these bytes.
            self._writer.warn(str(error))
        finally:
            self._stop_filling()

    def _finish(self, pending: PendingBlob, gaps: list[range]) -> None:
        buffer = memoryview(bytearray(min(self.size, MiB)))
        for gap in gaps:
            with self._origin.reader(gap.start, len(gap)) as reader:
                for offset in gap[::MiB]:
                    reader.fill([piece := buffer[: gap.stop - offset]])
                    pending.write(offset, [piece])
        if not self._matches_digest(pending.fd):
            if self.sha256 is None:  # A mirror's ETag can look like git's SHA-1, and be another.
                self._writer.warn(f"{self.name} does not match its digest; check HF_ENDPOINT")
                return
            raise IntegrityError(
                f"{self.name}: the whole file fails its SHA-256 check; load it again, and check "
                "HF_ENDPOINT and the network",
                source=self.name,
            )
        interruptibly(self._job, partial(os.fsync, pending.fd))
        with self._writer.lock(self._digest):
            pending.publish()
            self._published = True
            self._writer.link(self._path, self._digest)
        logger.debug("%s: kept in the Hub cache", self.name)

    def _matches_digest(self, fd: int) -> bool:
        """Hash what the disk holds, since the ranges arrived in no order."""
        hasher = hashlib.sha256()
        if self.sha256 is None:
            hasher = hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        for offset in range(0, self.size, MiB):
            self._job.raise_if_cancelled()
            hasher.update(os.pread(fd, MiB, offset))
        return hasher.hexdigest() == self._digest

    def _stop_filling(self) -> None:
        self._filling, self._held = False, []
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.close()


def _gaps(received: list[tuple[int, int]], size: int) -> list[range]:
    gaps, position = [], 0
    for start, stop in [*sorted(received), (size, size)]:
        if start > position:
            gaps.append(range(position, start))
        position = max(position, stop)
    return gaps


class _KeepingReader(Reader):
    def __init__(self, source: FillingSource, origin: Reader, offset: int, nbytes: int) -> None:
        self._source, self._origin = source, origin
        self._position, self._stop = offset, offset + nbytes
        self._closed = False

    def fill(self, buffers: Sequence[memoryview]) -> None:
        self._origin.fill(buffers)
        self._source.keep(self._position, buffers)
        self._position += sum(map(len, buffers))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._origin.close()
            self._source.reader_closed(at_end=self._position == self._stop)


class _BlobReader(Reader):
    """Reads the published blob, so that bytes which were fetched for it are not fetched again."""

    def __init__(self, name: str, fd: int, offset: int) -> None:
        self._name, self._offset = name, offset
        self._file = open(fd, "rb", buffering=0)  # noqa: SIM115 (`close` closes it)

    def fill(self, buffers: Sequence[memoryview]) -> None:
        with map_errors(self._unreadable, OSError):
            fill_from(self._read, buffers)

    def close(self) -> None:
        self._file.close()

    def _read(self, buffers: list[memoryview]) -> int:
        if not (count := os.preadv(self._file.fileno(), buffers, self._offset)):
            raise self._unreadable(f"it ends at byte {self._offset}")
        self._offset += count
        return count

    def _unreadable(self, cause: object) -> SourceError:
        return SourceError(
            f"{self._name} cannot be read from the Hub cache ({cause}); check its disk"
        )
