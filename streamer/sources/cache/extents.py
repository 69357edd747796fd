"""One file's bytes on disk, as extents: `STRIPE/OFFSET-LENGTH-CHECKSUM`.

An extent counts only if its bytes match its name, which is checked as it is read. So it appears
whole or not at all, whenever a process or the power fails, and nothing needs `fsync`. One file
each, since buffered writes to a single file take turns.
"""

import fcntl
import os
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import xxhash

from streamer.units import KiB, MiB

from .modes import make_folder, open_file
from .store import Entry

EXTENT_BYTES = 4 * MiB
"""No extent crosses a multiple of this."""

_STRIPE_BYTES = 64 * MiB  # A folder for each keeps listings short.
_NAME = re.compile(r"(0|[1-9][0-9]{0,18})-([1-9][0-9]{0,6})-([0-9a-f]{16})")
_SCRATCH_BYTES = 128 * KiB
_IOV_MAX = 1024
_OFFSET = attrgetter("offset")


class Extent(NamedTuple):
    offset: int
    stop: int
    checksum: str


class Extents:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._stripes: dict[int, list[Extent]] = {}
        self._sound: set[Extent] = set()

    def find(self, offset: int, *, afresh: bool = False) -> Extent | None:
        """The extent that holds this byte, or else the next one in its stripe."""
        stripe = offset // _STRIPE_BYTES
        known = None if afresh else self._stripes.get(stripe)
        if known is None:
            known = self._stripes[stripe] = self._list(stripe)
        first = max(bisect_right(known, offset, key=_OFFSET) - 1, 0)
        return next((extent for extent in known[first : first + 2] if extent.stop > offset), None)

    def gap_end(self, offset: int, stop: int) -> int:
        """Where the bytes from `offset` that are not held end, `stop` at the latest."""
        for stripe in range(offset - offset % _STRIPE_BYTES, stop, _STRIPE_BYTES):
            if extent := self.find(max(offset, stripe)):
                return min(max(extent.offset, offset), stop)
        return stop

    def read(self, extent: Extent, offset: int, views: Sequence[memoryview]) -> bool:
        """Fill `views` from `offset`, within the extent. False if they now hold anything else."""
        nbytes, length = sum(map(len, views)), extent.stop - extent.offset
        skipped = offset - extent.offset
        # The checksum covers the unwanted ends too. For a run of slivers, once a load is enough.
        sliver = nbytes < length // 16
        hasher, count = self._hasher(extent.offset), 0
        try:
            with open(self._path(extent), "rb", buffering=0) as file:
                if sliver and extent in self._sound:
                    file.seek(skipped)
                    return sum(os.readv(file.fileno(), b) for b in _batches(views)) == nbytes
                rest = length - skipped - nbytes
                for batch in chain(_scratch(skipped), _batches(views), _scratch(rest)):
                    count += os.readv(file.fileno(), batch)
                    for view in batch:
                        hasher.update(view)
        except OSError:
            return False
        sound = count == length and hasher.hexdigest() == extent.checksum
        if sound and sliver:
            self._sound.add(extent)
        return sound

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        """Add an extent. The caller has claimed its room and locked its range."""
        nbytes = sum(map(len, views))
        hasher = self._hasher(offset)
        for view in views:
            hasher.update(view)
        extent = Extent(offset, offset + nbytes, hasher.hexdigest())
        path = Path(self._path(extent))
        make_folder(path.parent)
        fd = open_file(path, os.O_WRONLY | os.O_EXCL)
        try:
            count = sum(os.writev(fd, batch) for batch in _batches(views))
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
    def locks(self) -> Iterator["RangeLock"]:
        # A description of its own, since that is what such locks belong to.
        fd = open_file(self.entry.folder / "ranges", os.O_RDWR)
        try:
            yield RangeLock(fd)
        finally:
            RangeLock(fd).release()  # Closing would not do, were a child forked meanwhile.
            os.close(fd)

    def _list(self, stripe: int) -> list[Extent]:
        try:
            names = os.listdir(self.entry.folder / str(stripe))
        except OSError:
            return []
        named = (
            Extent(int(m[1]), int(m[1]) + int(m[2]), m[3]) for m in map(_NAME.fullmatch, names) if m
        )
        return sorted(e for e in named if e.offset // _STRIPE_BYTES == stripe)

    def _path(self, extent: Extent) -> str:
        offset, stop, checksum = extent
        return f"{self.entry.folder}/{offset // _STRIPE_BYTES}/{offset}-{stop - offset}-{checksum}"

    def _hasher(self, offset: int) -> xxhash.xxh3_64:
        # It covers the place too, so that right bytes in the wrong place fail.
        return xxhash.xxh3_64(f"{self.entry.folder.name}/{offset}/".encode())


class RangeLock:
    """Whoever holds a range fetches it, and the others then read it from the disk."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def take(self, offset: int, nbytes: int) -> bool:
        try:
            self._set(fcntl.F_WRLCK, offset, nbytes)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self) -> None:
        with suppress(OSError):
            self._set(fcntl.F_UNLCK, 0, 0)

    def _set(self, kind: int, offset: int, nbytes: int) -> None:
        request = struct.pack("hhqqi0q", kind, os.SEEK_SET, offset, nbytes, 0)
        fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, request)


def _scratch(nbytes: int) -> Iterator[Sequence[memoryview]]:
    """Room for bytes that are only hashed: one small buffer, over and over."""
    buffer = memoryview(bytearray(min(nbytes, _SCRATCH_BYTES)))
    return ([buffer[: nbytes - done]] for done in range(0, nbytes, _SCRATCH_BYTES))


def _batches(views: Sequence[memoryview]) -> Iterator[Sequence[memoryview]]:
    return (views[first : first + _IOV_MAX] for first in range(0, len(views), _IOV_MAX))
