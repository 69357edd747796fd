"""A channel on S3. Conditional writes keep writers apart, and a lease shows that one is alive."""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple

from streamer.errors import ConflictError, NotFoundError, StreamerError
from streamer.formats.channel.head import HEAD, MAX_HEAD_BYTES
from streamer.formats.channel.patches import Buffer
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.units import MiB

from .. import s3
from .stores import LOCK, second_writer, write_all

RENEW_SECONDS = 1.0
LEASE_SECONDS = 6.0
_ONE_REQUEST_BYTES = 8 * MiB


class _Object(NamedTuple):
    text: bytes
    etag: str
    age: float
    """A lower bound, by the store's own clock."""


class BucketStore:
    def __init__(self, job: Job, root: str) -> None:
        self._root, self._pid = root, os.getpid()
        self._client = s3.open_client(job, root)
        self._brief = replace(job.config, retries=2, deadline=None)
        self._owner, self._count = secrets.token_hex(16).encode(), itertools.count()
        self._head_etag: str | None = None
        self._ended = threading.Event()
        try:
            self._lease_etag = self._wait_for_lease(job)
            self._renew(job)
        except BaseException:
            self._client.close()
            raise
        self._keeper = threading.Thread(target=self._keep, name="streamer-lease", daemon=True)
        self._keeper.start()

    def read_head(self, job: Job) -> bytes | None:
        if self._ended.is_set():
            raise second_writer(self._root)
        head = self._get(job, HEAD)
        self._head_etag = head.etag if head else None
        return head.text if head else None

    def replace_head(self, job: Job, text: bytes) -> None:
        if not self._has_lease(job):
            raise second_writer(self._root)
        self._swap(job, HEAD, self._head_etag, text, text)

    def put(self, job: Job, path: str, data: Sequence[Buffer]) -> None:
        if (size := sum(map(len, data))) <= _ONE_REQUEST_BYTES:
            self._put(job, path, b"".join(data))
        else:
            write_all(file := s3.Upload(job, self._client, f"{self._root}/{path}", size), data)
            file.publish()

    def remove_folder(self, job: Job, name: str) -> None:
        for child in locate(job, f"{self._root}/{name}/").children() or ():
            if child.endswith("/"):
                self.remove_folder(job, f"{name}/{child[:-1]}")
            else:
                self._call(job, "delete_object", f"{name}/{child}")

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._ended.set()
        if self._keeper is not threading.current_thread():
            self._keeper.join()
        with closing(self._client), closing(Job(self._brief)) as job, suppress(StreamerError):
            if self._has_lease(job):
                self._call(job, "delete_object", LOCK)

    def _has_lease(self, job: Job) -> bool:
        lease = self._get(job, LOCK)
        return lease is not None and lease.text.startswith(self._owner)

    def _wait_for_lease(self, job: Job) -> str | None:
        """The ETag of a lease that has run out, if there is one. Raises if its owner renews it."""
        first = lease = self._get(job, LOCK)
        ends = time.monotonic() + LEASE_SECONDS - (first.age if first else 0)
        while first and lease and time.monotonic() < ends:
            job.sleep(RENEW_SECONDS / 5)
            if (lease := self._get(job, LOCK)) and lease.etag != first.etag:
                raise second_writer(self._root)
        return lease.etag if lease else None

    def _keep(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with closing(Job(self._brief)) as job:
                try:
                    self._renew(job)
                except ConflictError:
                    self._ended.set()
                except StreamerError:
                    pass  # The store is down, and the next `publish` will say so.

    def _renew(self, job: Job) -> None:
        text = b"%s %d\n" % (self._owner, next(self._count))
        self._lease_etag = self._swap(job, LOCK, self._lease_etag, text, self._owner)

    def _swap(self, job: Job, path: str, etag: str | None, text: bytes, ours: bytes) -> str:
        """Replace the object if it has this ETag, and return its new one."""
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        with suppress(ConflictError, NotFoundError if etag else ConflictError):
            return self._put(job, path, text, CacheControl="no-store", **condition)
        # If a reply was lost, the request that was sent again finds our own write.
        if (found := self._get(job, path)) and found.text.startswith(ours):
            return found.etag
        raise second_writer(self._root)

    def _put(self, job: Job, path: str, text: bytes, **arguments: str) -> str:
        checksum = s3.checksum_for(self._root, text)
        return str(self._call(job, "put_object", path, Body=text, **checksum, **arguments)["ETag"])

    def _get(self, job: Job, path: str) -> _Object | None:
        with suppress(NotFoundError):
            return s3.call(job, partial(_fetch, self._client), f"{self._root}/{path}")
        return None

    def _call(self, job: Job, operation: str, path: str, **arguments: object) -> Any:
        return s3.call(job, getattr(self._client, operation), f"{self._root}/{path}", **arguments)


def _fetch(client: Any, **where: str) -> _Object:
    reply, age = client.get_object(**where), 0.0
    with suppress(LookupError, TypeError, ValueError):
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
        age = (now - reply["LastModified"]).total_seconds() - 1  # Both count whole seconds.
    with closing(reply["Body"]) as body:
        text = body.read() if reply["ContentLength"] <= MAX_HEAD_BYTES else b""
    return _Object(text, reply["ETag"], max(age, 0))
