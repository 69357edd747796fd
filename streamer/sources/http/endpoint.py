"""Requesting one object: credentials, redirects and what each status means."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from urllib.parse import urljoin

from streamer.errors import DeniedError, IntegrityError, NotFoundError, OptionError, SourceError
from streamer.runtime.job import Job
from streamer.urls import basic_credentials, origin_of, redact, unsigned

from .retry import retry_after
from .stalls import StallDetector, TransientError
from .transport import ConnectionPool, Reply

logger = logging.getLogger(__name__)

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)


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
    pinned_url: str | None = None
    """Requested instead of `url` once that has begun to redirect to another file."""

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

    def is_final(self, reply: Reply) -> bool:
        return reply.status in (200, 206, 416)

    def map_error(self, reply: Reply) -> Exception:
        """The error to raise for an unsuccessful reply."""
        return map_status(self.name, reply)

    def request(self, headers: Mapping[str, str], detector: StallDetector) -> Reply:
        """Make one attempt, following any redirects."""
        url, credentials = self.address()
        home, url = origin_of(url), self.pinned_url or url
        for hops in range(_MOST_REDIRECTS):
            self.job.guard.check_url(url, self.name)
            origin = origin_of(url)
            make_pool = partial(ConnectionPool, self.job, origin, self.ca_bundle)
            pool = self.job.shared((origin, self.ca_bundle), make_pool)
            own = credentials if origin == home else {}
            reply = pool.request(self.method, url, {**headers, **own}, detector)
            if self.is_final(reply):
                reply.redirected_to = unsigned(url) if hops else ""
                return reply
            with reply:
                target = self.redirect(reply)
                if target is None:
                    raise self.map_error(reply)
            url = self.follow(url, target)
            self.job.guard.check_redirect(url, self.name)
            if not detector.ranged:  # Once for a file, and not again for each of its ranges.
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
        return TransientError(status, retry_after(reply.headers["Retry-After"]))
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
    return SourceError(f"{name} answered {status}; check the URL and the server")


def replaced(name: str, evidence: str) -> IntegrityError:
    message = f"{name} was replaced during the load ({evidence}); load it again"
    return IntegrityError(message, source=name)
