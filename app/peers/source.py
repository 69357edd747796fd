"""Asking one peer about one model, and reading its copy as a source.

It does not use the library's HTTP transport, which would send the token through a proxy, and would
retry where another peer or the origin is the better choice.
"""

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from http.client import HTTPResponse

from pydantic import TypeAdapter

from streamer.errors import SourceError
from streamer.formats.safetensors import checksums
from streamer.protocol.http_client import NETWORK_ERRORS, DirectConnection, interrupt
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Reader, Source, map_errors
from streamer.units import MiB

from . import AGE, CHECKSUM, PEER, ROUTE, SHARING_ROUTE, Call
from .members import Peer
from .schedule import Status

_CONNECT_SECONDS, _SILENT_SECONDS = 2, 5
_BYTES_PER_TIMEOUT = 16 * MiB
_STATUS = TypeAdapter(Status)


class DeclinedError(SourceError):
    """The peer works, but is busy, or does not have that range now."""


class Link:
    """Kept-alive connections to one peer. Its methods block, and raise `SourceError`."""

    def __init__(
        self,
        peer: Peer,
        model_id: str,
        etag: str,
        token: Callable[[], str | None],
        ca_file: str | None = None,
    ) -> None:
        self.peer, self.model_id, self.etag, self._token = peer, model_id, etag, token
        self._ca_file = ca_file
        self._idle: list[DirectConnection] = []
        self._route = SHARING_ROUTE
        self._lineage = secrets.token_hex(8)  # For a peer that speaks only `v1`, and gives none.

    def ask(self, job: Job, call: Call) -> Status:
        if self._route == SHARING_ROUTE:
            with self.request(job, call, None) as reply:
                reply.read(PROBE_BYTES)
                if reply.status != 404:
                    return self.status_in(reply)
            self._route = ROUTE
        with self.request(job, call, range(1)) as reply:
            reply.read(PROBE_BYTES)
            status = self.status_in(reply)
            # It cannot say when it read its bytes, so of a weak version they are never joined.
            return (
                status._replace(have=0) if call.weak and call.lineage != self._lineage else status
            )

    def status_in(self, reply: HTTPResponse) -> Status:
        if reply.status in (401, 403):
            raise SourceError("it refused the token; give every peer the same one")
        if self._route == ROUTE and reply.status == 206:
            return Status(str(self.peer), "ready", have=-1, lineage=self._lineage)
        if self._route == ROUTE and reply.status in (404, 409, 412):
            return Status(str(self.peer))
        with suppress(ValueError, AttributeError):
            fields = json.loads(reply.headers.get(PEER, "")).items()
            return _STATUS.validate_python({k: it for k, it in fields if k in Status._fields})
        raise SourceError(f"it answered HTTP {reply.status}, and not as a peer")

    @contextmanager
    def request(self, job: Job, call: Call, span: range | None) -> Iterator[HTTPResponse]:
        """The connection is kept if the body reads the reply to its end."""
        headers = {"If-Match": self.etag, PEER: call.model_dump_json()}
        if span is not None:
            headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", CHECKSUM: "?1"}
        if token := self._token():
            headers["Authorization"] = f"Bearer {token}"
        path = self._route.format(model_id=self.model_id)
        with map_errors(_map_error, *NETWORK_ERRORS), ExitStack() as on_failure:
            http, is_new = self._connection()
            on_failure.callback(http.close)
            with job.on_cancel(lambda: interrupt(http.sock) if http.sock else None):
                for is_last in (is_new, True):
                    try:
                        http.request("GET", http.prefix + path, headers=headers)
                        job.raise_if_cancelled()
                        reply = http.getresponse()
                        break
                    except OSError as error:  # The peer may have closed it while it was idle.
                        job.raise_if_cancelled()
                        if is_last or isinstance(error, TimeoutError):
                            raise
                        http.close()
                with reply:
                    yield reply
            if reply.length == 0:
                on_failure.pop_all()
                self._idle.append(http)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connection(self) -> tuple[DirectConnection, bool]:
        with suppress(IndexError):
            return self._idle.pop(), False
        url, address, _ = self.peer
        timeouts = {"connect_timeout": _CONNECT_SECONDS, "timeout": _SILENT_SECONDS}
        return DirectConnection(None, url, address=address, ca_file=self._ca_file, **timeouts), True


class PeerSource(Source):
    """A peer's segment. The last `fill` of each range checks it against the peer's checksum."""

    remote = True

    def __init__(self, job: Job, link: Link, call: Call, size: int) -> None:
        self.name, self.size, self.version = f"the peer {link.peer}", size, link.etag
        self.job, self.link, self.call = job, link, call
        self.status: Status | None = None
        self.checksum, self.age = "", math.inf
        """These three are of the latest reply."""

    @cached_property
    def head(self) -> bytes:  # type: ignore[override]
        """Fetched on first use, since copying a segment does not need it."""
        with self.reader(0, nbytes := min(self.size, PROBE_BYTES)) as reader:
            reader.fill([head := memoryview(bytearray(nbytes))])
        return bytes(head)

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _PeerReader(self, range(offset, offset + nbytes))


class _PeerReader(Reader):
    def __init__(self, source: PeerSource, span: range) -> None:
        self._job, self._span, self._hasher = source.job, span, checksums.hasher()
        self._seconds = source.job.config.timeout * max(1, len(span) / _BYTES_PER_TIMEOUT)
        self._deadline = time.monotonic() + self._seconds
        with ExitStack() as held:
            self._reply = reply = held.enter_context(
                source.link.request(source.job, source.call, span)
            )
            source.status = source.link.status_in(reply)
            if reply.status != 206:
                reply.read(PROBE_BYTES)
            else:
                _require_range(reply, span, source.link.etag)
                source.checksum = reply.headers.get(CHECKSUM, "")
                with suppress(ValueError):
                    source.age = float(reply.headers.get(AGE, ""))
                self._held = held.pop_all()
                return
        raise DeclinedError(f"{source.name} cannot send the bytes at {span.start} now")

    def fill(self, buffers: Sequence[memoryview]) -> None:
        reply = self._reply
        with map_errors(_map_error, *NETWORK_ERRORS):
            for buffer in buffers:
                while buffer:
                    assert reply.length is not None
                    if not (count := reply.fp.readinto1(buffer)):
                        raise SourceError(f"it hung up with {reply.length} bytes still due")
                    if time.monotonic() > self._deadline:
                        raise SourceError(f"it took over {self._seconds:g} s for one range")
                    self._hasher.update(buffer[:count])
                    buffer, reply.length = buffer[count:], reply.length - count
                    self._job.meter.received(count)
        if not reply.length and self._hasher.digest().hex() != reply.headers[CHECKSUM]:
            raise SourceError(f"its bytes at {self._span.start} are damaged")

    def close(self) -> None:
        self._held.close()


def _require_range(reply: HTTPResponse, span: range, etag: str) -> None:
    ranged = reply.headers.get("Content-Range", "").startswith(f"bytes {span[0]}-{span[-1]}/")
    if not ranged or (reply.headers["ETag"], reply.length) != (etag, len(span)):
        raise SourceError("it answered, but not with that range of that model")


def _map_error(error: Exception) -> SourceError:
    is_os = isinstance(error, OSError)
    return SourceError(str(error) if is_os else f"broken HTTP ({type(error).__name__})")
