"""`gs://bucket/key` and `az://container/key`, through obstore."""

import asyncio
import hashlib
import os
import re
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError
from streamer.runtime.job import Job
from streamer.units import MiB

from .base import PROBE_BYTES, BucketLocation, Source, copy_across
from .http.endpoint import TRANSIENT_STATUSES, replaced
from .http.retry import Receive, RemoteSource, retry
from .http.stalls import TICK, ServerStats, StallDetector, TransientError

T = TypeVar("T")

_EXTRAS = {"gs": "gcs", "az": "azure"}
_CREDENTIALS = {
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or GOOGLE_SKIP_SIGNATURE=true for a public bucket",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and its key, or AZURE_SKIP_SIGNATURE=true for a public one",
}
_CONNECTION_STRING = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "BlobEndpoint": "endpoint",
    "SharedAccessSignature": "sas_key",
}
_STATUS = re.compile(r"status(?: code)?: (\d{3})")


class CloudStore:
    """A GCS bucket or an Azure container, behind blocking calls that can be abandoned."""

    def __init__(self, job: Job, scheme: str, bucket: str) -> None:
        self.job = job
        self.stats = ServerStats()
        self._scheme = scheme
        self.objects = _open_store(scheme, bucket)
        # obstore's blocking calls cannot be interrupted; its awaitable ones can.
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._run_loop, name="streamer-obstore", daemon=True)
        thread.start()
        job.add_cleanup(thread.join)
        job.add_cleanup(partial(self._loop.call_soon_threadsafe, self._loop.stop))

    def call(self, name: str, start: Callable[[], Awaitable[T]], detector: StallDetector) -> T:
        """Run an obstore call once, for as long as `detector` allows."""

        async def run() -> T:
            try:
                return await start()
            except Exception as error:
                mapped = self._map_error(name, error)
            raise mapped  # Outside the handler, so that obstore's text is not chained to it.

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            while True:
                detector.check()
                if wait([future], TICK).done:
                    result = future.result()
                    detector.record(len(result) if isinstance(result, memoryview) else 0)
                    return result
                detector.record(0)
        finally:
            future.cancel()

    def fetch_metadata(self, name: str, start: Callable[[], Awaitable[T]]) -> T:
        def attempt(detector: StallDetector) -> T:
            detector.begin()
            return self.call(name, start, detector)

        return retry(self.job, name, attempt)

    def _map_error(self, name: str, error: Exception) -> Exception:
        """obstore's text holds the URL, signature and all, so none of it is passed on."""
        kind, text = type(error).__name__, str(error)
        status = int(match[1]) if (match := _STATUS.search(text)) else None
        if kind in ("FileNotFoundError", "NotFoundError") or status == 404:
            return NotFoundError(f"{name} does not exist (HTTP 404); check the URL")
        if kind == "PreconditionError":
            return replaced(name, "HTTP 412")
        if kind in ("PermissionDeniedError", "UnauthenticatedError") or status in (401, 403):
            return DeniedError(
                f"access to {name} was denied (HTTP {status or 403}); check "
                + _CREDENTIALS[self._scheme]
            )
        if kind in ("InvalidPathError", "ValueError") and "path" in text.lower():
            return OptionError(f"{name} has an empty, `.` or `..` part, which obstore cannot read")
        if "InvalidCertificate" in text:
            return SourceError(
                f"the certificate of {name}'s server is not trusted; name its CA in SSL_CERT_FILE"
            )
        cause = f"HTTP {status}" if status else "a failed connection or a broken reply"
        if re.search(r"token request|TokenRequest", text):
            cause += f" when asking for a token (check {_CREDENTIALS[self._scheme]})"
        if status is None or status in TRANSIENT_STATUSES:
            return TransientError(cause)
        return SourceError(f"{name} met {cause}; check the URL and the server")

    def _run_loop(self) -> None:
        # On exit, a runner waits for the abandoned calls to end, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()


class CloudLocation(BucketLocation):
    _BUCKET = re.compile(r"[\w$.-]{1,255}", re.ASCII)  # Azure has `$web` and `$root`.

    @property
    def prefix(self) -> str:
        return self.key and self.key.rstrip("/") + "/"  # obstore cannot read a key with `//`.

    def open(self) -> Source:
        store = self._store()
        if not self.key.strip("/"):
            raise NotFoundError(f"{self.name} holds no weights; check its name")
        return _CloudSource(store, self.name, self.key)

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
        return self.job.shared(self.root, lambda: CloudStore(self.job, self.scheme, self.bucket))


class _CloudSource(RemoteSource):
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
        detector.begin(self._store.stats)
        try:
            result = self._store.call(self.name, get, detector)
        except NotFoundError:
            raise replaced(self.name, "it no longer exists") from None
        if (result.meta["size"], _version_of(result.meta)) != (self.size, self._pinned):
            raise replaced(self.name, f"its version was {self._pinned}")
        detector.answered(stop - start)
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


def _open_store(scheme: str, bucket: str) -> Any:
    try:
        from obstore.store import AzureStore, GCSStore
    except ImportError:
        raise SourceError(
            f"{scheme}:// needs obstore; pip install 'tensor-streamer[{_EXTRAS[scheme]}]'"
        ) from None
    options: dict[str, Any] = {
        # Timeouts and retries are ours. Plain HTTP is used only if the user's endpoint says so.
        "client_options": {"allow_http": True, "timeout": timedelta(days=365)},
        "retry_config": {"max_retries": 0},
    }
    try:
        if scheme == "gs":
            return GCSStore(bucket, **_emulator_settings(), **options)
        return AzureStore(bucket, **_connection_settings(), **options)
    except Exception as error:
        cause = re.sub(r"\S{32,}", "...", str(error).partition("\n")[0])
    raise SourceError(f"{scheme}://{bucket} is not set up ({cause}); check {_CREDENTIALS[scheme]}")


def _emulator_settings() -> dict[str, Any]:
    """Settings from the variable that Google's own clients follow."""
    if not (host := os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")):
        return {}
    return {"base_url": host if "://" in host else f"http://{host}", "skip_signature": True}


def _connection_settings() -> dict[str, Any]:
    """Settings from the variable that Azure's own tools follow."""
    text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    fields = dict(field.strip().partition("=")[::2] for field in text.split(";"))
    if "AccountName" in fields and "EndpointSuffix" in fields:
        host = f"{fields['AccountName']}.blob.{fields['EndpointSuffix']}"
        fields.setdefault("BlobEndpoint", f"https://{host}")
    return {key: fields[name] for name, key in _CONNECTION_STRING.items() if name in fields}
