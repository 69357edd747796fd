"""The cache's folder: its entries, the space that each may use, and their eviction.

    v1/lock                  held while an entry is opened, grown or evicted
    v1/KEY-SIZE/claim        the bytes that the entry may hold; locked, shared, by all who use it
    v1/KEY-SIZE/...          the entry's own files

An entry claims space before it writes, so a process that is killed leaves nothing uncounted.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from streamer.runtime.job import Job
from streamer.units import KiB, MiB, format_size

FORMAT = "v1"
SetLock = Callable[[int, bool], None]
"""Takes or releases a lock on a descriptor, without waiting."""

_ENTRY = re.compile(r"[0-9a-f]{32}-([0-9]{1,19})")
_ENTRY_OVERHEAD = 16 * KiB
_CLAIM_STEP = 128 * MiB
_LOCK_SECONDS = 5.0


def key_of(*parts: object) -> str:
    """Names on disk are digests, so they give away nothing of a URL."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class _Claim(NamedTuple):
    used_at: int
    folder: Path
    nbytes: int


class CacheStore:
    """One job's use of the folder."""

    def __init__(self, job: Job, folder: str | os.PathLike[str]) -> None:
        self.job = job
        self.folder = Path(os.path.abspath(os.path.expanduser(folder)), FORMAT)
        self.writable = True
        self._timed_out: set[str] = set()
        """The names of the lock files that this job no longer waits for."""
        self._thread_lock = threading.Lock()
        self._warned: dict[str, object] = {}

    def warn(self, topic: str, message: str) -> None:
        """Warn at most once per load for each topic."""
        mine = object()
        if self._warned.setdefault(topic, mine) is mine:
            self.job.warn(message)

    def stop_writing(self, cause: str, fix: str) -> None:
        self.writable = False
        self.warn(
            "writing",
            f"the cache in {self.folder.parent} {cause}, so this load is not kept in full; {fix}",
        )

    @contextmanager
    def best_effort(self) -> Iterator[None]:
        """Turn an `OSError` into a warning, after which the load goes on without writing."""
        try:
            yield
        except OSError as error:
            cause = f"cannot be written ({error.strerror or error})"
            self.stop_writing(cause, "check its disk's free space and its permissions")

    @contextmanager
    def lock_file(self, path: Path, seconds: float, set_lock: SetLock) -> Iterator[bool]:
        """Hold a lock on a file. Yields False if another process keeps it for `seconds`."""
        fd = open_file(path, os.O_RDWR)  # Anew, since locks belong to an open file description.
        try:
            give_up = time.monotonic() + seconds
            while not (locked := _try_lock(fd, set_lock)) and path.name not in self._timed_out:
                self.job.sleep(0.002)
                if time.monotonic() > give_up:
                    self._timed_out.add(path.name)
            yield locked
        finally:
            with suppress(OSError):
                set_lock(fd, False)  # Closing is not enough after a fork.
            os.close(fd)

    def open(self, key: str, size: int) -> "CacheEntry | None":
        """Open an entry of at most `size` bytes, safe from eviction until the job ends."""
        if "lock" in self._timed_out:
            return None
        folder = self.folder / f"{key}-{size}"
        with self.best_effort(), self._locked():
            if (folder / "spoiled").exists() and not _evict(folder):
                return None
            make_folder(folder)
            fresh = not any(folder.iterdir())
            fd = open_file(folder / "claim", os.O_RDWR)
            self.job.add_cleanup(partial(os.close, fd))
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            _write_claim(fd, 0 if fresh else _read_claim(folder, size).nbytes)
            return CacheEntry(self, folder, fd, size)
        return None

    def grow(self, entry: "CacheEntry", least: int) -> int:
        """Claim at least `least` more bytes, and count those granted. Zero if the cache is full."""
        with self._locked():
            own = _read_claim(entry.folder, entry.size).nbytes
            if own == entry.size:
                return entry.size
            # A header claims only its own size, so that `inspect` does not evict a model.
            wanted = min(entry.size - own, least if least < MiB else max(least, _CLAIM_STEP))
            claims = self._claims()
            used = _space_of(claims)
            limit = self.job.config.cache_bytes or (used + shutil.disk_usage(self.folder).free) // 2
            # Evict nothing for the tensors of a file that can never fit.
            if least < MiB or entry.size + _ENTRY_OVERHEAD <= limit:
                used = _evict_down_to(claims, limit - wanted)
            granted = min(wanted, limit - used)
            if granted >= min(least, wanted):
                _write_claim(entry.fd, own + granted)
                return entry.size if own + granted == entry.size else granted
        self.stop_writing(
            f"has no more room within its {format_size(limit)}",
            "raise --cache-size or Config.cache_bytes",
        )
        return 0

    def trim(self) -> None:
        """Evict down to `cache_bytes`, which may have been lowered since the last write."""
        if self.job.config.cache_bytes and "lock" not in self._timed_out:
            with suppress(OSError), self._locked():
                _evict_down_to(self._claims(), self.job.config.cache_bytes)

    def _claims(self) -> list[_Claim]:
        matches = map(_ENTRY.fullmatch, os.listdir(self.folder))
        return [_read_claim(self.folder / match[0], int(match[1])) for match in matches if match]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._thread_lock:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            make_folder(self.folder)
            with self.lock_file(self.folder / "lock", _LOCK_SECONDS, _flock) as locked:
                if not locked:
                    raise TimeoutError(f"another process held its lock for {_LOCK_SECONDS:g} s")
                yield


@dataclass
class CacheEntry:
    store: CacheStore
    folder: Path
    fd: int
    size: int
    _reserved: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def reserve(self, nbytes: int) -> bool:
        """Claim space for `nbytes` more. False if they may not be written."""
        with self._lock:
            if self.store.writable and self._reserved < nbytes:
                self._reserved += self.store.grow(self, nbytes - self._reserved)
            if not self.store.writable:
                return False
            self._reserved -= nbytes
            return True

    def resize(self, nbytes: int) -> bool:
        """Claim space for `nbytes` in all. False if they may not be written."""
        return self.reserve(max(0, nbytes - _read_claim(self.folder, self.size).nbytes))

    def invalidate(self) -> None:
        """Have the next load start this entry afresh."""
        with suppress(OSError):
            os.close(open_file(self.folder / "spoiled", os.O_WRONLY))


def make_folder(path: Path) -> None:
    with suppress(FileExistsError):
        os.mkdir(path, 0o770)
        _grant_group(path, stat.S_IRWXG)


def open_file(path: Path, flags: int) -> int:
    """Open a file, creating it if need be, closed to users outside the group."""
    fd = os.open(path, flags | os.O_CREAT, 0o660)
    _grant_group(path, stat.S_IRGRP | stat.S_IWGRP)
    return fd


def _grant_group(path: Path, rights: int) -> None:
    """If the group may write the parent folder, let it write this too, despite the umask."""
    with suppress(OSError):  # It may be another user's.
        mode = path.stat().st_mode
        if mode & rights != rights and path.parent.stat().st_mode & stat.S_IWGRP:
            path.chmod(stat.S_IMODE(mode) | rights)


def _read_claim(folder: Path, size: int) -> _Claim:
    """A claim that cannot be read counts in full, and as the oldest."""
    try:
        with open(folder / "claim", "rb", buffering=0) as file:
            text, used_at = file.read(20), os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return _Claim(0, folder, size)
    return _Claim(used_at, folder, min(int(text), size) if text.isdigit() else size)


def _write_claim(fd: int, nbytes: int) -> None:
    os.pwrite(fd, b"%020d" % nbytes, 0)


def _flock(fd: int, held: bool) -> None:
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)


def _try_lock(fd: int, set_lock: SetLock) -> bool:
    try:
        set_lock(fd, True)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _space_of(claims: list[_Claim]) -> int:
    return sum(claim.nbytes + _ENTRY_OVERHEAD for claim in claims)


def _evict_down_to(claims: list[_Claim], nbytes: int) -> int:
    """Evict the least recently used first. Returns the space that the rest take."""
    used = _space_of(claims)
    for claim in sorted(claims):
        if used > nbytes and _evict(claim.folder):
            used -= _space_of([claim])
    return used


def _evict(folder: Path) -> bool:
    """Remove an entry unless it is in use."""
    with suppress(OSError), open(folder / "claim", "rb") as claim:
        if not _try_lock(claim.fileno(), _flock):
            return False
    shutil.rmtree(folder, ignore_errors=True)
    return not folder.exists()
