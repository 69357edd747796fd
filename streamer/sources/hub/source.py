"""`hf://[type/]org/repo[@revision][/path]`: one commit, from the local cache or the Hub."""

import logging
import os
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote as escape

from huggingface_hub import hf_hub_url

from streamer.errors import (
    DeniedError,
    FormatError,
    IntegrityError,
    NotFoundError,
    SourceError,
    quote_all,
)
from streamer.runtime.job import Job
from streamer.sources.base import Location, OutageError, Source
from streamer.sources.http.retry import Attempt, retry
from streamer.sources.http.source import HttpSource
from streamer.sources.http.stalls import StallDetector, StalledError, TransientError
from streamer.sources.local import adopt_file

from . import settings
from .api import DownloadEndpoint, Hub, HubEndpoint, ResolveEndpoint, UnknownRepositoryError
from .cache import COMMIT, HubCache
from .cache_writer import CacheWriter
from .filling import FillingSource
from .names import Revision, parse_name

T = TypeVar("T")
logger = logging.getLogger(__name__)

_PAUSES = (0.2, 0.6)  # Between attempts, before falling back on a possibly stale cached copy.


def hub_location(job: Job, url: str) -> "HubLocation":
    revision, path = parse_name(url)
    return HubLocation(job.shared(revision, partial(_Repository, job, revision)), path)


def at_commit(job: Job, url: str) -> str:
    """`url` with the commit that the job has read in place of its branch or tag."""
    revision, path = parse_name(url)
    repo = job.shared(revision, partial(_Repository, job, revision))
    if (commit := job.pins.get(repo.revision_url)) is None:  # The disk cache stood in for the Hub.
        return url
    return f"hf://{repo.full_id}@{commit}/{path}".rstrip("/")


class _Repository:
    """One revision of a repository, pinned to one commit for the whole job."""

    def __init__(self, job: Job, revision: Revision) -> None:
        self.type, self.id, self._ref, self.name = revision
        self.job = job
        self.full_id = self.id if self.type == "model" else f"{self.type}s/{self.id}"
        self.cache = HubCache(revision)
        self.writer: CacheWriter | None = None
        """Set by `pin`, if the load fills the cache."""
        self.hub = Hub(job, settings.endpoint())
        self.api = f"{self.hub.url}/api/{self.type}s/{self.id}"
        self.revision_url = f"{self.api}/revision/{escape(self._ref, safe='')}"
        self.digests: dict[str, str | None] = {}
        """By path, for the files in the listings so far."""
        self.refresh = job.config.refresh and not settings.offline()
        self._cache_only = False
        self._lock = threading.Lock()
        self._commit: str | None = None

    def pin(self, name: str) -> str:
        url = self.revision_url
        # Check even if the local cache will answer: it holds whatever this user ever fetched.
        self.job.guard.check_url(url, name)
        with self._lock:
            if self._commit is None:
                cached = self._ref if COMMIT.fullmatch(self._ref) else self.cache.commit(self._ref)
                request = HubEndpoint(self.job, name, url, hub=self.hub).latest_commit
                latest = None if cached == self._ref else self.ask(name, request, cached)
                if (commit := latest or cached) is None:
                    raise _not_cached(name)
                # The disk cache asks through a child job, which must keep to the same commit.
                self._commit = str(self.job.pins.setdefault(url, commit))
                latest = latest if latest == self._commit else None
                if settings.fills_cache():
                    ref = self._ref if latest else None
                    self.writer = CacheWriter(self.job, self.cache, self._commit, ref)
            return self._commit

    def ask(self, name: str, request: Attempt[T], cached: str | None) -> T | None:
        """The Hub's answer, or `None` if the cache must give it, from its commit `cached`."""
        if settings.offline() or (cached and self._cache_only):
            return None
        if self.refresh or not (cached and self.cache.has_weights(cached)):
            return retry(self.job, name, request)
        try:
            return self._retry_briefly(request)
        except (TransientError, OutageError) as error:
            cause = str(error).partition(";")[0]
        except (UnknownRepositoryError, DeniedError):
            if self.hub.token:  # The Hub knows who asks, and has refused.
                raise
            cause = "it is refused without HF_TOKEN"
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
            # Nothing has yet shown that a repository exists if it was named with its commit.
            doubt = ", its commit and HF_TOKEN" if repo.name.endswith(commit) else ""
            raise NotFoundError(f"{name} holds no weights that can be seen; check its name{doubt}")
        url = hf_hub_url(repo.id, path, repo_type=repo.type, revision=commit, endpoint=repo.hub.url)
        resolver = ResolveEndpoint(self._job, name, url, hub=repo.hub)
        file, digest = self._cache.file(commit, path) or (None, None)
        digest = digest or repo.digests.get(path)
        if file and not digest:  # A copy, where the Hub's client would have left a link.
            resolved = repo.ask(name, resolver.resolve, commit)
            digest = resolved[1] if resolved else None
        # Resolving has a rate limit of its own, so first look for the blob by its listed digest.
        if not repo.refresh and (file := file or self._cache.blob(digest)):
            source = self._open_cached(file)
        else:
            source, digest = self._open_remote(resolver)
        # Version by content, so that a commit to the README does not make the weights look new.
        if source.remote or source.version:  # A file that is open for writing has none.
            source.version = f"{repo.full_id}@{digest or commit}/{path}:{source.size}"
        source.weak_version = False
        source.sha256 = bytes.fromhex(digest) if digest and len(digest) == 64 else None
        return self._filling(source, repo.writer, digest) if repo.writer else source

    def children(self) -> list[str]:
        repo, name, path = self._repo, self.name, self._path
        commit = repo.pin(name)
        cached, doubtful = self._cache.listing(commit, path)
        if settings.offline() and not cached:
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
        if listed and repo.writer:
            repo.writer.save_listing(path, list(listed))
        return list(listed) or cached

    def child(self, path: str) -> Location:
        return HubLocation(self._repo, f"{self._path}/{path}")

    def parent(self) -> Location:
        return HubLocation(self._repo, self._path.rpartition("/")[0])

    def _open_remote(self, resolver: ResolveEndpoint) -> tuple[Source, str | None]:
        if settings.offline():
            raise _not_cached(self.name)
        url, digest, size = retry(self._job, self.name, resolver.resolve)
        digest = digest or self._listed_digest()
        blob = None if self._repo.refresh else self._cache.blob(digest)
        source = self._open_cached(blob) if blob else HttpSource(DownloadEndpoint(resolver, url))
        if size not in (None, source.size):
            raise IntegrityError(
                f"{self.name} has {size} bytes by the Hub's account, but {blob or 'its server'} "
                f"gives {source.size}; " + ("delete that file" if blob else "load it again"),
                source=self.name,
            )
        return source, digest

    def _listed_digest(self) -> str | None:
        """For a mirror that sends a file straight to its storage, with no digest."""
        if self._path not in self._repo.digests:
            with suppress(SourceError):
                self.parent().children()
        return self._repo.digests.get(self._path)

    def _filling(self, source: Source, writer: CacheWriter, digest: str | None) -> Source:
        writer.opened[self._path] = digest
        if not source.remote:
            return source
        if digest is None:
            writer.warn(f"the Hub gives no digest for {self.name}; check HF_ENDPOINT")
            return source
        return FillingSource(source, writer, self._path, digest)

    def _open_cached(self, file: Path) -> Source:
        try:
            fd = os.open(file, os.O_RDONLY)
        except OSError as error:
            raise DeniedError(
                f"{self.name} is cached as {file}, which cannot be opened: {error.strerror}; "
                "check its permissions"
            ) from None
        logger.debug("%s: read from the local Hub cache, at %s", self.name, file)
        return adopt_file(self._job, fd, self.name)


def _not_cached(name: str) -> NotFoundError:
    return NotFoundError(
        f"{name} is not in the local Hub cache, and HF_HUB_OFFLINE is set; download it first, or "
        "unset that"
    )
