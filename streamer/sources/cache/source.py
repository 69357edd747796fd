"""A remote file read from the disk where it is there, and from its origin where it is not."""

import io
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from streamer.errors import IntegrityError
from streamer.sources.base import PROBE_BYTES, Reader, Source

from .extents import EXTENT_BYTES, Extent, Extents
from .pace import Pace

_LONGEST_WAIT = 10.0


class Facts(NamedTuple):
    """What opening a file told of it."""

    name: str
    size: int
    version: str
    sequential: bool
    sha256: str | None


def facts_of(source: Source) -> Facts | None:
    """`None` for a file that is not to be kept: a local one, or one with no version."""
    # Servers answer for an empty file with a 416, which need not carry a version.
    version = source.version or (None if source.size else "empty")
    if not source.remote or version is None:
        return None
    digest = source.sha256 and source.sha256.hex()
    return Facts(source.name, source.size, version, source.sequential, digest or None)


class CachedSource(Source):
    remote = True

    def __init__(
        self, facts: Facts, extents: Extents, open_origin: Callable[[], Source], head: bytes | None
    ) -> None:
        """`head` is `None` if the origin is down. `open_origin` is called at the first miss."""
        self.name, self.size, self.version, self.sequential, digest = facts
        self.sha256 = bytes.fromhex(digest) if digest else None
        self.extents = extents
        self.store = extents.entry.store
        self.pace = self.store.job.shared(Pace, Pace)
        self._open_origin = open_origin
        self._origin: Source | None = None
        self._opening = threading.Lock()
        if head is None:
            self.head = self.read(0, min(self.size, PROBE_BYTES))
        else:
            self.head = head
            # Reading it as if from the origin puts it on the disk, or mends it there.
            with _CachedReader(self, 0, len(head), partial(_BytesReader, head)) as reader:
                reader.fill([memoryview(bytearray(len(head)))])

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _CachedReader(self, offset, offset + nbytes, self._origin_reader)

    def _origin_reader(self, offset: int, nbytes: int) -> Reader:
        with self._opening:
            if self._origin is None:
                self.store.job.raise_if_cancelled()
                origin = self._open_origin()
                if (origin.version, origin.size) != (self.version, self.size):
                    raise IntegrityError(
                        f"{self.name} is no longer the version that this load began with; "
                        "load it again"
                    )
                self._origin = origin
        return self._origin.reader(offset, nbytes)


class _BytesReader(Reader):
    def __init__(self, data: bytes, offset: int, nbytes: int) -> None:
        self._rest = io.BytesIO(data[offset : offset + nbytes])

    def fill(self, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            buffer[:] = self._rest.read(len(buffer))


class _Views:
    """Buffers laid end to end, used up from the front."""

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        self._views = deque(view.cast("B") for view in buffers if view.nbytes)
        self.nbytes = sum(map(len, self._views))

    def take(self, nbytes: int) -> list[memoryview]:
        taken = []
        self.nbytes -= nbytes
        while nbytes:
            view = self._views.popleft()
            if len(view) > nbytes:
                self._views.appendleft(view[nbytes:])
                view = view[:nbytes]
            taken.append(view)
            nbytes -= len(view)
        return taken

    def put_back(self, views: list[memoryview]) -> None:
        self._views.extendleft(reversed(views))
        self.nbytes += sum(map(len, views))


class _CachedReader(Reader):
    def __init__(
        self, source: CachedSource, start: int, stop: int, fetch: Callable[[int, int], Reader]
    ) -> None:
        self._source = source
        self._fetch = fetch
        self._extents = source.extents
        self._store = source.store
        self._position = start
        self._stop = stop
        self._origin: Reader | None = None
        self._origin_range = range(0)
        """What `_origin` has yet to deliver."""

    def fill(self, buffers: Sequence[memoryview]) -> None:
        wanted = _Views(buffers)
        while wanted.nbytes and self._from_disk(wanted, self._extents.find(self._position)):
            pass
        if not wanted.nbytes:
            return
        with self._locked(wanted.nbytes) as locked:
            while wanted.nbytes:
                extent = self._extents.find(self._position, afresh=True)
                if not self._from_disk(wanted, extent):
                    self._miss(wanted, extent, locked)

    def close(self) -> None:
        if self._origin is not None:
            self._origin.close()
            self._origin = None

    def _from_disk(self, wanted: _Views, extent: Extent | None) -> bool:
        if extent is None or extent.offset > self._position:
            return False
        if self._origin is not None and self._source.sequential:
            return False  # To come back to the origin would be to start again from its first byte.
        self._store.job.raise_if_cancelled()
        stop = min(extent.stop, self._position + wanted.nbytes)
        views = wanted.take(stop - self._position)
        if not self._extents.read(extent, self._position, views):
            wanted.put_back(views)
            return False
        self._position = stop
        return True

    def _miss(self, wanted: _Views, extent: Extent | None, locked: bool) -> None:
        """Fetch the next bytes, up to an extent's worth. `extent` is what `find` gave."""
        start = self._position
        passing = self._origin is not None and self._source.sequential
        held = extent is not None and extent.offset <= start
        if extent and held and locked and not passing and self._discard(extent):
            return
        stop = min(start + wanted.nbytes, start - start % EXTENT_BYTES + EXTENT_BYTES)
        if extent is not None:
            stop = min(stop, extent.stop if held else extent.offset)
        views = wanted.take(stop - start)
        with self._source.pace.fetching():
            self._origin_for(start, stop).fill(views)
        self._position = stop
        self._origin_range = range(stop, self._origin_range.stop)
        if locked and not held:
            self._keep(start, views, stop - start)

    def _origin_for(self, start: int, stop: int) -> Reader:
        """One request serves as much of the range as the disk lacks."""
        left = self._origin_range
        if self._origin is None or left.start != start or left.stop < stop:
            self.close()
            sequential = self._source.sequential
            end = self._stop if sequential else self._extents.gap_end(stop, self._stop)
            self._origin = self._fetch(start, end - start)
            self._origin_range = range(start, end)
        return self._origin

    def _discard(self, extent: Extent) -> bool:
        try:
            damaged = self._extents.discard(extent)
        except OSError as error:
            self._store.failed(error)
            return False
        if damaged:
            self._store.warn(
                "damage",
                f"the cached copy of {self._source.name} is damaged at byte {extent.offset}, so "
                f"that part is fetched again; if it recurs, check the disk of {self._store.folder}",
            )
        return True

    def _keep(self, offset: int, views: list[memoryview], nbytes: int) -> None:
        if not self._source.pace.may_write():
            self._store.warn(
                "pace",
                f"the disk of {self._store.folder.parent} is slower than {self._source.name} "
                "arrives, so part of it is left for a later load to keep; use a faster disk",
            )
            return
        try:
            with self._source.pace.writing(nbytes):
                if self._extents.entry.make_room(nbytes):
                    self._extents.write(offset, views)
        except OSError as error:
            self._store.failed(error)

    @contextmanager
    def _locked(self, nbytes: int) -> Iterator[bool]:
        """Wait for whoever is fetching these bytes. Only a range's holder changes its extents."""
        job, pace = self._store.job, self._source.pace
        give_up = time.monotonic() + min(job.config.timeout, _LONGEST_WAIT)
        with ExitStack() as held:
            try:
                lock = held.enter_context(self._extents.locks())
                while not (locked := lock.take(self._position, nbytes)) and pace.patient:
                    job.sleep(0.005)
                    if time.monotonic() > give_up:
                        pace.patient = False
            except OSError as error:
                self._store.failed(error)
                locked = False
            yield locked
