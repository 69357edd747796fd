"""`gs://bucket/key` and `az://container/key`, each object pinned to the version first seen."""

import hashlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from streamer.errors import DeniedError, NotFoundError, OptionError, quote
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Location, Reader, Source
from streamer.sources.http.endpoint import replaced
from streamer.sources.http.ranges import Part, RangeReader
from streamer.sources.http.retry import Attempts
from streamer.sources.http.stalls import Watch
from streamer.units import MiB
from streamer.urls import redact, refuse_signature

from .store import CloudStore

_BUCKET = re.compile(r"[\w$.-]{1,255}", re.ASCII)


class CloudLocation(Location):
    def __init__(self, job: Job, url: str) -> None:
        refuse_signature(url)
        scheme, _, rest = url.partition("://")
        self._scheme = scheme.lower()
        self._bucket, _, self._key = rest.partition("/")
        if not _BUCKET.fullmatch(self._bucket):
            raise OptionError(f"{quote(redact(url))} names no bucket; write {scheme}://bucket/key")
        self._job = job
        self._root = f"{self._scheme}://{self._bucket}/"
        self.name = self._root + self._key

    def open(self) -> Source:
        store = self._store()
        if not self._key.strip("/"):
            raise NotFoundError(f"{self.name} holds no weights; check its name")
        return _CloudSource(store, self.name, self._key)

    def children(self) -> list[str] | None:
        store = self._store()
        start = partial(store.objects.list_with_delimiter_async, self._key.rstrip("/") or None)

        def attempt(watch: Watch) -> Any:
            watch.begin()
            return store.call(self.name, start, watch)

        try:
            listing = Attempts(self._job, self.name).run(attempt)
        except DeniedError:
            return None  # Reading may be allowed where listing is not.
        paths = [entry["path"] for entry in listing["objects"]]
        paths += [f"{prefix}/" for prefix in listing["common_prefixes"]]
        prefix = self._prefix()
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]

    def child(self, path: str) -> Location:
        return CloudLocation(self._job, self._root + self._prefix() + path)

    def parent(self) -> Location:
        return CloudLocation(self._job, self._root + self._key.rstrip("/").rpartition("/")[0])

    def _prefix(self) -> str:
        return self._key and self._key.rstrip("/") + "/"

    def _store(self) -> CloudStore:
        job = self._job
        job.guard.check_url(self.name, self.name)
        return job.shared(self._root, lambda: CloudStore(job, self._scheme, self._bucket))


class _CloudSource(Source):
    remote = True

    def __init__(self, store: CloudStore, name: str, key: str) -> None:
        self.name = name
        self._store = store
        self._key = key
        meta = Attempts(store.job, name).run(self._describe)
        self.size, self._pinned = meta["size"], _version_of(meta)
        self.head = self.read(0, min(self.size, PROBE_BYTES))
        facts = f"{name}\n{self._pinned}\n{meta['last_modified']}\n{self.size}".encode()
        self.version = hashlib.sha256(facts + self.head).hexdigest() if any(self._pinned) else None

    def reader(self, offset: int, nbytes: int) -> Reader:
        return RangeReader(self._store.job, self, self._request, offset, offset + nbytes)

    def _describe(self, watch: Watch) -> Any:
        watch.begin()
        return self._store.call(
            self.name, partial(self._store.objects.head_async, self._key), watch
        )

    def _request(self, start: int, stop: int, watch: Watch) -> Part:
        etag = self._pinned[0]
        options = {"range": (start, stop)} | ({"if_match": etag} if etag else {})
        get = partial(self._store.objects.get_async, self._key, options=options)
        # Only whole pieces show progress, so a range that has had trouble takes them as they come.
        piece_bytes = 1 if watch.requests else MiB
        watch.begin(self._store.pace)
        try:
            result = self._store.call(self.name, get, watch)
        except NotFoundError:
            raise replaced(self.name, "it no longer exists") from None
        if (result.meta["size"], _version_of(result.meta)) != (self.size, self._pinned):
            raise replaced(self.name, f"its version was {self._pinned}")
        watch.answered(stop - start)
        start, stop = result.range
        return Part(_Body(self._store, self.name, result.stream(piece_bytes), watch), start, stop)


class _Body:
    def __init__(self, store: CloudStore, name: str, stream: Any, watch: Watch) -> None:
        self._next = partial(store.call, name, partial(anext, stream, b""), watch, len)
        self._piece = np.empty(0, np.uint8)

    def receive(self, buffers: Sequence[memoryview]) -> int:
        if not len(self._piece):
            self._piece = np.frombuffer(self._next(), np.uint8)
        before = len(self._piece)
        for buffer in buffers:
            if not (count := min(len(buffer), len(self._piece))):
                break
            np.frombuffer(buffer, np.uint8)[:count] = self._piece[:count]  # Releases the GIL.
            self._piece = self._piece[count:]
        return before - len(self._piece)

    def close(self) -> None:
        del self._next  # Dropping the stream is what closes its connection.


def _version_of(meta: Any) -> tuple[str | None, str | None]:
    """The ETag, and GCS's generation or Azure's version."""
    return meta["e_tag"], meta.get("version")
