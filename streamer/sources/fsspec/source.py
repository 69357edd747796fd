"""`scheme://host/key` and fsspec's chains, with each read checked against the file's version."""

import hashlib
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import fsspec

from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError, quote
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Location, Source, copy_across, refuse_signature
from streamer.sources.http.endpoint import replaced
from streamer.sources.http.retry import Receive, RemoteSource, retry
from streamer.sources.http.stalls import OverdueError, StallDetector, TransientError
from streamer.units import MiB
from streamer.urls import chain_links, logins_in, scheme_of, split_store, without_logins

from .store import Store

_LONGEST_PIECE = 16 * MiB
# What the stores call these in a file's `info`, in lower case and without `_` or `-`.
_VERSIONS = ("versionid", "generation", "checksum", "contenthash", "sha", "sha256", "md5", "hex")
_TIMES = ("mtime", "lastmodified", "modify", "modified", "modificationtime", "updated", "created")
_HINTS = ("etag", "crc", "ino", "unique", "fileid")
_DIGEST = re.compile(r'"?[0-9a-fA-F]{32,}(-[0-9]+)?"?')


def is_known(scheme: str) -> bool:
    return scheme in fsspec.registry or scheme in fsspec.available_protocols()


def fsspec_location(job: Job, url: str) -> "FsspecLocation":
    root, key = split_store(url)
    for link in chain_links(root.removesuffix("!")):
        if scheme_of(link) is None:
            continue
        try:
            _ = urlsplit(link).port  # A password with a bare `/` would pass for one, and be shown.
            # fsspec ends the host at these, so it would log in to another than the guard has seen.
            if re.search(r"[?#\\]|::", link.partition("://")[2].partition("/")[0]):
                raise ValueError
        except ValueError:
            raise OptionError(
                f"the {scheme_of(url)}:// source is not a valid URL; check its host and port, "
                "write an IPv6 address in full, and give a password with `/`, `?`, `#` or `::` in "
                "fsspec's settings"
            ) from None
    refuse_signature(url)
    return FsspecLocation(job, root, key)


class Stamp(NamedTuple):
    """What a store says of a file that changes when the file does."""

    size: int
    facts: tuple[tuple[str, str], ...]
    is_weak: bool
    written: float | None
    """The time of the last write, if the store counts whole seconds."""


class FsspecLocation(Location):
    def __init__(self, job: Job, root: str, key: str) -> None:
        self.job, self.root = job, root
        self.key = "/".join(part for part in key.split("/") if part)
        self.name = f"{without_logins(root)}/{self.key}" if self.key else without_logins(root)
        self.store = job.shared((Store, root), partial(Store, job, root))

    def open(self) -> Source:
        self.job.guard.check_url(self.name, self.name)
        return _FsspecSource(self)

    def children(self) -> list[str] | None:
        self.job.guard.check_url(self.name, self.name)
        try:
            return retry(self.job, self.name, lambda _: self.store.call(self.name, self.key, _list))
        except DeniedError:
            return None  # Reading may be allowed where listing is not.

    def child(self, path: str) -> Location:
        return FsspecLocation(self.job, self.root, f"{self.key}/{path}")

    def parent(self) -> Location:
        return FsspecLocation(self.job, self.root, self.key.rpartition("/")[0])

    def stamp(self) -> Stamp:
        """One attempt. A file within an archive also changes when that archive does."""
        if len(links := chain_links(self.root.removesuffix("!"))) == 1:
            return _stamp_of(self.name, self.store.call(self.name, self.key, _info))
        url = "::".join(links[1:])
        archive = fsspec_location(self.job, url if scheme_of(url) else f"local://{url}")
        outer = archive.stamp()
        # The file systems that are open have read the archive's directory, and keep it.
        if self.job.shared((Stamp, self.root), lambda: outer) != outer:
            raise replaced(self.name, "its archive has changed")
        inner = _stamp_of(self.name, self.store.call(self.name, self.key, _info))
        return outer._replace(size=inner.size, facts=outer.facts + inner.facts)


class _FsspecSource(RemoteSource):
    def __init__(self, at: FsspecLocation) -> None:
        self.job, self.name, self._at = at.job, at.name, at
        self._piece_bytes = _LONGEST_PIECE
        self._stamp = retry(self.job, self.name, lambda _: at.stamp())
        if self._stamp.written is not None and 0 <= (age := time.time() - self._stamp.written) < 1:
            self.job.sleep(1 - age)  # Wait out this second, so that a later write changes the time.
            self._stamp = retry(self.job, self.name, lambda _: at.stamp())
        self.size, facts, self.weak_version, _ = self._stamp
        self.head = self.read(0, min(self.size, PROBE_BYTES))
        users = [login.partition(":")[0] for login in logins_in(at.root)]  # Each has its own home.
        identity = ascii((self.name, users, self.size, facts)).encode()
        self.version = hashlib.sha256(identity + self.head).hexdigest() if facts else None
        self.weak_version &= self.version is not None

    @contextmanager
    def request(
        self, start: int, stop: int, detector: StallDetector
    ) -> Iterator[tuple[Receive, int, int]]:
        stop, at = min(stop, start + self._piece_bytes), self._at
        try:
            data = at.store.call(self.name, at.key, partial(_read, start, stop))
            # fsspec has no conditional read, so ask afterwards, and hold the bytes back until then.
            now = at.stamp()
        except NotFoundError:
            raise replaced(self.name, "it no longer exists") from None
        except OverdueError:
            self._piece_bytes = max(PROBE_BYTES, (stop - start) // 4)
            raise
        if now != self._stamp:
            raise replaced(self.name, "its size, time or version is another")
        if len(data) != stop - start:
            raise TransientError(f"asked for {stop - start} bytes, got {len(data)}")
        rest = memoryview(data)

        def receive(buffers: Sequence[memoryview]) -> int:
            nonlocal rest
            rest = rest[(count := copy_across([rest], buffers)) :]
            return count

        yield receive, start, stop


def _read(start: int, stop: int, files: Any, path: str) -> bytes:
    return bytes(files.cat_file(path, start=start, end=stop))


def _info(files: Any, path: str) -> dict[str, Any]:
    files.invalidate_cache()
    return dict(files.info(path))


def _list(files: Any, path: str) -> list[str] | None:
    files.invalidate_cache()
    try:
        if files.info(path)["type"] != "directory":
            return []
        entries = files.ls(path, detail=True)
    except NotImplementedError:
        return None
    names = set()
    for entry in entries:
        full, kind = entry["name"].rstrip("/"), entry["type"]
        if kind not in ("file", "directory"):  # A link, which `info` follows.
            with suppress(FileNotFoundError):
                kind = files.info(full)["type"]
        if full.strip("/") != path.strip("/"):  # Some stores list a folder's own marker.
            names.add(full.rpartition("/")[2] + "/" * (kind == "directory"))
    return sorted(names)


def _stamp_of(name: str, info: dict[str, Any]) -> Stamp:
    if info.get("type") == "directory":
        raise NotFoundError(f"{name} holds no weights; check the path")
    if info.get("type") != "file" or not isinstance(size := info.get("size"), int) or size < 0:
        raise SourceError(
            f"{name} is no plain file with a size, but has the type {quote(info.get('type'))}; "
            "name the file itself"
        )
    given = {re.sub("[_-]", "", str(key).lower()): it for key, it in info.items()}
    given = {key: it for key, it in given.items() if it not in (None, "", "null")}
    facts = tuple((key, str(given[key])) for key in (*_VERSIONS, *_TIMES, *_HINTS) if key in given)
    is_strong = any(key in given for key in _VERSIONS) or _DIGEST.fullmatch(str(given.get("etag")))
    written = next((_whole_seconds(given[key]) for key in _TIMES if key in given), None)
    return Stamp(size, facts, not is_strong, None if is_strong else written)


def _whole_seconds(value: object) -> float | None:
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):  # As FTP writes it.
            value = datetime.strptime(value, "%Y%m%d%H%M%S").replace(tzinfo=UTC)
        if isinstance(value, datetime):
            value = value.timestamp()
    return value if isinstance(value, int | float) and value % 1 == 0 else None
