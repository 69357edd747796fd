"""The attach protocol, spoken over a Unix socket.

A frame is an 8-byte little-endian length and that much JSON. The client sends one frame. The
daemon answers with an error frame, or with a manifest frame that carries the segment's descriptor
and then a frame of table rows. The connection then stays open as the client's lease.

A client that asks to be `early` may get a model that is still loading. See `arrivals`.
"""

import json
import os
import select
import socket
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass

from streamer.errors import DaemonError, UnreachableError, error_for
from streamer.runtime.job import Job
from streamer.stats import known_fields

from .http_client import interrupt, is_ready

PROTOCOL = 1
LENGTH_BYTES = 8
QUIET_SECONDS = 5.0
"""A load may take any time, so after this much silence a client asks whether the daemon lives."""
ANSWER_SECONDS = 10.0
"""A daemon that takes longer over what it can answer at once is unreachable."""
_LONGEST_FRAME = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Manifest:
    protocol: int = PROTOCOL
    id: str
    device: str
    """What the model was loaded for: `cpu` or `cuda:N`, in the daemon's numbering."""
    tier: str
    """What the descriptor is: `host` for a file, `gpu` for a CUDA allocation."""
    size: int
    gpu_uuid: str | None = None
    loading: bool = False
    """Only the ranges that later frames announce may be used."""


class Lease(socket.socket):
    """The open connection. The daemon counts the client as attached until this is dropped."""

    def __del__(self) -> None:
        self.close()  # Dropping it is the normal way to detach, so give no `ResourceWarning`.


class Grant:
    """A model as the daemon hands it over."""

    def __init__(self, manifest: Manifest, table: bytes, fd: int, lease: Lease) -> None:
        self.manifest = manifest
        self.table = table
        self.fd = fd
        self.lease = lease
        self._close = weakref.finalize(self, os.close, fd)

    def close_descriptor(self) -> None:
        """Dropping the grant does this too. Holding this bound method keeps the grant."""
        self._close()

    def report(self, **receipt: int) -> None:
        """Tell `streamer run` what was read. A daemon ignores it."""
        with suppress(OSError):
            self.lease.send(frame(json.dumps(receipt).encode()), socket.MSG_NOSIGNAL)

    @contextmanager
    def ended_on_failure(self) -> Iterator[None]:
        """Detach on an error, whose traceback would otherwise keep the lease alive."""
        try:
            yield
        except BaseException:
            self.close_descriptor()
            self.lease.close()
            raise


def frame(body: bytes) -> bytes:
    return len(body).to_bytes(LENGTH_BYTES, "little") + body


def manifest_frame(manifest: Manifest) -> bytes:
    return frame(json.dumps(asdict(manifest)).encode())


def error_frame(code: str, message: str) -> bytes:
    return frame(json.dumps({"protocol": PROTOCOL, "code": code, "message": message}).encode())


def request_grant(job: Job, path: str, **request: object) -> Grant:
    """Blocks while the model is still loading, for as long as the daemon shows signs of life."""
    fds: list[int] = []
    try:
        with _asking(job, path, **request) as lease:
            while stays_quiet(lease):
                # No model has the empty name, so a daemon that lives refuses it at once.
                with _asking(job, path, name="") as probe, probe:
                    probe.recv(1)
            manifest = _parse_manifest(receive_frame(lease, fds))
            table = receive_frame(lease, fds)
            if len(fds) != 1:
                raise DaemonError("the model's descriptor did not arrive; raise `ulimit -n`")
            return Grant(manifest, table, fds.pop(), lease)
    except OSError as error:
        raise UnreachableError(
            f"cannot attach through {path}: {error.strerror or error}; check that the daemon runs "
            "and that this process can reach its socket, or pass Client(socket=...)"
        ) from None
    finally:
        for fd in fds:
            os.close(fd)


def stays_quiet(connection: socket.socket) -> bool:
    return not is_ready(connection, select.POLLIN, QUIET_SECONDS)


@contextmanager
def _asking(job: Job, path: str, **request: object) -> Iterator[Lease]:
    """Connect and send a request. The connection stays open unless the body fails."""
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(Lease(socket.AF_UNIX))
        with job.on_cancel(lambda: interrupt(connection)):
            connection.settimeout(ANSWER_SECONDS)
            connection.connect(path)
            connection.sendall(frame(json.dumps({"protocol": PROTOCOL, **request}).encode()))
            yield connection
        on_failure.pop_all()


def _parse_manifest(body: bytes) -> Manifest:
    try:
        reply = json.loads(body)
        if "code" in reply:
            raise error_for(reply["code"], reply["message"])
        if reply["protocol"] == PROTOCOL:
            return Manifest(**known_fields(Manifest, reply))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        pass
    raise DaemonError(f"the socket does not speak attach protocol {PROTOCOL}; check its path")


def receive_frame(connection: socket.socket, fds: list[int]) -> bytes:
    length = int.from_bytes(_receive(connection, LENGTH_BYTES, fds), "little")
    if length > _LONGEST_FRAME:
        raise DaemonError("the socket does not speak the attach protocol; check its path")
    return _receive(connection, length, fds)


def _receive(connection: socket.socket, nbytes: int, fds: list[int]) -> bytes:
    pieces = []
    while nbytes:
        piece, arrived, _, _ = socket.recv_fds(connection, min(nbytes, 1 << 20), 1)
        for fd in arrived:
            os.set_inheritable(fd, False)
        fds += arrived
        if not piece:
            raise ConnectionResetError("the daemon closed the connection")
        pieces.append(piece)
        nbytes -= len(piece)
    return b"".join(pieces)
