"""The cache's folder: its entries, the space that each may use, and their eviction.

    v1/lock                  held while an entry is opened, grown or evicted; holds the ledger
    v1/KEY-SIZE/claim        the bytes that the entry may hold; locked, shared, by all who use it
    v1/KEY-SIZE/...          the entry's own files

An entry claims space before it writes, so a process that is killed leaves nothing uncounted.
The ledger is the sum of the claims, kept so that growing one entry does not take reading them all.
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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from streamer.devices.memory import map_private
from streamer.runtime.claims import HEADROOM, Claim, spare_memory
from streamer.runtime.job import Job
from streamer.sources.local.kernel import is_in_memory, is_scarce
from streamer.units import KiB, MiB, format_size

FORMAT = "v1"
SetLock = Callable[[int, bool], None]
"""Takes or releases a lock on a descriptor, without waiting."""

_ENTRY = re.compile(r"[0-9a-f]{32}-([0-9]{1,19})")
_ENTRY_OVERHEAD = 16 * KiB
_CLAIM_STEP = 128 * MiB
_LOCK_SECONDS = 5.0
_LEDGER_BYTES = 64
_LEDGER_SECONDS = 60  # It then expires, since older releases grow entries without updating it.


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
        self._entries: dict[Path, CacheEntry] = {}
        self._in_memory = False
        self._used: int | None = None
        """Under the lock: the ledger's sum, or `None` if the claims have to be read again."""
        self._surveyed_at = 0
        self._evictable: list[_Claim] = []
        """Other loads' entries as of the last survey, the least recently used last."""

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
    def lock_file(self, path: Path, seconds: float, set_lock: SetLock) -> Iterator[int | None]:
        """Lock a file and yield its descriptor, or `None` if another keeps it for `seconds`."""
        fd = open_file(path, os.O_RDWR)  # Anew, since locks belong to an open file description.
        try:
            give_up = time.monotonic() + seconds
            while not (locked := _try_lock(fd, set_lock)) and path.name not in self._timed_out:
                self.job.sleep(0.002)
                if time.monotonic() > give_up:
                    self._timed_out.add(path.name)
            yield fd if locked else None
        finally:
            with suppress(OSError):
                set_lock(fd, False)  # Closing is not enough after a fork.
            os.close(fd)

    def open(self, key: str, size: int, *, afresh: bool = False) -> "CacheEntry | None":
        """Open an entry of at most `size` bytes, safe from eviction until the job ends.

        `afresh` drops what it held before this job.
        """
        folder = self.folder / f"{key}-{size}"
        if "lock" not in self._timed_out:
            with self.best_effort(), self._locked():
                if (entry := self._entries.get(folder)) is None:
                    entry = self._entries[folder] = CacheEntry(self, folder, size)
                    self.job.add_cleanup(entry.held.close)
                    if afresh:
                        entry.invalidate()
                    self._hold(entry)
                return entry if entry.usable else None
        return None

    def restart(self, entry: "CacheEntry") -> None:
        """Empty an open entry. If another load has it open too, this one goes on without it."""
        entry.usable = False
        entry.invalidate()
        with self.best_effort(), self._locked():
            entry.held.close()
            self._hold(entry)
        entry.reserved = 0
        entry.restarts += 1

    def is_being_filled(self, entry: "CacheEntry") -> bool:
        """Whether a load that called `begin_filling` is still running."""
        with suppress(OSError), self._locked(), open(entry.folder / "filler", "rb") as file:
            return not _try_lock(file.fileno(), _flock)
        return False

    def begin_filling(self, entry: "CacheEntry", key: str) -> None:
        """Record which sources the entry is filled for, and that this is under way."""
        if entry.usable:
            with self.best_effort(), self._locked():
                _share(entry.folder / "filler", key.encode(), entry.held)

    @contextmanager
    def memory_for(self, nbytes: int) -> Iterator[bool]:
        """Whether a write may go ahead. On a tmpfs it takes memory, which loads get first."""
        if not self._in_memory:
            yield True
            return
        claim = Claim()
        try:
            claim.add_granted(nbytes)
            if not (enough := spare_memory() >= HEADROOM):
                self.stop_writing(
                    "is held in memory, of which too little is left",
                    "put it on a disk, or raise the memory limit",
                )
            yield enough
        finally:
            claim.release()

    def grow(self, entry: "CacheEntry", least: int) -> int:
        """Claim at least `least` more bytes, and count those granted. Zero if the cache is full."""
        with self._locked():
            own = _read_claim(entry.folder, entry.size).nbytes
            if own == entry.size:
                return entry.size
            # A header claims only its own size, so that `inspect` does not evict a model.
            wanted = min(entry.size - own, least if least < MiB else max(least, _CLAIM_STEP))
            limit = self.job.config.cache_bytes
            limit = limit or (self._space_used() + shutil.disk_usage(self.folder).free) // 2
            # Evict nothing for the tensors of a file that can never fit.
            if least < MiB or entry.size + _ENTRY_OVERHEAD <= limit:
                self._evict_down_to(limit - wanted)
            granted = min(wanted, limit - self._space_used())
            if granted >= min(least, wanted):
                self._used = self._space_used() + granted
                with open(entry.folder / "claim", "r+b", buffering=0) as file:
                    file.write(_claim_text(own + granted))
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
                self._evict_down_to(self.job.config.cache_bytes)

    def _hold(self, entry: "CacheEntry") -> None:
        folder = entry.folder
        if (folder / "spoiled").exists() and not self._evict(_read_claim(folder, entry.size)):
            return
        if not folder.exists():
            self._count(_ENTRY_OVERHEAD)
        make_folder(folder)
        nbytes = _read_claim(folder, entry.size).nbytes if any(folder.iterdir()) else 0
        _share(folder / "claim", _claim_text(nbytes), entry.held)
        entry.usable = True

    def _space_used(self) -> int:
        return self._survey() if self._used is None else self._used

    def _count(self, nbytes: int) -> None:
        if self._used is not None:
            self._used += nbytes

    def _survey(self) -> int:
        matches = map(_ENTRY.fullmatch, os.listdir(self.folder))
        claims = [_read_claim(self.folder / match[0], int(match[1])) for match in matches if match]
        self._evictable = sorted((c for c in claims if c.folder not in self._entries), reverse=True)
        self._surveyed_at = int(time.time())
        self._used = sum(claim.nbytes + _ENTRY_OVERHEAD for claim in claims)
        return self._used

    def _evict_down_to(self, nbytes: int) -> None:
        """Evict the least recently used first. One survey serves until its entries run out."""
        surveyed = self._used is None
        while self._space_used() > nbytes:
            if self._evictable:
                claim = self._evictable.pop()
                # Pass over an entry that has been used or evicted since the survey.
                if claim.folder.exists() and _read_claim(claim.folder, claim.nbytes) == claim:
                    self._evict(claim)
            elif surveyed:
                return
            else:
                self._survey()
                surveyed = True

    def _evict(self, claim: _Claim) -> bool:
        """Remove an entry unless it is in use."""
        with suppress(OSError), open(claim.folder / "claim", "rb") as file:
            if not _try_lock(file.fileno(), _flock):
                return False
        shutil.rmtree(claim.folder, ignore_errors=True)
        if removed := not claim.folder.exists():
            self._count(-claim.nbytes - _ENTRY_OVERHEAD)
        return removed

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._thread_lock:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            make_folder(self.folder)
            with self.lock_file(self.folder / "lock", _LOCK_SECONDS, _flock) as fd:
                if fd is None:
                    raise TimeoutError(f"another process held its lock for {_LOCK_SECONDS:g} s")
                self._in_memory = is_in_memory(fd)
                self._take_ledger(fd)
                yield
                if self._used is not None:
                    ledger = (self._used, self._surveyed_at, self.folder.stat().st_mtime_ns)
                    with suppress(OSError):
                        os.pwrite(fd, (b"%d %d %d" % ledger).ljust(_LEDGER_BYTES), 0)

    def _take_ledger(self, fd: int) -> None:
        """Read the ledger and blank it, so that a process killed under the lock leaves none."""
        self._used = None
        with suppress(ValueError):
            used, self._surveyed_at, changed = map(int, os.pread(fd, _LEDGER_BYTES, 0).split())
            os.pwrite(fd, b" " * _LEDGER_BYTES, 0)
            recent = 0 <= time.time() - self._surveyed_at < _LEDGER_SECONDS
            # The folder's time shows entries that were added or removed by anything else.
            if recent and changed == self.folder.stat().st_mtime_ns:
                self._used = used


@dataclass(eq=False)
class CacheEntry:
    store: CacheStore
    folder: Path
    size: int
    usable: bool = False
    restarts: int = 0
    reserved: int = 0
    held: ExitStack = field(default_factory=ExitStack)
    """Its shared locks."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def filled_for(self) -> bytes | None:
        """The key that `begin_filling` recorded."""
        with suppress(OSError):
            return (self.folder / "filler").read_bytes()
        return None

    def relabel(self, key: str) -> None:
        """Replace the key that `begin_filling` recorded by another of its length."""
        if self.usable:
            with self.store.best_effort(), open(self.folder / "filler", "r+b") as file:
                file.write(key.encode())

    def reserve(self, nbytes: int) -> bool:
        """Claim space for `nbytes` more. False if they may not be written."""
        with self._lock:
            if self.store.writable and self.reserved < nbytes:
                self.reserved += self.store.grow(self, nbytes - self.reserved)
            if not self.store.writable:
                return False
            self.reserved -= nbytes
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


def _claim_text(nbytes: int) -> bytes:
    return b"%020d" % nbytes


def _share(path: Path, text: bytes, held: ExitStack) -> None:
    """Write a small file, and keep a shared lock on it until `held` is closed."""
    with ExitStack() as opened:
        opened.callback(os.close, fd := open_file(path, os.O_RDWR))
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.pwrite(fd, text, 0)
        if is_scarce(fd):  # A mapping keeps the file open, and so locked, without a descriptor.
            held.callback([map_private(fd, len(text))].clear)
        else:
            opened.callback(_flock, fd, False)  # Closing is not enough after a fork.
            held.enter_context(opened.pop_all())


def _flock(fd: int, held: bool) -> None:
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)


def _try_lock(fd: int, set_lock: SetLock) -> bool:
    try:
        set_lock(fd, True)
    except (BlockingIOError, PermissionError):
        return False
    return True
