"""obstore's calls, made blocking and cancellable, with our errors."""

import asyncio
import importlib
import os
import re
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, TypeVar

from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError
from streamer.runtime.job import Job
from streamer.sources.http.endpoint import TRANSIENT_STATUSES, replaced
from streamer.sources.http.retry import retry
from streamer.sources.http.stalls import TICK, ServerStats, StallDetector, TransientError
from streamer.urls import without_secrets

from .setup import Cloud

T = TypeVar("T")

_STATUS = re.compile(r"status(?: code)?: (\d{3})")
_TRANSCODED = re.compile("Content-Length Header missing|Received non-partial response")


class TranscodedError(SourceError):
    """The reply has no size, or ignores its range, as when GCS decompresses an object."""


class CloudStore:
    """A GCS bucket or an Azure container, behind blocking calls that can be abandoned."""

    def __init__(self, job: Job, cloud: Cloud, root: str) -> None:
        self.job = job
        self.stats = ServerStats()
        self._cloud, self._root = cloud, root
        self._setup = cloud.set_up(job, root.split("/")[2])
        self.objects = self._open()
        # obstore's blocking calls cannot be interrupted; its awaitable ones can.
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._run_loop, name="streamer-obstore", daemon=True)
        thread.start()
        job.add_cleanup(thread.join)
        job.add_cleanup(partial(self._loop.call_soon_threadsafe, self._loop.stop))

    @cached_property
    def stored_objects(self) -> Any:
        """`objects`, but those that are stored compressed are sent as they are."""
        return self._open(default_headers={"Accept-Encoding": "gzip"})

    def authorize(self, name: str) -> None:
        """Call before each request."""
        if self._setup.token:
            self._setup.token.refresh_if_due(self.job, name, self._cloud.advice)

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
            self.authorize(name)
            detector.begin()
            return self.call(name, start, detector)

        return retry(self.job, name, attempt)

    def _open(self, **client_options: object) -> Any:
        cloud, (bucket, options, token) = self._cloud, self._setup
        install = f"pip install 'tensor-streamer[{cloud.extra}]'"
        try:
            make = getattr(importlib.import_module("obstore.store"), cloud.store)
        except ImportError:
            raise SourceError(f"{self._root} needs obstore; {install}") from None
        # Timeouts and retries are ours. Plain HTTP is used only if the user's endpoint says so.
        client_options |= {"allow_http": True, "timeout": timedelta(days=365)}
        # Given any client option, obstore reads none from the environment.
        for option in ("proxy_url", "proxy_ca_certificate", "proxy_excludes"):
            if value := os.environ.get(cloud.variables + option.upper()):
                client_options[option] = value
        try:
            return make(
                bucket,
                **options,
                client_options=client_options,
                retry_config={"max_retries": 0},
                credential_provider=token.current if token else None,
            )
        except Exception as error:
            cause = without_secrets(str(error).partition("\n")[0])
        raise SourceError(
            f"{self._root} is not set up ({cause}); check {cloud.advice}. "
            f"Some credentials need {install}"
        )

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
                f"access to {name} was denied (HTTP {status or 403}); check " + self._cloud.advice
            )
        if kind in ("InvalidPathError", "ValueError") and "path" in text.lower():
            return OptionError(f"{name} has an empty, `.` or `..` part, which obstore cannot read")
        if "InvalidCertificate" in text:
            return SourceError(
                f"the certificate of {name}'s server is not trusted; name its CA in SSL_CERT_FILE"
            )
        if _TRANSCODED.search(text):
            return TranscodedError(f"{name} is served without its size or ranges; check the server")
        cause = f"HTTP {status}" if status else "a failed connection or a broken reply"
        if re.search(r"token request|TokenRequest", text):
            cause += f" when asking for a token (check {self._cloud.advice})"
        if status is None or status in TRANSIENT_STATUSES:
            return TransientError(cause, throttled=status in (429, 503))
        return SourceError(f"{name} met {cause}; check the URL and the server")

    def _run_loop(self) -> None:
        # On exit, a runner waits for the abandoned calls to end, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()
