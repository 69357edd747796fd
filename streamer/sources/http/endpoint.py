"""Requesting one object: credentials, redirects and what each status means."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urljoin

from streamer.errors import DeniedError, IntegrityError, NotFoundError, OptionError, SourceError
from streamer.runtime.job import Job
from streamer.urls import Origin, basic_credentials, origin_of, redact, unsigned

from .retry import retry_after
from .stalls import StallDetector, StalledError, TransientError
from .transport import ConnectionPool, Reply

logger = logging.getLogger(__name__)

_MOST_REDIRECTS = 10
_REDIRECTS = (300, 301, 302, 303, 307, 308)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)
_THROTTLING = (429, 503)
_MOST_TARGET_FAILURES = 3


class RejectedError(SourceError):
    """The server does not take the request as it is, but may take one with fewer headers."""


@dataclass(repr=False)
class _Shortcut:
    """Where `start` redirected to. Later requests go straight there."""

    start: str
    target: str
    hops: int
    failures: int = 0


@dataclass(repr=False)  # Its URLs may hold secrets.
class Endpoint:
    """A plain URL. Stores that sign requests, or explain their errors, subclass this."""

    method = "GET"
    immutable = False
    """The URL itself pins the version, so validators, which vary among mirrors, are ignored."""
    job: Job
    name: str
    url: str
    ca_bundle: str | None = None
    body: bytes | None = field(default=None, init=False)
    """Like credentials, it follows no redirect to another server."""
    pinned_url: str | None = None
    """Requested instead of `url` once that has begun to redirect to another file."""
    _shortcut: _Shortcut | None = field(default=None, init=False)
    _takes_shortcuts: bool = field(default=True, init=False)
    _following: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def identity(self) -> str:
        """The same for every URL of this object, and for no other object."""
        return unsigned(self.url)

    def address(self) -> tuple[str, Mapping[str, str]]:
        """The URL and the credentials for the next attempt."""
        credentials = basic_credentials(self.url)
        return self.url, {"Authorization": credentials} if credentials else {}

    def redirect(self, reply: Reply) -> str | None:
        return reply.headers["Location"] if reply.status in _REDIRECTS else None

    def may_use_proxy(self, origin: Origin) -> bool:
        return True

    def is_final(self, reply: Reply) -> bool:
        return reply.status in (200, 203, 206, 416)

    def map_error(self, reply: Reply) -> Exception:
        """The error to raise for an unsuccessful reply."""
        return map_status(self.name, reply)

    def request(self, headers: Mapping[str, str], detector: StallDetector) -> Reply:
        """Make one attempt. Redirects are followed once, and again when their target expires."""
        url, credentials = self.address()
        home, url = origin_of(url), self.pinned_url or url

        def send(to: str, *, ranged: bool = True) -> Reply:
            self.job.guard.check_url(to, self.name)
            origin = origin_of(to)
            way = origin, self.ca_bundle, self.may_use_proxy(origin)
            pool = self.job.shared(way, partial(ConnectionPool, self.job, *way))
            fields = {name: value for name, value in headers.items() if ranged or name != "Range"}
            own, body = (credentials, self.body) if origin == home else ({}, None)
            return pool.request(self.method, to, {**fields, **own}, detector, body)

        for _ in range(2):  # Once more, if another request has renewed the target meanwhile.
            known = self._shortcut
            if known is None or known.start != url or not self._takes_shortcuts:
                break
            if reply := self._take_shortcut(known, send):
                return reply
            with self._following:
                if self._shortcut is known:
                    # Ask for no range on the way, or the Hub signs the target for only that range.
                    with suppress(DeniedError, RejectedError):
                        return self._follow_redirects(url, send, unranged_hops=known.hops)
                    self._takes_shortcuts = False
        return self._follow_redirects(url, send)

    def _take_shortcut(self, known: _Shortcut, send: Callable[[str], Reply]) -> Reply | None:
        """The target's reply. `None` if it has expired, or keeps failing."""
        if known.failures >= _MOST_TARGET_FAILURES:
            return None
        try:
            reply = send(known.target)
            if self.is_final(reply):
                reply.redirected_to, known.failures = unsigned(known.target), 0
                return reply
            with reply:
                if reply.status in (412, *TRANSIENT_STATUSES):
                    raise self.map_error(reply)
        except TransientError as error:
            known.failures += not (error.throttled or isinstance(error, StalledError))
            raise
        return None

    def _follow_redirects(
        self, start: str, send: Callable[..., Reply], unranged_hops: int = 0
    ) -> Reply:
        url = start
        for hops in range(_MOST_REDIRECTS):
            reply = send(url, ranged=hops >= unranged_hops)
            if hops < unranged_hops and self.is_final(reply):  # The way has become shorter.
                reply.close()
                reply = send(url)
            if self.is_final(reply):
                reply.redirected_to = unsigned(url) if hops else ""
                self._shortcut = _Shortcut(start, url, hops) if hops else None
                return reply
            with reply:
                target = self.redirect(reply)
                if target is None:
                    raise self.map_error(reply)
            url = self.follow(url, target)
            self.job.guard.check_redirect(url, self.name)
            if self._takes_shortcuts:  # Otherwise it would be logged for each range.
                logger.debug("%s: HTTP %d redirects to %s", self.name, reply.status, redact(url))
        raise SourceError(f"{self.name} redirects {_MOST_REDIRECTS} times; check the server")

    def follow(self, url: str, target: str) -> str:
        try:
            # `http.client` decodes headers as Latin-1, but servers send UTF-8.
            target = urljoin(url, target.encode("latin-1").decode(errors="replace"))
            secure = origin_of(target).scheme == "https"
        except (OptionError, ValueError):
            raise SourceError(f"{self.name} redirects to something other than HTTP") from None
        if origin_of(url).scheme == "https" and not secure:
            raise SourceError(f"{self.name} redirects from HTTPS to plain HTTP; fix the server")
        return target


def map_status(name: str, reply: Reply, detail: str = "") -> Exception:
    status = f"HTTP {reply.status}" + (f" {detail}" if detail else "")
    if reply.status in TRANSIENT_STATUSES:
        after = retry_after(reply.headers["Retry-After"])
        return TransientError(status, after, throttled=reply.status in _THROTTLING)
    if reply.status in (404, 410):
        return NotFoundError(f"{name} does not exist ({status}); check the URL")
    if reply.status in (401, 403):
        return DeniedError(
            f"access to {name} was denied ({status}); check the credentials, and that a signed "
            "URL has not expired"
        )
    if reply.status == 407:
        return DeniedError(f"the proxy refused {name} ({status}); check http_proxy's credentials")
    if reply.status == 412:
        return replaced(name, status)
    kind = RejectedError if reply.status in (400, 405, 406, 501) else SourceError
    return kind(f"{name} answered {status}; check the URL and the server")


def replaced(name: str, evidence: str) -> IntegrityError:
    message = f"{name} was replaced during the load ({evidence}); load it again"
    return IntegrityError(message, source=name)
