"""A GCS bucket or an Azure container, as obstore sees it, behind calls that can be given up."""

import asyncio
import os
import re
import threading
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, TypeVar

from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError
from streamer.runtime.job import Job
from streamer.sources.http.endpoint import TRANSIENT_STATUSES, replaced
from streamer.sources.http.stalls import Pace, TransientError, Watch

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
    def __init__(self, job: Job, scheme: str, bucket: str) -> None:
        self.job = job
        self.pace = Pace()
        self._scheme = scheme
        self.objects = _open_store(scheme, bucket)
        # obstore's blocking calls cannot be interrupted; its awaitable ones can.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="streamer-obstore", daemon=True
        )
        self._thread.start()
        job.add_cleanup(self._close)

    def call(
        self,
        name: str,
        start: Callable[[], Awaitable[T]],
        watch: Watch,
        size: Callable[[T], int] = lambda _: 0,
    ) -> T:
        """`size` says how many bytes of a body the result holds."""

        async def run() -> T:
            try:
                return await start()
            except Exception as error:
                fault = self._explain(name, error)
            raise fault  # Outside the handler, so that obstore's text is not chained to it.

        return watch.wait_for(asyncio.run_coroutine_threadsafe(run(), self._loop), size)

    def _explain(self, name: str, error: Exception) -> Exception:
        """obstore's text holds the URL, signature and all, so only facts are taken from it."""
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

    def _close(self) -> None:
        async def drain() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(drain(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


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
    """The variable that Google's own clients follow."""
    if not (host := os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")):
        return {}
    return {"base_url": host if "://" in host else f"http://{host}", "skip_signature": True}


def _connection_settings() -> dict[str, Any]:
    """The variable that Azure's own tools follow."""
    text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    fields = dict(field.strip().partition("=")[::2] for field in text.split(";"))
    if "AccountName" in fields and "EndpointSuffix" in fields:
        host = f"{fields['AccountName']}.blob.{fields['EndpointSuffix']}"
        fields.setdefault("BlobEndpoint", f"https://{host}")
    return {key: fields[name] for name, key in _CONNECTION_STRING.items() if name in fields}
