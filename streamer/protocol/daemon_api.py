"""HTTP calls to the daemon."""

import http.client
import json
import os
import re
import ssl
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from streamer.errors import DaemonError, OptionError, StreamerError, UnreachableError, error_for
from streamer.runtime.job import Job
from streamer.urls import origin_of, redact

from . import attach as wire
from .http_client import NETWORK_ERRORS, DirectConnection, socket_in

DEFAULT_URL = "http://127.0.0.1:8470"
SHORTEST_TOKEN = 16
"""For any but a lone token of the daemon's own, which has never had to be long."""
Token = str | os.PathLike[str]
"""A token, or as a `Path` the file that holds it."""

_LONGEST_TOKEN_FILE = 1 << 16
_CONNECT_SECONDS = 5.0
_HEALTH = "/healthz"
MODEL_ID = "Streamer-Model-Id"
"""The header that says whose files a reply holds."""


class NoRouteError(DaemonError):
    """The daemon is older than the request."""


def read_token(path: str | os.PathLike[str] | None) -> str | None:
    """The one that is sent."""
    return read_tokens(path)[0] if path else None


def read_tokens(path: str | os.PathLike[str]) -> list[str]:
    """One to a line. A daemon accepts them all, so that a token can be changed without a gap."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LONGEST_TOKEN_FILE + 1)
    except OSError as error:
        raise OptionError(f"the token file {path} cannot be read: {error.strerror}") from None
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if len(lines) > 1 and any(line.startswith("#") for line in lines):
        raise OptionError(f"the token file {path} has a line that starts with #; remove comments")
    # A short line among others is more likely a stray word than a token.
    if len(text) > _LONGEST_TOKEN_FILE or any(len(it) < SHORTEST_TOKEN for it in lines):
        lines = []
    return [_as_token(it, f"the token in {path}") for it in lines or [text]]


def _as_token(text: object, subject: str) -> str:
    if not isinstance(text, str) or not re.fullmatch(r"[!-~]{1,4096}", text.strip()):
        raise OptionError(f"{subject} must be one word of ASCII, as `openssl rand -hex 32` makes")
    return text.strip()


class DaemonApi:
    """The JSON API of the daemon at `url`. Calls block."""

    def __init__(self, url: str | None, token: Token | None) -> None:
        url = url or os.environ.get("STREAMER_URL") or DEFAULT_URL
        self.name = redact(url)
        self._token_file: str | None = None
        if token and not isinstance(token, os.PathLike):
            self._token: str | None = _as_token(token, "token")
        else:
            path = token or os.environ.get("STREAMER_TOKEN_FILE")
            self._token = read_token(path)
            if path and os.path.isfile(path):  # A pipe can be read only once.
                self._token_file = os.path.abspath(path)
        self._url = url
        self.socket = socket_in(url)
        self._uses_tls = not self.socket and origin_of(url).scheme == "https"

    @property
    def token(self) -> str | None:
        """Its file is read each time. While that is being replaced, the last token is used."""
        if self._token_file:
            with suppress(OptionError):
                self._token = read_token(self._token_file)
        return self._token

    @token.setter
    def token(self, token: str | None) -> None:
        self._token, self._token_file = token, None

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

    def unreachable(self, error: Exception) -> UnreachableError:
        if isinstance(error, ssl.SSLCertVerificationError):
            return UnreachableError(
                f"the certificate of {self.name} is not trusted ({error.strerror}); set "
                "STREAMER_CA_FILE to its CA, and use a host name that it lists"
            )
        fix = "start one with `streamer serve`"
        if isinstance(error, ssl.SSLError):
            fix = "if it has no --tls-cert, use http://"
        elif isinstance(error, ConnectionResetError) and not (self._uses_tls or self.socket):
            fix += ", or use https:// if it has --tls-cert"
        return UnreachableError(f"no daemon answers at {self.name} ({error}); {fix}")

    @contextmanager
    def _response(
        self, job: Job, method: str, path: str, body: object
    ) -> Iterator[http.client.HTTPResponse]:
        # A TLS proxy's session tickets make `stays_quiet` return early, so leave a load to that
        # proxy's own timeout. A daemon sends none.
        timeout = None if self._uses_tls and body else wire.ANSWER_SECONDS
        daemon = DirectConnection(job, self._url, connect_timeout=_CONNECT_SECONDS, timeout=timeout)
        headers = {"Authorization": f"Bearer {token}"} if (token := self.token) else {}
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
            raise self.unreachable(error) from None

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
