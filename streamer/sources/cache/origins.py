"""Asking a load's origins for metadata or, while they are down, replaying their last answers."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal
from urllib.parse import urlsplit

import xxhash

from streamer.errors import (
    DeniedError,
    FormatError,
    IntegrityError,
    NotFoundError,
    SourceError,
    error_for,
)
from streamer.runtime.job import Job
from streamer.sources import locate, scheme_named
from streamer.sources.base import PROBE_BYTES, Location, OutageError, Source, is_web_page
from streamer.urls import scheme_of, unsigned

from .doubts import doubt, settle_doubts
from .extents import Extents
from .source import CachedSource, FileInfo
from .store import CacheStore, key_of, open_file
from .weak import WeakFiles

logger = logging.getLogger(__name__)

Answer = dict[str, Any]
"""It has one key: `file` (a `FileInfo` or `None`), `names`, `refused` (a code) or `snapshot`."""

_LONGEST_ANSWERS = 16 << 20
# Which of a store's variables decide the server that its URLs lead to.
_SERVER = re.compile(
    "ENDPOINT|PROFILE|CONFIG_FILE|STORAGE_ACCOUNT(_NAME)?$|_URL|EMULATOR|CONNECTION"
)


class Origins:
    """The remote sources of one load."""

    def __init__(
        self, job: Job, folder: str | os.PathLike[str], sources: Sequence[str], choices: object
    ) -> None:
        self.job = job
        self._store = job.shared(CacheStore, partial(CacheStore, job, folder))
        key = key_of([_identity(source) for source in sources], choices)
        self._file = _AnswerFile(self._store, key)
        self._saved = self._file.read()
        self._weak = WeakFiles(self._store, key)
        self._answers: dict[str, Answer] = {}
        self._changed = False
        self._down: set[str] = set()
        self._lock = threading.Lock()
        self._sources: list[CachedSource] = []
        self._header_reads: dict[CachedSource, int] = {}
        # With a saved answer to fall back on, give up on a server within seconds.
        retries, timeout = min(job.config.retries, 2), min(job.config.timeout, 2.0)
        self._quick_job = job.child(replace(job.config, retries=retries, timeout=timeout))
        self._quick_job.longest_sleep = 0.2
        hooks = ExitStack()
        hooks.enter_context(job.on_cancel(self._blame))
        job.add_cleanup(hooks.close)

    def locate(self, source: str) -> Location:
        return _CachedLocation(self, lambda job: locate(job, source), key_of(_identity(source)))

    def remember(self) -> None:
        self._header_reads = {source: len(source.ranges) for source in self._sources}
        answers = (self._saved if self._down else self._answers).values()
        self._weak.all_open(key_of(sorted({key_of(it["file"]) for it in answers if "file" in it})))
        # Save nothing if a file cannot be cached: an outage would mix it with stale files.
        whole = {"file": None} not in self._answers.values()
        if whole and not self._down and self._answers != self._saved:
            self._file.write(self._answers)
        self._store.trim()  # Not earlier: only open entries are safe from eviction.

    def open(self, at: "_CachedLocation") -> Source:
        source, answer, by_load = self.request(at, "open")
        info = FileInfo(*answer["file"]) if answer.get("file") else None
        entry = info and self._store.open(
            key_of(info.name, info.version), info.size, afresh=self.job.config.refresh
        )

        def open_origin() -> Source:
            return source if source and by_load else at.origin(self.job).open()

        if not info or not entry:
            logger.debug("%s: not cacheable, so it is read from its origin", at.name)
            origin = open_origin()
            self._note(at, "open", _file_answer(origin))
            if origin.weak_version and origin.size > PROBE_BYTES and info:
                self._weak.refill()
            return origin
        extents = Extents(entry)
        has_snapshot = key_of(at.key, "snapshot") in self._answers
        was_doubted = (source is not None or has_snapshot) and settle_doubts(extents, open_origin)
        cached = CachedSource(info, extents, open_origin, source.head if source else None)
        cached.was_doubted, cached.may_ask_origin = was_doubted, has_snapshot
        self._sources.append(cached)
        weak = source.weak_version if source else entry.filled_for() is not None
        if weak and info.size > PROBE_BYTES:  # The head is always the origin's own.
            cached.join(self._weak)
        return cached

    def request(
        self, at: "_CachedLocation", verb: Literal["open", "children"]
    ) -> tuple[Source | None, Answer, bool]:
        """The file if one was opened, the answer, and whether the load's own job asked."""
        usable = not (self._changed or self.job.config.refresh)
        saved = self._saved.get(key_of(at.key, verb)) if usable else None
        server = "/".join(at.name.split("/")[:3])
        try:
            if saved is None or server not in self._down:
                origin = at.origin(self.job if saved is None else self._quick_job)
                if self._is_same_snapshot(at, origin) and saved is not None:
                    self._note(at, verb, saved)
                    if "refused" not in saved:
                        return None, saved, False
                    if saved["refused"] == NotFoundError.code and verb == "open":
                        raise NotFoundError(f"{at.name} does not exist; check the path")
                source = origin.open() if verb == "open" else None
                names = None if source else origin.children()
                answer = _file_answer(source) if source else {"names": names and sorted(names)}
                self._note(at, verb, answer)
                return source, answer, saved is None
        except (NotFoundError, DeniedError) as error:
            self._note(at, verb, {"refused": error.code})
            raise
        except OutageError as error:
            if saved is None:
                raise
            logger.debug("%s: falling back on the cache (%s)", at.name, error)
        assert saved is not None
        if not self._fall_back(at.name, server):
            return self.request(at, verb)
        if "refused" in saved:
            message = f"{at.name} could not be read when its origin last answered"
            raise error_for(saved["refused"], message)
        return None, saved, False

    def _is_same_snapshot(self, at: "_CachedLocation", origin: Location) -> bool:
        """Whether the saved answers still hold. Asking anew can take a pass over a whole layer."""
        if (snapshot := origin.snapshot()) is None:
            return False
        self._note(at, "snapshot", answer := {"snapshot": snapshot})
        return self._saved.get(key_of(at.key, "snapshot")) == answer

    def _fall_back(self, name: str, server: str) -> bool:
        """Use saved answers for `server` from now on. False if they have proved out of date."""
        self.job.guard.check_url(name, name)
        with self._lock:
            if self._changed:
                return False
            self._down.add(server)
        self._store.warn(
            "outage", f"the origin of {name} is down, so the cached copy is used; it may be stale"
        )
        return True

    def _note(self, at: "_CachedLocation", verb: str, answer: Answer) -> None:
        """Keep a live answer. If it differs from the saved one, all saved answers are dropped."""
        key = key_of(at.key, verb)
        with self._lock:
            self._answers[key] = answer
            if self._saved.get(key, answer) == answer:
                return
            self._changed = True
            self._file.delete()
            if self._down:
                raise IntegrityError(
                    f"{at.name} has changed since it was cached, and the origin stopped "
                    "answering for the rest of the model; load it again once the origin is back",
                    source=at.name,
                )

    def _blame(self) -> None:
        """As the job stops: keep the bytes that may have failed it from failing the next load.

        Bytes that arrived wrong pass the cache's own checksums.
        """
        # An error that no task reported to the job is being handled by whoever closes it.
        failure = self.job.failure or sys.exception()
        unreachable = isinstance(failure, SourceError) and not isinstance(failure, NotFoundError)
        if not isinstance(failure, Exception) or unreachable:
            return
        for source in list(self._sources):
            entry = source.extents.entry
            # An error from another rank has no source, so any file may be at fault.
            if isinstance(failure, IntegrityError) and failure.source in (source.name, None):
                entry.invalidate()
            elif isinstance(failure, FormatError):  # Even tensors cause it, if they are deflated.
                doubt(entry, source.ranges)
            else:  # A wrong name or shape in a header can cause almost any error.
                doubt(entry, source.ranges[: self._header_reads.get(source)])


class _CachedLocation(Location):
    """`origin` gives the uncached location for a job. `key` names its saved answers."""

    def __init__(self, origins: Origins, origin: Callable[[Job], Location], key: str) -> None:
        self._origins = origins
        self.origin = origin
        self.key = key
        self.name = origin(origins.job).name

    def open(self) -> Source:
        return self._origins.open(self)

    def children(self) -> list[str] | None:
        names: list[str] | None = self._origins.request(self, "children")[1]["names"]
        return names

    def child(self, path: str) -> Location:
        key = key_of(self.key, "child", path)
        return _CachedLocation(self._origins, lambda job: self.origin(job).child(path), key)

    def parent(self) -> Location:
        key = key_of(self.key, "parent")
        return _CachedLocation(self._origins, lambda job: self.origin(job).parent(), key)


class _AnswerFile:
    """One load's answers on disk. They are replaced together, so as never to mix two models."""

    def __init__(self, store: CacheStore, key: str) -> None:
        self._key = key
        self._entry = store.open(key, _LONGEST_ANSWERS)

    def read(self) -> dict[str, Answer]:
        """Empty if the file is missing or damaged."""
        if self._entry is not None:
            with suppress(OSError), open(self._entry.folder / "answers", "rb") as file:
                checksum, _, body = file.read(_LONGEST_ANSWERS).partition(b"\n")
                if checksum == self._checksum(body):
                    return dict(json.loads(body))
        return {}

    def write(self, answers: dict[str, Answer]) -> None:
        body = json.dumps(answers).encode()
        text = self._checksum(body) + b"\n" + body
        if self._entry is None or len(text) > _LONGEST_ANSWERS:
            return
        # The checksum makes the write atomic. Of two writers at once, the first wins.
        with self._entry.store.best_effort(), suppress(FileExistsError):
            self.delete()
            if self._entry.resize(len(text)):
                fd = open_file(self._entry.folder / "answers", os.O_WRONLY | os.O_EXCL)
                with open(fd, "wb") as file:
                    file.write(text)

    def delete(self) -> None:
        if self._entry is not None:
            with suppress(OSError):
                (self._entry.folder / "answers").unlink()

    def _checksum(self, body: bytes) -> bytes:
        return xxhash.xxh3_128_hexdigest(self._key.encode() + body).encode()


def _file_answer(source: Source) -> Answer:
    if is_web_page(source.head):  # A folder's index page is no file, and may differ each time.
        return {"refused": NotFoundError.code}
    # Servers answer for an empty file with a 416, which need not carry a version.
    version = source.version or (None if source.size else "empty")
    if not source.remote or version is None:
        return {"file": None}
    digest = source.sha256.hex() if source.sha256 else None
    return {"file": list(FileInfo(source.name, source.size, version, source.sequential, digest))}


def _identity(source: str) -> object:
    """What a source string means, without the signature that differs from load to load."""
    scheme = scheme_of(source) or "file"
    if scheme in ("http", "https"):
        return unsigned(source), urlsplit(source).username
    prefixes = () if scheme in ("file", "streamer") else scheme_named(scheme).variables
    settings = [
        (k, v) for k, v in os.environ.items() if k.startswith(prefixes) and _SERVER.search(k)
    ]
    return source, sorted(settings)
