"""HTTP calls to the daemon. (`http.client`, since making an httpx client outlasts an attach.)"""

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
from streamer.urls import origin_of, redact, request_target

from . import attach as wire

DEFAULT_URL = "http://127.0.0.1:8470"

_CONNECT_SECONDS = 5.0
_HEALTH = "/healthz"


def read_token(path: str | os.PathLike[str] | None) -> str | None:
    if not path:
        return None
    try:
        return _as_token(Path(path).read_text(errors="replace"), f"the token in {path}")
    except OSError as error:
        raise OptionError(f"the token file {path} cannot be read: {error.strerror}") from None


def _as_token(text: object, subject: str) -> str:
    if not isinstance(text, str) or not re.fullmatch(r"[!-~]{1,4096}", text.strip()):
        raise OptionError(f"{subject} must be one word of ASCII, as `openssl rand -hex 32` makes")
    return text.strip()


class DaemonApi:
    """Its calls block."""

    def __init__(self, url: str | None, token: str | None) -> None:
        url = url or os.environ.get("STREAMER_URL") or DEFAULT_URL
        self.name = redact(url)
        token = token or read_token(os.environ.get("STREAMER_TOKEN_FILE"))
        self.token = token and _as_token(token, "token")
        self._origin = origin_of(url)
        self._prefix = request_target(url).partition("?")[0].rstrip("/")

    def call(self, job: Job, method: str, path: str, body: object = None) -> Any:
        """Waits for as long as the daemon shows signs of life."""
        with self._response(job, method, path, body) as response:
            return self._parse(response.read())

    def events(self, job: Job, path: str) -> Generator[Any, None, None]:
        """Server-sent events. The caller knows the last one, so reading past the end fails."""
        with self._response(job, "GET", path, None) as response:
            for line in response:
                if line.startswith(b"data:") and line.endswith(b"\n"):
                    yield self._parse(line.removeprefix(b"data:"))
            raise ConnectionResetError("it stopped in mid-load")

    def not_a_daemon(self) -> DaemonError:
        return DaemonError(f"{self.name} is not a streamer daemon; check the URL")

    @contextmanager
    def _response(
        self, job: Job, method: str, path: str, body: object
    ) -> Iterator[http.client.HTTPResponse]:
        scheme, host, port = self._origin
        kind = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
        connection = kind(host, port, timeout=_CONNECT_SECONDS)
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        payload = None
        if body is not None:
            payload, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        try:
            connection.connect()
            sock = connection.sock
            # TLS has messages of its own, which end the quiet. Its proxy keeps the time instead.
            sock.settimeout(None if scheme == "https" and body else wire.ANSWER_SECONDS)
            with job.on_cancel(lambda: wire.interrupt(sock)):
                connection.request(method, self._prefix + path, payload, headers)
                while path != _HEALTH and wire.stays_quiet(sock):
                    self.call(job, "GET", _HEALTH)
                with connection.getresponse() as response:
                    if response.status >= 300:
                        raise self._failure(response.status, response.read())
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise UnreachableError(
                f"no daemon answers at {self.name} ({error}); start one with `streamer serve`"
            ) from None
        finally:
            connection.close()

    def _parse(self, text: bytes) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            raise self.not_a_daemon() from None

    def _failure(self, status: int, text: bytes) -> StreamerError:
        try:
            answer = json.loads(text)
            return error_for(answer["code"], answer["message"])
        except (ValueError, KeyError, TypeError):
            # A proxy says these of a daemon that is down.
            kind = UnreachableError if status in (502, 503, 504) else DaemonError
            return kind(f"{self.name} answered HTTP {status}, and not as a daemon would")
