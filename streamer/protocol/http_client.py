"""HTTP connections, on `http.client` because making an httpx client takes longer than an attach."""

import http.client
import os
import select
import socket
import ssl
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from typing import Self

from streamer.errors import OptionError, quote
from streamer.runtime.job import Job
from streamer.urls import origin_of, request_target, scheme_of

NETWORK_ERRORS = (OSError, http.client.HTTPException)


class DirectConnection(http.client.HTTPConnection):
    """A kept-alive connection to a daemon or a peer, opened on first use. Use it in a `with`.

    It never retries, and uses no proxy, which would see the token. Calls raise `NETWORK_ERRORS`,
    at once if `job` is cancelled. `address` replaces the DNS lookup, but not the name that TLS
    checks. `timeout` bounds each wait after connecting. `ca_file` is `STREAMER_CA_FILE` by default.
    """

    def __init__(
        self,
        job: Job | None,
        url: str,
        *,
        connect_timeout: float,
        timeout: float | None,
        address: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        self._socket_path = socket_in(url)
        url = "http://localhost" if self._socket_path else url
        self._ca_file = ca_file or os.environ.get("STREAMER_CA_FILE") or None
        self._origin = origin_of(url)
        super().__init__(self._origin.host, self._origin.port, timeout)
        self.default_port = self._origin.default_port
        self.prefix = request_target(url).partition("?")[0].rstrip("/")
        """The URL's own path, which goes before the path of each request."""
        self._job = job
        self._address = (address or self.host, self.port)
        self._connect_timeout = connect_timeout
        self._cleanups = ExitStack()

    def connect(self) -> None:
        if self._socket_path:
            self.sock = socket.socket(socket.AF_UNIX)
            self.sock.settimeout(self._connect_timeout)
            self.sock.connect(self._socket_path)
        else:
            self.sock = socket.create_connection(self._address, self._connect_timeout)
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._origin.scheme == "https":
            self.sock = self._tls_context().wrap_socket(self.sock, server_hostname=self.host)
        self.sock.settimeout(self.timeout)
        if self._job:
            self._cleanups.enter_context(self._job.on_cancel(partial(interrupt, self.sock)))

    def _tls_context(self) -> ssl.SSLContext:
        try:
            return tls_context(self._ca_file)
        except OSError as error:
            cause = f"the CA file {self._ca_file} cannot be read: {error.strerror}"
            raise ssl.SSLCertVerificationError(None, cause) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanups.close()
        self.close()


def socket_in(url: str) -> str | None:
    """The path in `unix:///PATH`, as it is written. `None` for another kind of URL."""
    if not url.lower().startswith("unix:"):
        return None
    path = url.partition("://")[2]
    if scheme_of(url) != "unix" or not path.startswith("/") or "\0" in path:
        raise OptionError(f"{quote(url)} names no socket; write unix:///absolute/path")
    return path


def is_ready(sock: socket.socket, event: int, seconds: float) -> bool:
    """Wait up to `seconds` for a `select.POLL*` event."""
    poll = select.poll()
    poll.register(sock, event)
    return bool(poll.poll(1000 * seconds))


def interrupt(sock: socket.socket) -> None:
    with suppress(OSError):
        # Not `SSLSocket.shutdown`, which drops the TLS state that another thread is using.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def tls_context(ca_bundle: str | None = None) -> ssl.SSLContext:
    """Cached until the certificates change, since parsing them takes longer than a small load."""
    defaults = ssl.get_default_verify_paths()
    paths = [ca_bundle] if ca_bundle else [defaults.cafile, defaults.capath]
    return _tls_context(ca_bundle, tuple((p, os.stat(p).st_ctime_ns) for p in paths if p))


@lru_cache(maxsize=4)
def _tls_context(ca_bundle: str | None, _change_times: object) -> ssl.SSLContext:
    if ca_bundle and os.path.isdir(ca_bundle):
        return ssl.create_default_context(capath=ca_bundle)
    return ssl.create_default_context(cafile=ca_bundle)
