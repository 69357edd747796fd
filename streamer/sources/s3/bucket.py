"""What one load knows of a bucket: its region, its address and the credentials for it."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import botocore.session
from botocore.auth import AUTH_TYPE_MAPS
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import BotoCoreError, ClientError
from botocore.utils import parse_timestamp

from streamer.errors import SourceError
from streamer.runtime.job import Job
from streamer.sources.base import map_errors
from streamer.sources.http.stalls import interruptibly

from .protocol import Address, find_address
from .settings import Settings

_ERRORS = (BotoCoreError, ClientError, OSError, ValueError, RuntimeError)
_SESSION_MARGIN = 45  # Seconds before its end at which a session is replaced.


class Bucket:
    def __init__(self, job: Job, name: str) -> None:
        self.name = name
        self._job = job
        self._lock = threading.Lock()
        self._addresses: dict[str, Address] = {}
        self._session_lock = threading.Lock()
        self._session: Any = None
        self._session_ends = 0.0
        self._signed = lru_cache(_signed)
        with map_errors(self._map_error, *_ERRORS):
            self.settings = Settings()
            find = self.settings.session.get_credentials
            self.credentials = None if self.settings.unsigned else interruptibly(job, find)
        self.region = self.settings.region or "us-east-1"

    @property
    def address(self) -> Address:
        region = self.region
        with self._lock, map_errors(self._map_error, *_ERRORS):
            if region not in self._addresses:
                self._addresses[region] = find_address(self.settings, self.name, region)
            return self._addresses[region]

    def sign(self, address: Address, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
        """`headers` with a signature. Call `keep_session` first if the address needs one."""
        if (credentials := self.credentials) is None:
            return headers
        with map_errors(self._map_error, *_ERRORS):
            freeze = credentials.get_frozen_credentials  # It refreshes those that are due.
            due = hasattr(credentials, "refresh_needed") and credentials.refresh_needed()
            session = self._session if address.needs_session else None
            keys = session or (interruptibly(self._job, freeze) if due else freeze())
            # `Range` is not signed, so the ranges of one second can share a signature.
            return self._signed(address, url, tuple(headers.items()), keys, int(time.time()))

    def keep_session(self, create: Callable[[], Mapping[str, Any]]) -> None:
        """Renew a directory bucket's keys if they are due. `create` calls `CreateSession`."""
        with self._session_lock:
            if time.time() >= self._session_ends:
                granted = create().get("Credentials", {})
                try:
                    keys = granted["AccessKeyId"], granted["SecretAccessKey"]
                    self._session = ReadOnlyCredentials(*keys, granted["SessionToken"])
                    ends = parse_timestamp(granted["Expiration"]).timestamp()
                except (KeyError, ValueError):
                    raise SourceError(
                        f"s3://{self.name} is named as a directory bucket, but its server gave "
                        "no session; check the endpoint's URL"
                    ) from None
                self._session_ends = ends - _SESSION_MARGIN

    def end_session(self, refused: str) -> None:
        with self._session_lock:
            if self._session.token == refused:
                self._session_ends = 0.0

    def renew(self, refused: str) -> bool:
        """Look for credentials again, since files are rotated and clocks may differ.

        Returns whether there is now another session token than the `refused` one.
        """

        def replaced() -> bool:
            return self.credentials is not None and self.credentials.token != refused

        def search() -> bool:
            if not replaced():
                self.credentials = botocore.session.get_session().get_credentials()
            return replaced()

        with self._lock, map_errors(self._map_error, *_ERRORS):
            return interruptibly(self._job, search)

    def _map_error(self, error: Exception) -> Exception:
        return SourceError(f"s3://{self.name}: {error}; check the URL and the AWS configuration")


def _signed(
    address: Address, url: str, headers: tuple[tuple[str, str], ...], keys: Any, _second: int
) -> Mapping[str, str]:
    request = AWSRequest("GET", url, dict(headers))
    # The session's signer asks for a cache, which it does not use.
    extra = {"identity_cache": None} if address.needs_session else {}
    AUTH_TYPE_MAPS[address.signer](keys, address.service, address.region, **extra).add_auth(request)
    return dict(request.headers.items())
