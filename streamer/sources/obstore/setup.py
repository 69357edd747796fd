"""What a store is made from: obstore's options, and a token from the cloud's own library."""

import math
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from streamer.errors import DeniedError, quote
from streamer.runtime.job import Job
from streamer.sources.http.stalls import TransientError, interruptibly
from streamer.urls import without_secrets

_MARGIN = 120  # Seconds before its end at which a token is replaced.


class Token:
    """A bearer token that we refresh, so that the wait can be cancelled and its errors are ours.

    `fetch` gives a token and the time at which it ends. obstore only calls `current`.
    """

    def __init__(
        self, fetch: Callable[[], tuple[str, float]], is_transient: Callable[[Exception], bool]
    ) -> None:
        self._fetch, self._is_transient = fetch, is_transient
        self._lock = threading.Lock()
        self._token, self._ends = "", 0.0
        self._refusal = ""

    def refresh_if_due(self, job: Job, name: str, advice: str) -> None:
        with self._lock:
            # A refusal is kept, since a search that finds no credentials takes seconds.
            if not self._refusal and time.time() > self._ends - _MARGIN:
                try:
                    self._token, self._ends = interruptibly(job, self._fetch)
                except Exception as error:
                    cause = quote(without_secrets(str(error).partition("\n")[0]), 300)
                    if self._is_transient(error):
                        raise TransientError(f"{cause} when asking for a token") from None
                    self._refusal = cause
        if self._refusal:
            raise DeniedError(f"there is no token for {name} ({self._refusal}); check {advice}")

    def current(self) -> dict[str, Any]:
        ends = None if math.isinf(self._ends) else datetime.fromtimestamp(self._ends, UTC)
        return {"token": self._token, "expires_at": ends}


class Setup(NamedTuple):
    bucket: str
    options: dict[str, Any]
    """obstore's settings, where they differ from what it would read from its own variables."""
    token: Token | None = None


class Cloud(NamedTuple):
    store: str
    """The name of obstore's class."""
    extra: str
    variables: str
    """What its environment variables start with."""
    advice: str
    """What to check when access is denied."""
    set_up: Callable[[Job, str], Setup]
    """Takes the part of a URL between `://` and the key."""
