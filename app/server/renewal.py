"""Credentials that are read again while the daemon runs, as Kubernetes renews a mounted Secret."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from prometheus_client import Gauge

from streamer.errors import OptionError

from ..logs import METRICS, event
from ..peers.sending import off_loop

T = TypeVar("T")

_POLL_SECONDS = 1.0
_STALE = Gauge(
    "streamer_credentials_stale", "1 while a renewed file is unusable.", ["file"], registry=METRICS
)


class PartlyReadError(OptionError):
    """It stops a daemon from starting, but one that runs goes on with `usable`."""

    def __init__(self, message: str, usable: Any) -> None:
        super().__init__(message)
        self.usable = usable


class Renewed(Generic[T]):
    """The last value that `read` gave. `read` blocks, and raises `OptionError` for a bad file."""

    def __init__(self, kind: str, read: Callable[[], T]) -> None:
        self.value = read()
        self._kind, self._read = kind, read
        self._problem: str | None = None
        _STALE.labels(kind).set(0)

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.renew()

    async def renew(self) -> None:
        value, problem = self.value, None
        try:
            value = await off_loop(self._read)
        except PartlyReadError as error:
            value, problem = error.usable, str(error)
        except OptionError as error:
            problem = str(error)
        if value != self.value:
            self.value = value
            event("credentials_renewed", file=self._kind)
        if problem and problem != self._problem:
            event("credentials_stale", logging.WARNING, file=self._kind, message=problem)
        self._problem = problem
        _STALE.labels(self._kind).set(problem is not None)
