"""Reserving the memory that a load needs besides its weights: parsed headers, plans and keys."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError

from streamer.devices import HOST
from streamer.errors import quote
from streamer.runtime.job import Job, Stopped
from streamer.units import MiB, align

from ..schema import LoadRequest
from ..store.budget import Allocation
from ..store.evictor import Evictor
from .allow import AllowGuard

_FREE_BYTES = 4 * MiB  # Each load may take this much of the headroom without reserving it.


class LoadGuard(AllowGuard):
    """Also reserves host memory as its job asks for it. Set `job` before the job runs."""

    job: Job
    may_evict = False
    """Set once the load's weights are known to fit. Until then, it may yet be refused."""

    def __init__(
        self, prefixes: Sequence[str] | None, evictor: Evictor, request: LoadRequest
    ) -> None:
        super().__init__(prefixes, request.reach)
        self._evictor, self._model_name = evictor, request.name or ""
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._reserved: list[Allocation] = []
        self._unused = _FREE_BYTES

    def check_memory(self, name: str, nbytes: int) -> None:
        with self._lock:
            self.job.raise_if_cancelled()
            if nbytes > self._unused:
                size = align(nbytes - self._unused, _FREE_BYTES)
                self._reserve(f"besides its weights, {quote(name, 300)}", size)
                self._unused += size
            self._unused -= nbytes

    def release(self) -> None:
        """Call on the loop after a stage, when what the job has kept shows as memory in use."""
        while self._reserved:
            self._evictor.budget.release(self._reserved.pop())
        self._unused = _FREE_BYTES

    def _reserve(self, subject: str, size: int) -> None:
        self._reserved.append(scratch := Allocation(device=HOST, nbytes=0, size=size, scratch=True))
        if self.may_evict:
            admit = self._evictor.admit(self.job, scratch, subject, self._model_name)
        else:
            admit = self._evictor.lend(scratch, subject)
        admitted = asyncio.run_coroutine_threadsafe(admit, self._loop)
        try:
            with self.job.on_cancel(admitted.cancel):
                admitted.result()
        except CancelledError:
            raise Stopped from None
