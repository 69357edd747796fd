"""One file's bytes on disk, as extents: `STRIPE/OFFSET-LENGTH-CHECKSUM`.

An extent counts only if its bytes match its name, which is checked as it is read. So it appears
whole or not at all, whenever a process or the power fails, and nothing needs `fsync`. Each has its
own file, since the kernel serialises buffered writes to one file.
"""

import fcntl
import os
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import xxhash

from streamer.runtime.linux import preallocate
from streamer.sources.base import PROBE_BYTES, Reader, batches
from streamer.units import KiB, MiB

from .store import CacheEntry, make_folder, open_file

EXTENT_BYTES = 4 * MiB
"""No extent crosses a multiple of this."""

_STRIPE_BYTES = 64 * MiB  # A folder for each keeps listings short.
_NAME = re.compile(r"(0|[1-9][0-9]{0,18})-([1-9][0-9]{0,6})-([0-9a-f]{16})")
_SCRATCH_BYTES = 128 * KiB
_LONGEST_WAIT = 10.0
_OFFSET = attrgetter("offset")


class Extent(NamedTuple):
    offset: int
    stop: int
    checksum: str


class Extents:
    def __init__(self, entry: CacheEntry) -> None:
        self.entry = entry
        self._stripes: dict[tuple[int, int], list[Extent]] = {}
        self._verified: set[Extent] = set()

    def find(self, offset: int, *, afresh: bool = False) -> Extent | None:
        """The extent that holds this byte, or else the next one in its stripe."""
        stripe = offset // _STRIPE_BYTES
        key = self.entry.restarts, stripe
        known = None if afresh else self._stripes.get(key)
        if known is None:
            known = self._stripes[key] = self._list(stripe)
        first = max(bisect_right(known, offset, key=_OFFSET) - 1, 0)
        return next((extent for extent in known[first : first + 2] if extent.stop > offset), None)

    def within(self, offset: int, stop: int) -> Iterator[Extent]:
        """The extents that hold any byte of a range."""
        while (offset := self.gap_end(offset, stop)) < stop and (extent := self.find(offset)):
            yield extent
            offset = extent.stop

    def covers(self, offset: int, stop: int) -> bool:
        for extent in self.within(offset, stop):
            if extent.offset <= offset:
                offset = extent.stop
        return offset >= stop

    def last_written(self) -> float | None:
        """When an extent was last added. `None` if there is none besides the file's head."""
        times = []
        for stripe in range(self.entry.size // _STRIPE_BYTES + 1):
            if any(extent.stop > PROBE_BYTES for extent in self._list(stripe)):
                with suppress(OSError):
                    times.append(os.stat(self.entry.folder / str(stripe)).st_mtime)
        return max(times, default=None)

    def matches(self, extent: Extent, reader: Reader) -> bool:
        """Whether a reader of the extent's range gives the bytes that it was written with."""
        hasher, view = (
            self._hasher(extent.offset),
            memoryview(bytearray(extent.stop - extent.offset)),
        )
        with reader:
            reader.fill([view])
        hasher.update(view)
        return hasher.hexdigest() == extent.checksum

    def gap_end(self, offset: int, stop: int) -> int:
        """The first cached byte from `offset` on, or `stop` if that comes first."""
        for stripe in range(offset - offset % _STRIPE_BYTES, stop, _STRIPE_BYTES):
            if extent := self.find(max(offset, stripe)):
                return min(max(extent.offset, offset), stop)
        return stop

    def read(self, extent: Extent, offset: int, views: Sequence[memoryview]) -> bool:
        """Fill `views` from `offset`, within the extent. False if it is missing or damaged."""
        nbytes, length = sum(map(len, views)), extent.stop - extent.offset
        skipped = offset - extent.offset
        # Checking takes reading the whole extent, so small reads check it only once per load.
        small = nbytes < length // 16
        hasher, count = self._hasher(extent.offset), 0
        try:
            with open(self._path(extent), "rb", buffering=0) as file:
                if small and extent in self._verified:
                    file.seek(skipped)
                    return sum(os.readv(file.fileno(), b) for b in batches(views)) == nbytes
                rest = length - skipped - nbytes
                for batch in chain(_scratch(skipped), batches(views), _scratch(rest)):
                    count += os.readv(file.fileno(), batch)
                    for view in batch:
                        hasher.update(view)
        except OSError:
            return False
        intact = count == length and hasher.hexdigest() == extent.checksum
        if intact and small:
            self._verified.add(extent)
        return intact

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        """Add an extent. The caller has reserved its space and locked its range."""
        nbytes = sum(map(len, views))
        hasher = self._hasher(offset)
        for view in views:
            hasher.update(view)
        extent = Extent(offset, offset + nbytes, hasher.hexdigest())
        path = Path(self._path(extent))
        make_folder(path.parent)
        fd = open_file(path, os.O_WRONLY | os.O_EXCL)
        try:
            preallocate(fd, nbytes)  # ext4 then writes it for a quarter less CPU time.
            count = sum(os.writev(fd, batch) for batch in batches(views))
            if count != nbytes:
                raise OSError(f"its disk took {count} of {nbytes} bytes")
        except OSError:
            os.unlink(path)
            raise
        finally:
            os.close(fd)

    def discard(self, extent: Extent) -> bool:
        """Remove an extent that failed. True if it was damaged, and not merely unfinished."""
        path = self._path(extent)
        try:
            size = os.lstat(path).st_size
            os.unlink(path)
        except FileNotFoundError:
            return False
        return size >= extent.stop - extent.offset

    @contextmanager
    def locked(self, offset: int, nbytes: int) -> Iterator[bool]:
        """Lock a range, waiting for whoever is fetching it. Yields False if that fails.

        Only the holder changes a range's extents. The others then read them from the disk.
        """

        def set_lock(fd: int, held: bool) -> None:
            kind = fcntl.F_WRLCK if held else fcntl.F_UNLCK
            request = struct.pack("hhqqi0q", kind, os.SEEK_SET, offset, nbytes, 0)
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, request)

        store, locked = self.entry.store, False
        seconds = min(store.job.config.timeout, _LONGEST_WAIT)
        with ExitStack() as stack:
            if self.entry.usable:
                with store.best_effort():
                    lock = store.lock_file(self.entry.folder / "ranges", seconds, set_lock)
                    locked = stack.enter_context(lock) is not None
            yield locked

    def _list(self, stripe: int) -> list[Extent]:
        try:
            names = os.listdir(self.entry.folder / str(stripe)) if self.entry.usable else []
        except OSError:
            return []
        matches = map(_NAME.fullmatch, names)
        named = (Extent(int(m[1]), int(m[1]) + int(m[2]), m[3]) for m in matches if m)
        return sorted(e for e in named if e.offset // _STRIPE_BYTES == stripe)

    def _path(self, extent: Extent) -> str:
        offset, stop, checksum = extent
        return f"{self.entry.folder}/{offset // _STRIPE_BYTES}/{offset}-{stop - offset}-{checksum}"

    def _hasher(self, offset: int) -> xxhash.xxh3_64:
        # Hash the entry and the offset too, so that an extent in the wrong place fails.
        return xxhash.xxh3_64(f"{self.entry.folder.name}/{offset}/".encode())


def _scratch(nbytes: int) -> Iterator[Sequence[memoryview]]:
    """Buffers for bytes that are only hashed: one small buffer, over and over."""
    buffer = memoryview(bytearray(min(nbytes, _SCRATCH_BYTES)))
    return ([buffer[: nbytes - done]] for done in range(0, nbytes, _SCRATCH_BYTES))
