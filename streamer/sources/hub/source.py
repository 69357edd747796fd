"""`hf://org/repo[@revision][/path]`: one commit of a model, from the local cache or the Hub."""

import logging
import os
import re
import threading
from functools import partial
from pathlib import Path
from typing import TypeVar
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
from streamer.sources.http.retry import Attempt, retry
from streamer.sources.http.source import HttpSource
from streamer.sources.http.stalls import StallDetector, StalledError, TransientError
from streamer.sources.layouts import is_weights
from streamer.sources.local import file_source
from streamer.urls import redact

from . import cache as hub_cache
from .api import DownloadEndpoint, Hub, HubEndpoint, ResolveEndpoint
from .cache import COMMIT, HubCache

T = TypeVar("T")
logger = logging.getLogger(__name__)

_URL = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII,
)
_PAUSES = (0.2, 0.6)  # Between attempts, before falling back on a possibly stale cached copy.
_UNSAFE = re.compile(r"[\x00-\x1f\ud800-\udfff]")


def hub_location(job: Job, url: str) -> "HubLocation":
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


class _Repository:
    """One revision of a repository, pinned to one commit for the whole job."""

    def __init__(self, job: Job, repository: str, revision: str | None) -> None:
        self.name = f"hf://{repository}" + (f"@{revision}" if revision else "")
        self.job = job
        self.id = repository
        self.cache = HubCache(repository)
        self.hub = Hub(job, hub_cache.endpoint())
        self.api = f"{self.hub.url}/api/models/{repository}"
        self.digests: dict[str, str | None] = {}
        """By path, for the files in the listings so far."""
        self._revision = unquote(revision or "main")
        self._cache_only = False
        self._lock = threading.Lock()
        self._commit = self._revision if COMMIT.fullmatch(self._revision) else None

    def pin(self, name: str) -> str:
        url = f"{self.api}/revision/{escape(self._revision, safe='')}"
        # Check even if the local cache will answer: it holds whatever this user ever fetched.
        self.job.guard.check_url(url, name)
        with self._lock:
            if self._commit is None:
                cached = self.cache.commit(self._revision)
                latest = HubEndpoint(self.job, name, url, hub=self.hub).latest_commit
                self._commit = self.ask(name, latest, cached) or cached
            if self._commit is None:
                raise _not_cached(name)
            return self._commit

    def ask(self, name: str, request: Attempt[T], cached: str | None) -> T | None:
        """The Hub's answer, or `None` if the cache must give it, from its commit `cached`."""
        if hub_cache.offline() or (cached and self._cache_only):
            return None
        if not (cached and self.cache.has_weights(cached)):
            return retry(self.job, name, request)
        try:
            return self._retry_briefly(request)
        except (TransientError, OutageError) as error:
            cause = str(error).partition(";")[0]
        self._cache_only = True
        self.job.warn(
            f"the Hub cannot be asked about {name} ({cause}); using commit {cached} from the "
            "local cache"
        )
        return None

    def _retry_briefly(self, request: Attempt[T]) -> T:
        """Retry a passing error, but wait out neither a long silence nor a long rate limit."""
        detector = StallDetector(self.job)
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
                self.job.sleep(delay)
        return request(detector)


class HubLocation(Location):
    def __init__(self, repository: _Repository, path: str) -> None:
        self._repo, self._job, self._cache = repository, repository.job, repository.cache
        self._path = "/".join(part for part in path.split("/") if part not in ("", "."))
        self.name = f"{repository.name}/{self._path}".rstrip("/")

    def open(self) -> Source:
        repo, name, path = self._repo, self.name, self._path
        commit = repo.pin(name)
        if not path or self._cache.children(commit, path):
            raise NotFoundError(f"{name} holds no weights; check its name")
        url = f"{repo.hub.url}/{repo.id}/resolve/{commit}/{escape(path)}"
        resolver = ResolveEndpoint(self._job, name, url, hub=repo.hub)
        file, digest = self._cache.file(commit, path) or (None, None)
        digest = digest or repo.digests.get(path)
        if file and not digest:  # A copy, where the Hub's client would have left a link.
            resolved = repo.ask(name, resolver.resolve, commit)
            digest = resolved[1] if resolved else None
        # Resolving has a rate limit of its own, so first look for the blob by its listed digest.
        if file := file or self._cache.blob(digest):
            source = self._open_cached(file)
        else:
            source, digest = self._open_remote(resolver)
        # Version by content, so that a commit to the README does not make the weights look new.
        source.version = f"{repo.id}@{digest or commit}/{path}:{source.size}"
        source.sha256 = bytes.fromhex(digest) if digest and len(digest) == 64 else None
        return source

    def children(self) -> list[str]:
        repo, name, path = self._repo, self.name, self._path
        commit = repo.pin(name)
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
        url = f"{repo.api}/tree/{commit}/{escape(path)}".rstrip("/")
        tree = HubEndpoint(self._job, name, url, hub=repo.hub)
        listed = repo.ask(name, tree.listing, commit if cached else None) or {}
        repo.digests.update({os.path.join(path, it): digest for it, digest in listed.items()})
        return list(listed) or cached

    def pinned(self) -> str:
        """Its name, with the commit for its revision."""
        return f"hf://{self._repo.id}@{self._repo.pin(self.name)}/{self._path}".rstrip("/")

    def child(self, path: str) -> Location:
        return HubLocation(self._repo, f"{self._path}/{path}")

    def parent(self) -> Location:
        return HubLocation(self._repo, self._path.rpartition("/")[0])

    def _open_remote(self, resolver: ResolveEndpoint) -> tuple[Source, str | None]:
        if hub_cache.offline():
            raise _not_cached(self.name)
        url, digest, size = retry(self._job, self.name, resolver.resolve)
        blob = self._cache.blob(digest)
        source = self._open_cached(blob) if blob else HttpSource(DownloadEndpoint(resolver, url))
        if size not in (None, source.size):
            raise IntegrityError(
                f"{self.name} has {size} bytes by the Hub's account, but {blob or 'its server'} "
                f"gives {source.size}; " + ("delete that file" if blob else "load it again"),
                source=self.name,
            )
        return source, digest

    def _open_cached(self, file: Path) -> Source:
        try:
            fd = os.open(file, os.O_RDONLY)
        except OSError as error:
            raise DeniedError(
                f"{self.name} is cached as {file}, which cannot be opened: {error.strerror}; "
                "check its permissions"
            ) from None
        self._job.add_cleanup(partial(os.close, fd))
        logger.debug("%s: read from the local Hub cache, at %s", self.name, file)
        return file_source(self._job, fd, self.name)


def _not_cached(name: str) -> NotFoundError:
    return NotFoundError(
        f"{name} is not in the local Hub cache, and HF_HUB_OFFLINE is set; download it first, or "
        "unset that"
    )
