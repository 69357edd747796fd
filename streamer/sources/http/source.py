"""Objects read by ranged GETs, each pinned to the version that the first one saw."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple
from urllib.parse import quote, urlsplit, urlunsplit

from streamer.errors import SourceError
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Location, Source
from streamer.units import MiB
from streamer.urls import origin_of, redact, unsigned

from .endpoint import Endpoint, replaced
from .retry import Receive, RemoteSource, retry
from .stalls import StallDetector, TransientError
from .transport import Reply

logger = logging.getLogger(__name__)

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)")
# A digest, or Azure's clock. Other ETags, such as a time in seconds and a size, can fit two files.
_UNIQUE_ETAG = re.compile(r'"([0-9a-fA-F]{32,}(-[0-9]+)?|0x[0-9A-F]{15})"')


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
        if not retry(self.job, self.name, self._probe):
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
        self.weak_version = self._final_url is not None

    @contextmanager
    def request(
        self, start: int, stop: int, detector: StallDetector
    ) -> Iterator[tuple[Receive, int, int]]:
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        if self._etag and self._etag.startswith('"'):  # A weak ETag never matches.
            headers["If-Match"] = self._etag
        with self._request_same_file(headers, detector) as reply:
            span = self._span(reply)
            self._require_same_version(reply, span)
            yield reply.receive, span.start, self.size if span.stop is None else span.stop

    def _request_same_file(self, headers: dict[str, str], detector: StallDetector) -> Reply:
        """Read the file that was probed, even if a link such as `/latest` has moved since."""
        reply = self.endpoint.request(headers, detector)
        if self._final_url is None or reply.redirected_to == self._target:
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
        # A GET, because presigned URLs refuse HEAD.
        with self.endpoint.request({"Range": f"bytes=0-{PROBE_BYTES - 1}"}, detector) as reply:
            self._measure(reply)
            if self.endpoint.immutable:
                return True
            self._etag, self._modified = reply.headers["ETag"], reply.headers["Last-Modified"]
            if not _UNIQUE_ETAG.fullmatch(self._etag or ""):
                self._final_url, self._target = reply.url, reply.redirected_to
            return not too_fresh(reply.headers)

    def _measure(self, reply: Reply) -> None:
        if reply.status == 416:
            self.size, self.head = 0, b""
            return
        span = self._span(reply)
        if span.start:
            raise TransientError(f"asked for byte 0, got byte {span.start}")
        self.sequential = reply.status == 200
        self.head = reply.body(min(PROBE_BYTES, span.stop or PROBE_BYTES))
        if span.total is not None:
            self.size = span.total
        elif self.sequential:
            scratch = memoryview(bytearray(MiB))
            self.size = len(self.head) + sum(iter(lambda: reply.receive([scratch]), 0))
        else:
            raise SourceError(f"{self.name} is served without its size; fix the server")

    def _span(self, reply: Reply) -> _Span:
        if reply.status == 416:
            raise replaced(self.name, f"it had {self.size} bytes and now has fewer")
        encoding = reply.headers.get("Content-Encoding", "identity")
        # S3 clients leave `aws-chunked` on objects that are stored plain.
        if encoding.lower() not in ("", "identity", "aws-chunked"):
            raise SourceError(
                f"{self.name} is served with the encoding {encoding!r}; serve it uncompressed"
            )
        if reply.status == 200:
            return _Span(0, reply.length, reply.length)
        match = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
        if match is None:
            raise TransientError("a 206 without a valid Content-Range")
        start, stop = int(match[1]), int(match[2]) + 1
        if reply.length not in (None, stop - start):
            raise TransientError(f"a range of {stop - start} bytes in a body of {reply.length}")
        return _Span(start, stop, None if match[3] == "*" else int(match[3]))

    def _require_same_version(self, reply: Reply, span: _Span) -> None:
        if span.total not in (None, self.size):
            raise replaced(self.name, f"it had {self.size} bytes and now has {span.total}")
        header, pinned = ("ETag", self._etag) if self._etag else ("Last-Modified", self._modified)
        seen = reply.headers[header]
        if pinned and (seen or "").removeprefix("W/") != pinned.removeprefix("W/"):
            raise replaced(self.name, f"its {header} was {pinned!r} and is now {seen!r}")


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
