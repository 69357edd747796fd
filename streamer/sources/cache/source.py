"""A remote file, read from the disk where it is cached and from its origin where it is not.

A reader writes what it has just received, from the load's own memory, while the other readers keep
the network busy. So the cache holds no buffers, and has nothing left to write when a load returns.
"""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from streamer.errors import IntegrityError
from streamer.runtime.meter import BusyTimer, Counter
from streamer.sources.base import PROBE_BYTES, Reader, Source, split
from streamer.sources.memory import BytesReader
from streamer.units import MiB

from .doubts import doubt
from .extents import EXTENT_BYTES, Extent, Extents
from .weak import WeakFiles

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0
_FAST_DISK = 500e6
_UNNOTICED_SHARE = 0.1
_LONGEST_JSON = 32 * MiB


class FileInfo(NamedTuple):
    name: str
    size: int
    version: str
    sequential: bool
    sha256: str | None


class CachedSource(Source):
    remote = True
    was_doubted = False
    """Its origin may have given the same wrong bytes twice, so they need checking again."""
    may_ask_origin = False
    """Its origin is up, and may know more of it than it said at first."""

    def __init__(
        self, info: FileInfo, extents: Extents, reopen: Callable[[], Source], head: bytes | None
    ) -> None:
        """`head` is `None` if the origin is down. `reopen` gives the origin, at the first miss."""
        self.name, self.size, self.version, self.sequential, digest = info
        self.sha256 = bytes.fromhex(digest) if digest else None
        self.extents = extents
        self.job = extents.entry.store.job
        self.hit_bytes, self.missed_bytes = Counter(), Counter()
        self.job.add_cleanup(self._log_totals)
        self.throttle = self.job.shared(_WriteThrottle, _WriteThrottle)
        self._reopen = reopen
        self._origin: Source | None = None
        self._opening = threading.Lock()
        self.ranges: list[tuple[int, int]] = []
        """The start and stop of each read beyond the head, in order."""
        self._weak: WeakFiles | None = None
        self.head = self.read(0, min(self.size, PROBE_BYTES)) if head is None else head
        if head is not None and not self.keep_head():
            extents.entry.store.restart(extents.entry)
            self.keep_head()

    def keep_head(self) -> bool:
        """Store the head, or repair it on the disk. False if the disk has other bytes for it."""
        stored = bytearray(len(self.head))
        with _CachedReader(self, 0, len(stored), partial(BytesReader, self.head)) as reader:
            reader.fill([memoryview(stored)])
        return stored == self.head

    def join(self, weak: WeakFiles) -> None:
        """Use the disk only as far as the rule for weak versions allows."""
        self._weak, self.weak_version = weak, True
        weak.add(self)

    def reader(self, offset: int, nbytes: int) -> Reader:
        if offset + nbytes > PROBE_BYTES:
            self.ranges.append((offset, offset + nbytes))
        return _CachedReader(self, offset, offset + nbytes, self._origin_reader, self._weak)

    def find_sha256(self) -> bytes | None:
        if self.sha256 is None and self.may_ask_origin:
            self.sha256 = self.origin().find_sha256()
        return self.sha256

    def will_read(self, offset: int, nbytes: int) -> bool:
        return self._weak is not None and self._weak.will_read(self, offset, offset + nbytes)

    def read(self, offset: int, nbytes: int) -> bytes:
        missed = self.missed_bytes.value
        data = super().read(offset, nbytes)
        # Other libraries parse configs and tokenizers, after the load, where no failure is seen.
        is_json = self.name.endswith(".json") and nbytes == self.size <= _LONGEST_JSON
        if is_json and (self.was_doubted or self.missed_bytes.value > missed):
            try:
                json.loads(data, object_pairs_hook=len)
            except (ValueError, RecursionError):
                doubt(self.extents.entry, [(0, self.size)])
        return data

    def origin(self) -> Source:
        with self._opening:
            if self._origin is None:
                self.job.raise_if_cancelled()
                origin = self._reopen()
                if (origin.version, origin.size) != (self.version, self.size):
                    raise IntegrityError(
                        f"{self.name} is no longer the version that this load began with; "
                        "load it again",
                        source=self.name,
                    )
                self._origin = origin
            return self._origin

    def _origin_reader(self, offset: int, nbytes: int) -> Reader:
        return self.origin().reader(offset, nbytes)

    def _log_totals(self) -> None:
        hit, missed = self.hit_bytes.value, self.missed_bytes.value
        logger.debug("%s: the cache hit %d bytes and missed %d", self.name, hit, missed)


class _WriteThrottle:
    """Stops one job's writes to the cache while a slow disk would hold up its load."""

    def __init__(self) -> None:
        self.fetching_ns, self.writing_ns, self.written = Counter(), Counter(), Counter()
        self.disk = BusyTimer()

    def may_write(self) -> bool:
        unnoticed = self.writing_ns.value <= _UNNOTICED_SHARE * self.fetching_ns.value
        return unnoticed or self.disk.seconds <= _GRACE_SECONDS + self.written.value / _FAST_DISK


@contextmanager
def _timed(total_ns: Counter) -> Iterator[None]:
    started = time.perf_counter_ns()
    yield
    total_ns.add(time.perf_counter_ns() - started)


class _CachedReader(Reader):
    def __init__(
        self,
        source: CachedSource,
        start: int,
        stop: int,
        fetch: Callable[[int, int], Reader],
        weak: WeakFiles | None = None,
    ) -> None:
        self._weak = weak
        self._source = source
        self._fetch = fetch
        self._extents = source.extents
        self._store = source.extents.entry.store
        self._position = start
        self._stop = stop
        self._origin: Reader | None = None
        self._origin_range = range(0)
        """What `_origin` has yet to deliver."""

    def fill(self, buffers: Sequence[memoryview]) -> None:
        wanted = [buffer for buffer in buffers if buffer]
        while wanted and self._hit(wanted, self._extents.find(self._position), self._weak):
            pass
        if not wanted:
            return
        if self._weak is not None:
            self._weak.refill(self._source)
        with self._extents.locked(self._position, sum(map(len, wanted))) as locked:
            while wanted:
                extent = self._extents.find(self._position, afresh=True)
                if not self._hit(wanted, extent):
                    self._miss(wanted, extent, locked)

    def close(self) -> None:
        if self._origin is not None:
            self._origin.close()
            self._origin = None

    @property
    def _streaming(self) -> bool:
        """Whether leaving the origin would mean reading it again from its first byte."""
        return self._origin is not None and self._source.sequential

    def _hit(
        self, wanted: list[memoryview], extent: Extent | None, weak: WeakFiles | None = None
    ) -> bool:
        """Read the next bytes from the disk, if it has them, and remove them from `wanted`."""
        if extent is None or extent.offset > self._position or self._streaming:
            return False
        self._store.job.raise_if_cancelled()
        views, rest = split(wanted, extent.stop - self._position)
        if not self._extents.read(extent, self._position, views):
            return False
        if weak is not None and not weak.admit(self._source, extent):
            return False
        wanted[:], nbytes = rest, sum(map(len, views))
        self._position += nbytes
        self._source.hit_bytes.add(nbytes)
        return True

    def _miss(self, wanted: list[memoryview], extent: Extent | None, locked: bool) -> None:
        """Fetch up to an extent's worth, and remove it from `wanted`. `extent` is from `find`."""
        start = self._position
        on_disk = extent is not None and extent.offset <= start
        if extent and on_disk and locked and not self._streaming and self._discard(extent):
            return
        limit = start - start % EXTENT_BYTES + EXTENT_BYTES
        if extent is not None:
            limit = min(limit, extent.stop if on_disk else extent.offset)
        views, wanted[:] = split(wanted[:], limit - start)
        stop = start + sum(map(len, views))
        with _timed(self._source.throttle.fetching_ns):
            self._origin_for(start, stop).fill(views)
        self._position = stop
        self._origin_range = range(stop, self._origin_range.stop)
        self._source.missed_bytes.add(stop - start)
        if locked and not on_disk:
            self._write(start, views, stop - start)

    def _origin_for(self, start: int, stop: int) -> Reader:
        """One request serves as much of the range as the disk lacks."""
        left = self._origin_range
        if self._origin is None or left.start != start or left.stop < stop:
            self.close()
            end = self._stop if self._source.sequential else self._extents.gap_end(stop, self._stop)
            self._origin = self._fetch(start, end - start)
            self._origin_range = range(start, end)
        return self._origin

    def _discard(self, extent: Extent) -> bool:
        with self._store.best_effort():
            if self._extents.discard(extent):
                self._store.warn(
                    "damage",
                    f"the cached copy of {self._source.name} is damaged at byte {extent.offset}, "
                    "so that part is fetched again; if it recurs, check the disk of "
                    f"{self._store.folder}",
                )
            return True
        return False

    def _write(self, offset: int, views: list[memoryview], nbytes: int) -> None:
        throttle = self._source.throttle
        if not throttle.may_write():
            self._store.warn(
                "slow disk",
                f"the disk of {self._store.folder.parent} is slower than {self._source.name} "
                "arrives, so part of it is left for a later load to keep; use a faster disk",
            )
            return
        with self._store.best_effort(), self._store.memory_for(nbytes) as has_memory:
            if has_memory and self._extents.entry.reserve(nbytes):
                with _timed(throttle.writing_ns), throttle.disk:
                    self._extents.write(offset, views)
                # Making a file takes time on any disk, so a small one counts as a whole extent.
                throttle.written.add(nbytes if nbytes >= MiB else EXTENT_BYTES)
