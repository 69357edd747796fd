"""Objects read by ranged GETs, each pinned to the version that the first one saw."""

import hashlib
import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit, urlunsplit

from streamer.errors import SourceError
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Location, Reader, Source
from streamer.units import MiB
from streamer.urls import origin_of, redact, unsigned

from .endpoint import Endpoint, replaced
from .ranges import Part, RangeReader
from .retry import Attempts
from .stalls import TransientError, Watch
from .transport import Reply
from .validators import Validators, too_fresh, validators_of

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)")


class HttpLocation(Location):
    def __init__(self, job: Job, url: str) -> None:
        origin_of(url)
        self._job = job
        self._url = url
        self.name = redact(url)

    def open(self) -> Source:
        return HttpSource(Endpoint(self._job, self._url))

    def children(self) -> None:
        return None

    def child(self, path: str) -> Location:
        return self._at(
            f"{urlsplit(self._url).path.rstrip('/')}/{quote(path, errors='surrogateescape')}"
        )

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


class HttpSource(Source):
    remote = True

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.name = endpoint.name
        self._validators = Validators()
        self._landed: str | None = None
        """The URL that the first request ended at, if the validators mean something only there."""
        self._target = ""
        """What identifies that URL, if a redirect led to it."""
        if not Attempts(endpoint.job, self.name).run(self._probe):
            endpoint.job.sleep(1)  # Any later write then shows.
            Attempts(endpoint.job, self.name).run(self._probe)
        self.head = self.read(0, min(self.size, PROBE_BYTES))
        validator = self._validators.etag or self._validators.modified
        # Many servers derive their validators from a time in seconds; the first bytes back it up.
        facts = f"{endpoint.identity}\n{validator}\n{self.size}\n{self._target}"
        digest = hashlib.sha256(facts.encode(errors="replace") + self.head)
        self.version = digest.hexdigest() if validator else None

    def reader(self, offset: int, nbytes: int) -> Reader:
        return RangeReader(self.endpoint.job, self, self._request, offset, offset + nbytes)

    def _request(self, start: int, stop: int, watch: Watch) -> Part:
        headers = {"Range": f"bytes={start}-{stop - 1}", **self._validators.conditions}
        reply = self._ask_same_file(headers, watch)
        try:
            span = self._span(reply)
            self._require_same_version(reply, span)
        except BaseException:
            reply.close()
            raise
        return Part(reply, span.start, self.size if span.stop is None else span.stop)

    def _ask_same_file(self, headers: dict[str, str], watch: Watch) -> Reply:
        """A link such as `/latest` may move in mid-load, to a file whose validators are alike."""
        reply = self.endpoint.ask(headers, watch)
        if self._landed is None or _target_of(reply) == self._target:
            return reply
        if self._target and unsigned(reply.url) != self._target:
            reply.close()
            self.endpoint.landing = self._landed
            reply = self.endpoint.ask(headers, watch)
        if unsigned(reply.url) != unsigned(self._landed):
            reply.close()
            raise replaced(self.name, "it now redirects to another file")
        return reply

    def _probe(self, watch: Watch) -> bool:
        """Learn the file's size, first bytes and version. False if that version may not hold."""
        # A GET, because presigned URLs refuse HEAD.
        with self.endpoint.ask({"Range": f"bytes=0-{PROBE_BYTES - 1}"}, watch) as reply:
            self._measure(reply)
            if self.endpoint.immutable:
                return True
            self._validators = validators_of(reply.headers)
            if not self._validators.unique:
                self._landed, self._target = reply.url, _target_of(reply)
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
            self.size = len(self.head) + _count_rest(reply)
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
        if evidence := self._validators.change_in(reply.headers):
            raise replaced(self.name, evidence)


def _target_of(reply: Reply) -> str:
    return unsigned(reply.url) if reply.redirected else ""


def _count_rest(reply: Reply) -> int:
    scratch = memoryview(bytearray(MiB))
    return sum(iter(lambda: reply.receive([scratch]), 0))
