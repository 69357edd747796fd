"""Publishing straight into a daemon. An open connection is the claim, and a version is one body."""

import json
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from http.client import HTTPResponse
from urllib.parse import quote

from streamer.errors import ConflictError
from streamer.formats.channel.manifest import encode_manifest
from streamer.formats.channel.patches import Buffer
from streamer.protocol.attach import ANSWER_SECONDS, stays_quiet
from streamer.protocol.daemon_api import DaemonApi
from streamer.protocol.http_client import NETWORK_ERRORS, DirectConnection
from streamer.runtime.job import Job

from .snapshot import Delta, Snapshot
from .stores import closed_on_fork
from .targets import Files, Target, header_for

_NOTICING_SECONDS = 1.0  # For the daemon to see that the last writer has gone.


class DaemonTarget(Target):
    def __init__(self, job: Job, api: DaemonApi, name: str) -> None:
        self._api, self._id = api, secrets.token_hex(8)
        self._path = f"/publish/{quote(name, safe='', errors='replace')}?writer={self._id}"
        self._held = closed_on_fork()
        self._files: dict[str, bytes] | None = None
        self._newest: int | None = self._claim(job)
        """`None` while it is not known whether a version that was sent has appeared."""

    def begin(self, job: Job) -> int:
        if self._newest is None:
            self._newest, self.last = self._claim(job), None
        return self._newest + 1

    def commit(self, job: Job, snapshot: Snapshot, delta: Delta | None, files: Files) -> None:
        if self._files is None:
            self._files = files()
        version, self._newest = self.begin(job), None
        try:
            self._send(job, version, snapshot, delta, self._files)
        except ConflictError:
            # The daemon has restarted, or no longer holds the base.
            if self._claim(job) >= version:
                raise
            self._send(job, version, snapshot, None, self._files)
        self._newest = version

    def close(self) -> None:
        self._held.close()

    def _send(
        self, job: Job, version: int, copy: Snapshot, delta: Delta | None, files: dict[str, bytes]
    ) -> None:
        base = version - 1 if delta else version
        delta = delta or Delta().add_whole(copy, copy.blocks.keys())
        header = header_for(self._id, version, copy, files)
        header = replace(header, start=base, full=base, parts=[delta.unsent_bytes])
        manifest = encode_manifest(header, delta.patches, copy.all_digests(), copy.layout)
        with ExitStack() as held:
            self._request(job, held, "PUT", [manifest, *files.values(), *delta.unsent])
        self.last = header

    def _claim(self, job: Job) -> int:
        """The newest version that the name has had."""
        ends = time.monotonic() + _NOTICING_SECONDS
        while time.monotonic() < ends:
            with suppress(ConflictError):
                return self._claim_once(job)
            job.sleep(0.05)
        return self._claim_once(job)

    def _claim_once(self, job: Job) -> int:
        self._held.close()
        with ExitStack() as held:
            reply = self._request(job, held, "POST", [b"{}"])
            try:
                version = int(json.loads(reply.readline(1024).removeprefix(b"data:"))["version"])
            except (ValueError, LookupError, TypeError, *NETWORK_ERRORS):
                raise self._api.not_a_daemon() from None
            self._held.enter_context(held.pop_all())
        return version

    def _request(
        self, job: Job, held: ExitStack, method: str, body: Sequence[Buffer]
    ) -> HTTPResponse:
        """The connection stays open until `held` is closed. A claim's outlives the job."""
        api, is_claim = self._api, method == "POST"
        kind = "application/json" if is_claim else "application/octet-stream"
        headers = {"Content-Type": kind, "Content-Length": str(sum(map(len, body)))}
        headers |= {"Authorization": f"Bearer {api.token}"} if api.token else {}
        timeout = ANSWER_SECONDS if is_claim else None
        daemon = DirectConnection(
            None if is_claim else job, api._url, connect_timeout=ANSWER_SECONDS, timeout=timeout
        )
        try:
            held.enter_context(daemon).connect()
            daemon.sock.settimeout(job.config.timeout)
            with suppress(BrokenPipeError, ConnectionResetError):  # It may have refused already.
                daemon.request(method, daemon.prefix + self._path, body, headers)
            daemon.sock.settimeout(timeout)
            while stays_quiet(daemon.sock):
                api.call(job, "GET", "/healthz")
            reply = held.enter_context(daemon.getresponse())
            if reply.status >= 300:
                raise api._map_error(reply.status, reply.read())
        except NETWORK_ERRORS as error:
            job.raise_if_cancelled()
            raise api.unreachable(error) from None
        return reply
