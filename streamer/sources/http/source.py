"""Objects read by ranged GETs, each pinned to the version that the first one saw."""

import hashlib
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple
from urllib.parse import quote, urlsplit, urlunsplit

from streamer.errors import IntegrityError, SourceError
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Location, Source
from streamer.units import MiB
from streamer.urls import origin_of, redact, unsigned

from .endpoint import Endpoint, RejectedError, replaced
from .retry import Receive, RemoteSource, retry
from .stalls import StallDetector, TransientError
from .transport import Reply

logger = logging.getLogger(__name__)

_CONTENT_RANGE = re.compile(r"(?:bytes[ =]*)?(\d{1,19})-(\d{1,19})(?:/(\d{1,19}|\*))?", re.I)
_TRUE_SIZE = re.compile(r"(?:bytes[ =]*)?\*/(\d{1,19})", re.I)
_COMPRESSED = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.I)
# The parameters of a link that say who may use it and until when, rather than what it leads to.
_CREDENTIAL = re.compile(r"[\w-]*(token|sig|signature|expires|expiry|exp|hmac|md5|auth)=", re.I)
# A digest, or Azure's clock. Other ETags, such as a time in seconds and a size, can fit two files.
_UNIQUE_ETAG = re.compile(r'"([0-9a-fA-F]{32,}(-[0-9]+)?|0x[0-9A-F]{15})"')
# A time in nanoseconds, which two files hardly share unless it is a whole second.
_PRECISE = re.compile(r"\b\d{10}(?!0{9})\d{9}\b")


class HttpLocation(Location):
    def __init__(self, job: Job, url: str) -> None:
        origin_of(url)
        self._job = job
        self._url = url
        self.name = redact(url)

    def open(self) -> Source:
        return HttpSource(Endpoint(self._job, self.name, self._url))

    def children(self) -> None:
        return None

    def child(self, path: str) -> Location:
        folder = urlsplit(self._url).path.rstrip("/")
        return self._at(f"{folder}/{quote(path, errors='surrogateescape')}")

    def parent(self) -> Location:
        return self._at(urlsplit(self._url).path.rstrip("/").rpartition("/")[0] + "/")

    def _at(self, path: str) -> Location:
        # The query stays, since a token for a whole folder travels in it.
        return HttpLocation(self._job, urlunsplit(urlsplit(self._url)._replace(path=path)))


class _Span(NamedTuple):
    """The part of the object that a reply carries. `None` is what it does not say."""

    start: int
    stop: int | None
    total: int | None


class HttpSource(RemoteSource):
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.job, self.name = endpoint.job, endpoint.name
        self._etag: str | None = None
        self._modified: str | None = None
        self._final_url: str | None = None
        """The URL that the first request ended at, if the validators are only valid for it."""
        self._target = ""
        """That URL without its signature, if a redirect led to it."""
        self._sends_range = self._sends_if_match = True
        self._longest_range = sys.maxsize
        self._bad_probes = 0
        # A caller pins the name of a file that it knows is never written again.
        if not retry(self.job, self.name, self._probe) and self.name not in self.job.pins:
            self.job.sleep(1)  # Wait out this second, so that a later write changes the validators.
            retry(self.job, self.name, self._probe)
        if self.sequential:
            logger.debug("%s: the server ignores Range, so it is read in one pass", self.name)
        self.head = self.read(0, min(self.size, PROBE_BYTES))
        validator = self._etag or self._modified
        # Many servers derive their validators from a time in seconds, so hash the first bytes too.
        identity = f"{endpoint.identity}\n{validator}\n{self.size}\n{self._target}"
        digest = hashlib.sha256(identity.encode(errors="replace") + self.head)
        self.version = digest.hexdigest() if validator else None
        self.weak_version = self._final_url is not None and not _PRECISE.search(self._etag or "")

    @contextmanager
    def request(
        self, start: int, stop: int, detector: StallDetector
    ) -> Iterator[tuple[Receive, int, int]]:
        with self._request_range(start, stop, detector) as reply:
            span = self._span(reply)
            self._require_same_version(reply, span)
            yield reply.receive, span.start, self.size if span.stop is None else span.stop

    def _request_range(self, start: int, stop: int, detector: StallDetector) -> Reply:
        """Ask for a range, or for as much of its start as the server gives at once."""
        while True:
            stop = min(stop, start + self._longest_range)
            reply = self._request_if_match(
                _range(start, stop) if self._sends_range else {}, detector
            )
            if reply.status != 416:
                return reply
            reply.close()
            if stop - start <= PROBE_BYTES or _true_size(reply) not in (None, self.size):
                raise replaced(self.name, f"it had {self.size} bytes and now has fewer")
            self._longest_range = max(PROBE_BYTES, (stop - start) // 2)

    def _request_if_match(self, headers: dict[str, str], detector: StallDetector) -> Reply:
        # A weak ETag never matches.
        if self._sends_if_match and self._etag and self._etag.startswith('"'):
            # Some servers fail an If-Match that is true. The reply's ETag shows a real change.
            with suppress(RejectedError, IntegrityError):
                return self._request_same_file(headers | {"If-Match": self._etag}, detector)
            self._sends_if_match = False
        return self._request_same_file(headers, detector)

    def _request_same_file(self, headers: dict[str, str], detector: StallDetector) -> Reply:
        """Read the file that was probed, even if a link such as `/latest` has moved since."""
        reply = self.endpoint.request(headers, detector)
        if self._final_url is None or reply.redirected_to == self._target:
            return reply
        # A token could also choose the file, so a new one is taken only with a validator to check.
        if (self._etag or self._modified) and _same_link(reply.redirected_to, self._target):
            return reply
        if self._target and unsigned(reply.url) != self._target:
            reply.close()
            self.endpoint.pinned_url = self._final_url
            reply = self.endpoint.request(headers, detector)
        if unsigned(reply.url) != unsigned(self._final_url):
            reply.close()
            raise replaced(self.name, "it now redirects to another file")
        return reply

    def _probe(self, detector: StallDetector) -> bool:
        """Learn the file's size, first bytes and version. False if the version is `too_fresh`."""
        with self._request_head(detector) as reply:
            self._measure(reply)
            if self.endpoint.immutable:
                return True
            self._etag, self._modified = reply.headers["ETag"], reply.headers["Last-Modified"]
            if not _UNIQUE_ETAG.fullmatch(self._etag or ""):
                self._final_url, self._target = reply.url, reply.redirected_to
            return not too_fresh(reply.headers)

    def _request_head(self, detector: StallDetector) -> Reply:
        """A reply with the file's first bytes and its size: a range if it can be, or else whole."""
        self._sends_range, self.sequential = False, True
        with suppress(RejectedError), ExitStack() as unused:
            # A GET, because presigned URLs refuse HEAD.
            reply = unused.enter_context(self.endpoint.request(_range(0, PROBE_BYTES), detector))
            size = _true_size(reply)
            if size and size < PROBE_BYTES:  # The server refuses a range that ends past the file.
                reply.close()
                reply = unused.enter_context(self.endpoint.request(_range(0, size), detector))
            if size == 0 or self._tells_size(reply):
                unused.pop_all()
                return reply
        return self.endpoint.request({}, detector)

    def _tells_size(self, reply: Reply) -> bool:
        """Whether the reply to the first range will do. Notes what the server makes of `Range`."""
        if reply.status == 416:
            return False
        try:
            span = self._span(reply)
            if span.start:
                raise TransientError(f"asked for byte 0, got byte {span.start}")
        except TransientError:
            self._bad_probes += 1
            if self._bad_probes == 1:  # One bad reply does not make a load give up ranges.
                raise
            return False
        if reply.status == 206 or span.stop != span.total:
            self._sends_range, self.sequential = True, False
            return span.total is not None
        # A body as long as the range may be that range, passed off as the whole file.
        self._sends_range = span.total != PROBE_BYTES
        return self._sends_range

    def _measure(self, reply: Reply) -> None:
        if _true_size(reply) == 0:
            self.size, self.head, self.sequential = 0, b"", False
            return
        span = self._span(reply)
        if span.start:
            raise TransientError(f"asked for byte 0, got byte {span.start}")
        self.head = reply.body(min(PROBE_BYTES, span.stop or PROBE_BYTES))
        if span.total is not None:
            self.size = span.total
        elif span.stop is None:
            scratch = memoryview(bytearray(MiB))
            self.size = len(self.head) + sum(iter(lambda: reply.receive([scratch]), 0))
        else:
            raise SourceError(f"{self.name} is served without its size; fix the server")
        if self.sequential and self.size <= PROBE_BYTES:
            self._sends_range = False  # Nothing shows that this server's 200s are not ranges.

    def _span(self, reply: Reply) -> _Span:
        if reply.status == 416:
            raise SourceError(f"{self.name} answered HTTP 416 for the whole file; fix the server")
        # Other values, such as the `aws-chunked` that S3 clients leave, are on plain bytes.
        if encoding := _COMPRESSED.search(reply.headers.get("Content-Encoding", "")):
            raise SourceError(
                f"{self.name} is served with the encoding {encoding[0]!r}; serve it uncompressed"
            )
        span = _content_range(reply)
        length = span.stop - span.start if span and span.stop is not None else None
        if reply.status == 206:
            if span and reply.length in (None, length):
                return span
            raise TransientError("a 206 without a Content-Range that fits its body")
        # Some servers give a range the status 200. Only its length tells it from the whole file.
        if span and reply.length == length:
            return span
        if span and reply.length is None and length != span.total:
            raise TransientError("a 200 that may be a range or the whole file")
        return _Span(0, reply.length, reply.length)

    def _require_same_version(self, reply: Reply, span: _Span) -> None:
        if span.total not in (None, self.size):
            raise replaced(self.name, f"it had {self.size} bytes and now has {span.total}")
        header, pinned = ("ETag", self._etag) if self._etag else ("Last-Modified", self._modified)
        seen = reply.headers[header]
        if pinned and _bare(seen or "") != _bare(pinned):
            raise replaced(self.name, f"its {header} was {pinned!r} and is now {seen!r}")


def _range(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


def _content_range(reply: Reply) -> _Span | None:
    match = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
    if match is None:
        return None
    start, stop = int(match[1]), int(match[2]) + 1
    if match[3] in (None, "*"):
        return _Span(start, stop, None)
    # Some servers repeat the end that was asked for, even if it is past the file's.
    return _Span(start, min(stop, int(match[3])), int(match[3]))


def _true_size(reply: Reply) -> int | None:
    """The size that a 416 gives."""
    match = _TRUE_SIZE.fullmatch(reply.headers.get("Content-Range", "").strip())
    return int(match[1]) if match and reply.status == 416 else None


def _bare(validator: str) -> str:
    return validator.strip().removeprefix("W/").strip('"')


def _same_link(first: str, second: str) -> bool:
    """Whether two targets of a redirect differ in nothing but their tokens and expiry times."""

    def lasting(url: str) -> list[str]:
        return [part for part in re.split("[?&]", url) if not _CREDENTIAL.match(part)]

    return lasting(first) == lasting(second)


def too_fresh(headers: Message) -> bool:
    """Whether the file could still be written again without a change to its validators.

    Last-Modified counts whole seconds, and so does an ETag made of it, as nginx's is.
    """
    written, etag = _seconds(headers["Last-Modified"]), headers["ETag"]
    if written is None or written != _seconds(headers["Date"]):
        return False
    return not etag or not {f"{written:x}", str(written)}.isdisjoint(re.findall(r"\w+", etag))


def _seconds(date: str | None) -> int | None:
    try:
        parts = parsedate_tz(date)
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None
