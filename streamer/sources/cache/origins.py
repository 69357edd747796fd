"""Asking a load's origins, or, when they are down, the record of what they last said."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from streamer.errors import DeniedError, IntegrityError, NotFoundError, error_for
from streamer.formats import is_web_page
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.base import Location, Source
from streamer.sources.http.retry import OutageError
from streamer.urls import scheme_of, unsigned

from .extents import Extents
from .record import Answers, Record
from .source import CachedSource, Facts, facts_of
from .store import Entry, Store, key_of

T = TypeVar("T")
Route = Callable[[Job], Location]

# The variables that decide which server a store's name leads to.
_SETTINGS = {"s3": "AWS_", "gs": "GOOGLE_ GCS_ STORAGE_", "az": "AZURE_", "hf": "HF_"}
_SERVER = re.compile(
    "ENDPOINT|PROFILE|CONFIG_FILE|STORAGE_ACCOUNT(_NAME)?$|_URL|EMULATOR|CONNECTION"
)


class Origins:
    """The remote sources of one load."""

    def __init__(
        self, job: Job, folder: str | os.PathLike[str], sources: Sequence[str], choices: object
    ) -> None:
        self.job = job
        self._store = job.shared(Store, partial(Store, job, folder))
        self._record = Record(self._store, key_of([_identity(s) for s in sources], choices))
        self._recorded = self._record.read()
        self._answers: Answers = {}
        self._changed = False
        self._down: set[str] = set()
        self._lock = threading.Lock()
        self._scout = _Scout(job)
        self._entries: list[tuple[str, Entry]] = []
        _on_stop(job, self._spoil_if_wrong)

    def locate(self, source: str) -> Location:
        return _CachedLocation(self, lambda job: locate(job, source), key_of(_identity(source)))

    def remember(self) -> None:
        # A file that cannot be kept would have to come from the origin, whatever its version.
        whole = {"file": None} not in self._answers.values()
        if whole and not self._down and self._answers != self._recorded:
            self._record.write(self._answers)
        self._store.trim()  # Only now, when this load's own files are open and so safe.

    def open(self, place: "_CachedLocation") -> Source:
        source, answer, direct = self._ask(place, "open", lambda at: at.open(), _file_answer)
        facts = Facts(*answer["file"]) if answer.get("file") else None
        entry = self._store.open(key_of(facts.name, facts.version), facts.size) if facts else None

        def open_origin() -> Source:
            return source if source and direct else place.route(self.job).open()

        if facts is None or entry is None:
            origin = open_origin()
            self._note(place, "open", _file_answer(origin))
            return origin
        self._entries.append((facts.name, entry))
        return CachedSource(facts, Extents(entry), open_origin, source.head if source else None)

    def children(self, place: "_CachedLocation") -> list[str] | None:
        _, answer, _ = self._ask(place, "children", lambda at: at.children(), _listing_answer)
        names: list[str] | None = answer["names"]
        return names

    def _ask(
        self,
        place: "_CachedLocation",
        verb: str,
        call: Callable[[Location], T],
        describe: Callable[[T], dict[str, Any]],
    ) -> tuple[T | None, dict[str, Any], bool]:
        """The result (`None` in an outage), its description, and whether the load's job got it."""
        recorded = None if self._changed else self._recorded.get(key_of(place.key, verb))
        # With something to fall back on, an outage is not worth the load's full patience.
        direct = recorded is None
        try:
            if direct or _server_of(place.name) not in self._down:
                result = call(place.route(self.job if direct else self._scout))
                self._note(place, verb, answer := describe(result))
                return result, answer, direct
        except (NotFoundError, DeniedError) as error:
            self._note(place, verb, {"refused": error.code})
            raise
        except OutageError:
            if direct:
                raise
        assert recorded is not None
        if not self._fall_back(place):
            return self._ask(place, verb, call, describe)
        if "refused" in recorded:
            message = f"{place.name} could not be read when its origin last answered"
            raise error_for(recorded["refused"], message)
        return None, recorded, False

    def _fall_back(self, place: "_CachedLocation") -> bool:
        self.job.guard.check_url(place.name, place.name)
        with self._lock:
            if self._changed:
                return False
            self._down.add(_server_of(place.name))
        self._store.warn(
            "outage",
            f"the origin of {place.name} is down, so the cached copy is used; it may be stale",
        )
        return True

    def _note(self, place: "_CachedLocation", verb: str, answer: dict[str, Any]) -> None:
        """Take in a live answer. One that differs from the record ends all use of the record."""
        key = key_of(place.key, verb)
        with self._lock:
            self._answers[key] = answer
            if self._recorded.get(key, answer) == answer:
                return
            self._changed = True
            self._record.forget()
            if self._down:
                raise IntegrityError(
                    f"{place.name} has changed since it was cached, and the origin stopped "
                    "answering for the rest of the model; load it again once the origin is back"
                )

    def _spoil_if_wrong(self) -> None:
        """Bytes that arrived wrong pass the cache's own checksums, and would fail every load."""
        if isinstance(failure := self.job.failure, IntegrityError):
            for name, entry in self._entries:
                if name in str(failure):
                    entry.spoil()


class _CachedLocation(Location):
    def __init__(self, origins: Origins, route: Route, key: str) -> None:
        self._origins = origins
        self.route = route
        self.key = key
        self.name = route(origins.job).name

    def open(self) -> Source:
        return self._origins.open(self)

    def children(self) -> list[str] | None:
        return self._origins.children(self)

    def child(self, path: str) -> Location:
        key = key_of(self.key, "child", path)
        return _CachedLocation(self._origins, lambda job: self.route(job).child(path), key)

    def parent(self) -> Location:
        key = key_of(self.key, "parent")
        return _CachedLocation(self._origins, lambda job: self.route(job).parent(), key)


class _Scout(Job):
    """A job that gives up on a server within seconds. It stops and ends with the load's."""

    def __init__(self, job: Job) -> None:
        retries, timeout = min(job.config.retries, 2), min(job.config.timeout, 2.0)
        super().__init__(replace(job.config, retries=retries, timeout=timeout), job.guard)
        self.meter, self.warnings = job.meter, job.warnings
        _on_stop(job, self.stop)
        job.add_cleanup(self.close)

    def sleep(self, seconds: float) -> None:
        super().sleep(min(seconds, 0.2))


def _on_stop(job: Job, call: Callable[[], None]) -> None:
    watch = ExitStack()
    watch.enter_context(job.on_cancel(call))
    job.add_cleanup(watch.close)


def _file_answer(source: Source) -> dict[str, Any]:
    if is_web_page(source.head):  # A folder's page, which may differ each time, stands for no file.
        return {"refused": NotFoundError.code}
    facts = facts_of(source)
    return {"file": facts and list(facts)}


def _listing_answer(names: list[str] | None) -> dict[str, Any]:
    return {"names": names and sorted(names)}


def _server_of(name: str) -> str:
    return "/".join(name.split("/")[:3])


def _identity(source: str) -> object:
    """What a source string means, without the signature that differs from load to load."""
    scheme = scheme_of(source)
    if scheme in ("http", "https"):
        return unsigned(source), urlsplit(source).username
    prefixes = tuple(_SETTINGS.get(scheme or "", "").split())
    settings = [
        (k, v) for k, v in os.environ.items() if k.startswith(prefixes) and _SERVER.search(k)
    ]
    return source, sorted(settings)
