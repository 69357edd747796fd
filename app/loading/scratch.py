"""Making room for what a load needs besides its weights: parsed headers, plans and keys."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError

from streamer.devices import HOST
from streamer.errors import quote
from streamer.runtime.job import Job, Stopped
from streamer.units import MiB, align

from ..store.budget import Holding, Holdings
from ..store.evictor import Room
from .allow import AllowGuard

_UNASKED = 4 * MiB  # The headroom has this much for each load that reads headers.


class LoadGuard(AllowGuard):
    """Guards one job, to be set as `job`, and claims host memory as that job asks."""

    job: Job

    def __init__(self, prefixes: Sequence[str], room: Room, holdings: Holdings, name: str) -> None:
        super().__init__(prefixes)
        self._room = room
        self._holdings = holdings
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._claims: list[Holding] = []
        self._spare = _UNASKED

    def check_memory(self, name: str, nbytes: int) -> None:
        with self._lock:
            self.job.raise_if_cancelled()
            if nbytes > self._spare:
                size = align(nbytes - self._spare, _UNASKED)
                self._claim(name, Holding(device=HOST, nbytes=0, size=size, scratch=True))
                self._spare += size
            self._spare -= nbytes

    def release(self) -> None:
        """Call on the loop, between stages. What the job has kept now shows as memory in use."""
        while self._claims:
            self._holdings.release(self._claims.pop())
        self._spare = _UNASKED

    def _claim(self, name: str, claim: Holding) -> None:
        self._claims.append(claim)
        subject = f"besides its weights, {quote(name, 300)}"
        admit = self._room.admit(self.job, claim, subject, self._name)
        admitted = asyncio.run_coroutine_threadsafe(admit, self._loop)
        try:
            with self.job.on_cancel(admitted.cancel):
                admitted.result()
        except CancelledError:
            raise Stopped from None
