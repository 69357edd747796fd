"""`gs://bucket/key`, `az://container/key` and Hadoop's spellings of the latter."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from streamer.errors import DeniedError, NotFoundError
from streamer.sources.base import PROBE_BYTES, BucketLocation, Source, copy_across
from streamer.sources.http.endpoint import replaced
from streamer.sources.http.retry import Receive, RemoteSource
from streamer.sources.http.stalls import StallDetector
from streamer.units import MiB

from .azure import AZURE
from .compressed import GZIP_MAGIC, GzipSource
from .gcs import GCS
from .store import CloudStore, TranscodedError


class CloudLocation(BucketLocation):
    _BUCKET = re.compile(r"[\w$.-]{1,255}", re.ASCII)  # Azure has `$web` and `$root`.

    @property
    def prefix(self) -> str:
        return self.key and self.key.rstrip("/") + "/"  # obstore cannot read a key with `//`.

    def open(self) -> Source:
        store = self._store()
        if not self.key.strip("/"):
            raise NotFoundError(f"{self.name} holds no weights; check its name")
        with suppress(TranscodedError):
            source = _CloudSource(store, self.name, self.key)
            if not (source.encoding == "gzip" and source.head.startswith(GZIP_MAGIC)):
                return source
        return GzipSource(store, self.name, self.key)

    def children(self) -> list[str] | None:
        store = self._store()
        start = partial(store.objects.list_with_delimiter_async, self.key.rstrip("/") or None)
        try:
            listing = store.fetch_metadata(self.name, start)
        except DeniedError:
            return None  # Reading may be allowed where listing is not.
        paths = [entry["path"] for entry in listing["objects"]]
        paths += [f"{prefix}/" for prefix in listing["common_prefixes"]]
        return [path.removeprefix(self.prefix) for path in paths if path.startswith(self.prefix)]

    def _store(self) -> CloudStore:
        self.job.guard.check_url(self.name, self.name)
        cloud = GCS if self.scheme == "gs" else AZURE
        return self.job.shared(self.root, lambda: CloudStore(self.job, cloud, self.root))


class HadoopLocation(CloudLocation):
    """Hadoop's URLs for Azure, as in `abfss://container@account.dfs.core.windows.net/key`."""

    _BUCKET = re.compile(r"[\w$-]{1,63}(@[\w.-]{1,255})?", re.ASCII)


class _CloudSource(RemoteSource):
    encoding: str | None = None

    def __init__(self, store: CloudStore, name: str, key: str) -> None:
        self.job, self.name = store.job, name
        self._store = store
        self._key = key
        meta = store.fetch_metadata(name, partial(store.objects.head_async, key))
        self.size, self._pinned = meta["size"], _version_of(meta)
        self.head = self.read(0, min(self.size, PROBE_BYTES))
        text = f"{name}\n{self._pinned}\n{meta['last_modified']}\n{self.size}".encode()
        self.version = hashlib.sha256(text + self.head).hexdigest() if any(self._pinned) else None

    @contextmanager
    def request(
        self, start: int, stop: int, detector: StallDetector
    ) -> Iterator[tuple[Receive, int, int]]:
        etag = self._pinned[0]
        options = {"range": (start, stop)} | ({"if_match": etag} if etag else {})
        get = partial(self._store.objects.get_async, self._key, options=options)
        # Progress shows only when a whole piece arrives, so a retry asks for the smallest pieces.
        piece_bytes = 1 if detector.requests else MiB
        self._store.authorize(self.name)
        detector.begin(self._store.stats)
        try:
            result = self._store.call(self.name, get, detector)
        except NotFoundError:
            raise replaced(self.name, "it no longer exists") from None
        if (result.meta["size"], _version_of(result.meta)) != (self.size, self._pinned):
            raise replaced(self.name, f"its version was {self._pinned}")
        detector.answered(stop - start)
        self.encoding = result.attributes.get("Content-Encoding")
        stream, piece = result.stream(piece_bytes), memoryview(b"")

        async def next_piece() -> memoryview:
            return memoryview(await anext(stream, b""))

        def receive(buffers: Sequence[memoryview]) -> int:
            nonlocal piece
            piece = piece or self._store.call(self.name, next_piece, detector)
            count = copy_across([piece], buffers)
            piece = piece[count:]
            return count

        yield receive, result.range[0], result.range[1]
        stream = None  # Dropping the stream is what closes its connection.


def _version_of(meta: Any) -> tuple[str | None, str | None]:
    """The ETag, and GCS's generation or Azure's version."""
    return meta["e_tag"], meta.get("version")
