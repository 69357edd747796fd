"""`hf://org/repo[@revision][/path]`: one commit of a model, from the local cache or the Hub."""

import logging
import os
import re
import threading
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote as escape
from urllib.parse import unquote

from streamer.errors import (
    DeniedError,
    FormatError,
    IntegrityError,
    NotFoundError,
    OptionError,
    quote,
    quote_all,
)
from streamer.runtime.job import Job
from streamer.sources.base import Location, OutageError, Source
from streamer.sources.http.retry import retry
from streamer.sources.http.source import HttpSource
from streamer.sources.http.stalls import StallDetector, StalledError, TransientError, interruptibly
from streamer.sources.layouts import is_weights
from streamer.sources.local import file_source
from streamer.urls import origin_of, redact

from . import cache as hub_cache
from .api import DownloadEndpoint, HubEndpoint, ResolveEndpoint, not_the_hub
from .cache import COMMIT, HubCache, as_digest

T = TypeVar("T")
logger = logging.getLogger(__name__)

_URL = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII,
)
_PAUSES = (0.2, 0.6)  # Between attempts, before falling back on a possibly stale cached copy.
_UNSAFE = re.compile(r"[\x00-\x1f\ud800-\udfff]")


def hub_location(job: Job, url: str) -> Location:
    match = _URL.fullmatch(url.partition("://")[2])
    name, revision, path = match.groups() if match else ("", None, None)
    if (
        not name
        or "--" in name
        or _UNSAFE.search(url)
        or {".", ".."} & set(unquote(url).split("/"))
        or {"", ".."} & set(unquote(revision or "main").split("/"))
    ):
        raise OptionError(
            f"{quote(redact(url))} names no model; write hf://org/repo, optionally followed by "
            "@revision and /path"
        )
    repository = job.shared((_Repository, name, revision), lambda: _Repository(job, name, revision))
    return HubLocation(repository, path or "")


class HubLocation(Location):
    def __init__(self, repository: "_Repository", path: str) -> None:
        self._repository = repository
        self._path = "/".join(part for part in path.split("/") if part not in ("", "."))
        self.name = f"{repository.name}/{self._path}".rstrip("/")

    def open(self) -> Source:
        return self._repository.open(self.name, self._path)

    def children(self) -> list[str]:
        return self._repository.children(self.name, self._path)

    def child(self, path: str) -> Location:
        return HubLocation(self._repository, f"{self._path}/{path}")

    def parent(self) -> Location:
        return HubLocation(self._repository, self._path.rpartition("/")[0])


class _Repository:
    """One revision of a repository, pinned to one commit for the whole job."""

    def __init__(self, job: Job, repository: str, revision: str | None) -> None:
        self.name = f"hf://{repository}" + (f"@{revision}" if revision else "")
        self._job = job
        self._id = repository
        self._revision = unquote(revision or "main")
        self._cache = HubCache(repository)
        self._hub = hub_cache.endpoint()
        self._api = f"{self._hub}/api/models/{repository}"
        self._cache_only = False
        self._listed: dict[str, str | None] = {}
        """The digests of the files in the listings so far."""
        self._lock = threading.Lock()
        self._commit = self._revision if COMMIT.fullmatch(self._revision) else None

    def open(self, name: str, path: str) -> Source:
        commit = self._pin(name)
        if not path or self._cache.children(commit, path):
            raise NotFoundError(f"{name} holds no weights; check its name")
        file, digest = self._cache.file(commit, path) or (None, None)
        digest = digest or self._listed.get(path)
        if file and not digest:  # A copy, where the Hub's client would have left a link.
            resolved = self._request(
                name, lambda detector: self._resolver(name, commit, path).resolve(detector), commit
            )
            digest = resolved[1] if resolved else None
        # Resolving has a rate limit of its own, so first look for the blob by its listed digest.
        if file := file or (self._cache.blob(digest) if digest else None):
            source = self._open_cached(name, file)
        else:
            source, digest = self._open_remote(name, commit, path)
        # Version by content, so that a commit to the README does not make the weights look new.
        source.version = f"{self._id}@{digest or commit}/{path}:{source.size}"
        source.sha256 = bytes.fromhex(digest) if digest and len(digest) == 64 else None
        return source

    def children(self, name: str, path: str) -> list[str]:
        commit = self._pin(name)
        doubtful = self._cache.maybe_partial(commit, path)
        cached = [it for it in self._cache.children(commit, path) if it not in doubtful]
        if doubtful and not any(map(is_weights, cached)):
            cached = []
        if hub_cache.offline() and not cached:
            if not doubtful:
                raise _not_cached(name)
            raise FormatError(
                f"of {name}, the local Hub cache has {quote_all(doubtful)}, which may be only a "
                "part of the model, and HF_HUB_OFFLINE is set; name the files to load, or unset "
                "that"
            )
        url = f"{self._api}/tree/{commit}/{escape(path)}".rstrip("/")
        return (
            self._request(name, partial(self._list, name, url), commit if cached else None)
            or cached
        )

    @cached_property
    def _token(self) -> str | None:
        return interruptibly(self._job, hub_cache.token)

    def _pin(self, name: str) -> str:
        url = f"{self._api}/revision/{escape(self._revision, safe='')}"
        # Check even if the local cache will answer: it holds whatever this user ever fetched.
        self._job.guard.check_url(url, name)
        with self._lock:
            if self._commit is None:
                cached = self._cache.commit(self._revision)
                self._commit = (
                    self._request(name, partial(self._latest, name, url), cached) or cached
                )
            if self._commit is None:
                raise _not_cached(name)
            return self._commit

    def _request(
        self, name: str, request: Callable[[StallDetector], T], cached: str | None
    ) -> T | None:
        """The Hub's answer, or `None` if the cache must give it, from its commit `cached`."""
        if hub_cache.offline() or (cached and self._cache_only):
            return None
        if not (cached and self._cache.has_weights(cached)):
            return retry(self._job, name, request)
        try:
            return self._retry_briefly(request)
        except (TransientError, OutageError) as error:
            cause = str(error).partition(";")[0]
        self._cache_only = True
        self._job.warn(
            f"the Hub cannot be asked about {name} ({cause}); using commit {cached} from the "
            "local cache"
        )
        return None

    def _retry_briefly(self, request: Callable[[StallDetector], T]) -> T:
        """Retry a passing error, but wait out neither a long silence nor a long rate limit."""
        detector = StallDetector(self._job)
        for pause in _PAUSES:
            try:
                return request(detector)
            except StalledError:
                break
            except TransientError as error:
                if error.after > sum(_PAUSES):
                    raise
                delay = max(pause, error.after)
                logger.debug("%s: failed (%s); retrying in %.2f s", self.name, error, delay)
                self._job.sleep(delay)
        return request(detector)

    def _latest(self, name: str, url: str, detector: StallDetector) -> str:
        page, _ = self._page(name, url, detector)
        commit = str(page.get("sha")) if isinstance(page, dict) else ""
        if not COMMIT.fullmatch(commit):
            raise not_the_hub(name)
        return commit

    def _list(self, name: str, url: str | None, detector: StallDetector) -> list[str]:
        names: list[str] = []
        seen = set()
        while url and url not in seen:
            seen.add(url)
            page, url = self._page(name, url, detector)
            try:
                names += [
                    entry["path"].rpartition("/")[2] + "/" * (entry["type"] == "directory")
                    for entry in page
                ]
                for entry in page:
                    self._listed[entry["path"]] = as_digest((entry.get("lfs") or entry).get("oid"))
            except (TypeError, KeyError, AttributeError):
                raise not_the_hub(name) from None
        return names

    def _page(self, name: str, url: str, detector: StallDetector) -> tuple[Any, str | None]:
        return HubEndpoint(self._job, name, url, origin_of(self._hub), self._token).page(detector)

    def _resolver(self, name: str, commit: str, path: str) -> ResolveEndpoint:
        url = f"{self._hub}/{self._id}/resolve/{commit}/{escape(path)}"
        return ResolveEndpoint(self._job, name, url, origin_of(self._hub), self._token)

    def _open_remote(self, name: str, commit: str, path: str) -> tuple[Source, str | None]:
        if hub_cache.offline():
            raise _not_cached(name)
        resolver = self._resolver(name, commit, path)
        url, digest, size = retry(self._job, name, resolver.resolve)
        if blob := digest and self._cache.blob(digest):
            source = self._open_cached(name, blob)
        else:
            source = HttpSource(DownloadEndpoint(resolver, url))
        if size not in (None, source.size):
            raise IntegrityError(
                f"{name} has {size} bytes by the Hub's account, but {blob or 'its server'} "
                f"gives {source.size}; " + ("delete that file" if blob else "load it again"),
                source=name,
            )
        return source, digest

    def _open_cached(self, name: str, file: Path) -> Source:
        try:
            fd = os.open(file, os.O_RDONLY)
        except OSError as error:
            raise DeniedError(
                f"{name} is cached as {file}, which cannot be opened: {error.strerror}; "
                "check its permissions"
            ) from None
        self._job.add_cleanup(partial(os.close, fd))
        logger.debug("%s: read from the local Hub cache, at %s", name, file)
        return file_source(self._job, fd, name)


def _not_cached(name: str) -> NotFoundError:
    return NotFoundError(
        f"{name} is not in the local Hub cache, and HF_HUB_OFFLINE is set; download it first, or "
        "unset that"
    )
