"""HTTP calls to the daemon."""

import http.client
import json
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamer.errors import DaemonError, OptionError, StreamerError, UnreachableError, error_for
from streamer.runtime.job import Job
from streamer.urls import origin_of, redact

from . import attach as wire
from .http_client import NETWORK_ERRORS, DirectConnection

DEFAULT_URL = "http://127.0.0.1:8470"

_CONNECT_SECONDS = 5.0
_HEALTH = "/healthz"
MODEL_ID = "Streamer-Model-Id"
"""The header that says whose files a reply holds."""


class NoRouteError(DaemonError):
    """The daemon is older than the request."""


def read_token(path: str | os.PathLike[str] | None) -> str | None:
    if not path:
        return None
    try:
        return _as_token(Path(path).read_text("utf-8-sig", "replace"), f"the token in {path}")
    except OSError as error:
        raise OptionError(f"the token file {path} cannot be read: {error.strerror}") from None


def _as_token(text: object, subject: str) -> str:
    if not isinstance(text, str) or not re.fullmatch(r"[!-~]{1,4096}", text.strip()):
        raise OptionError(f"{subject} must be one word of ASCII, as `openssl rand -hex 32` makes")
    return text.strip()


class DaemonApi:
    """The JSON API of the daemon at `url`. Calls block."""

    def __init__(self, url: str | None, token: str | None) -> None:
        url = url or os.environ.get("STREAMER_URL") or DEFAULT_URL
        self.name = redact(url)
        token = token or read_token(os.environ.get("STREAMER_TOKEN_FILE"))
        self.token = token and _as_token(token, "token")
        self._url = url
        self._uses_tls = origin_of(url).scheme == "https"

    def call(self, job: Job, method: str, path: str, body: object = None) -> Any:
        """Send a request and parse the reply. Waits as long as the daemon answers `/healthz`."""
        with self._response(job, method, path, body) as response:
            return self._parse(response.read())

    def download(self, job: Job, path: str) -> tuple[http.client.HTTPMessage, bytes]:
        """The headers and the body of a reply that is not JSON."""
        with self._response(job, "GET", path, None) as response:
            return response.headers, response.read()

    def events(self, job: Job, path: str) -> Generator[Any, None, None]:
        """Server-sent events. The caller stops at the last, so the stream's end is an error."""
        with self._response(job, "GET", path, None) as response:
            for line in response:
                if line.startswith(b"data:") and line.endswith(b"\n"):
                    yield self._parse(line.removeprefix(b"data:"))
            raise ConnectionResetError("it stopped in mid-reply")

    def not_a_daemon(self) -> DaemonError:
        return DaemonError(f"{self.name} is not a streamer daemon; check the URL")

    @contextmanager
    def _response(
        self, job: Job, method: str, path: str, body: object
    ) -> Iterator[http.client.HTTPResponse]:
        # TLS's handshake messages make `stays_quiet` return early, so leave a load over TLS to
        # the timeout of the proxy that serves it.
        timeout = None if self._uses_tls and body else wire.ANSWER_SECONDS
        daemon = DirectConnection(job, self._url, connect_timeout=_CONNECT_SECONDS, timeout=timeout)
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        payload = None
        if body is not None:
            payload, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        try:
            with daemon:
                daemon.request(method, daemon.prefix + path, payload, headers)
                while path != _HEALTH and wire.stays_quiet(daemon.sock):
                    self.call(job, "GET", _HEALTH)
                with daemon.getresponse() as response:
                    if response.status >= 300:
                        raise self._map_error(response.status, response.read())
                    yield response
        except NETWORK_ERRORS as error:
            raise UnreachableError(
                f"no daemon answers at {self.name} ({error}); start one with `streamer serve`"
            ) from None

    def _parse(self, text: bytes) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            raise self.not_a_daemon() from None

    def _map_error(self, status: int, text: bytes) -> StreamerError:
        try:
            answer = json.loads(text)
            if answer["code"] == "not_found":
                return NoRouteError(f"{self.name} does not know that request; upgrade the daemon")
            return error_for(answer["code"], answer["message"])
        except (ValueError, KeyError, TypeError):
            # A proxy answers with these statuses when the daemon behind it is down.
            kind = UnreachableError if status in (502, 503, 504) else DaemonError
            return kind(f"{self.name} answered HTTP {status}, and not as a daemon would")
