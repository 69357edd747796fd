"""Finding out which ranks are gone, through the group's store, once a collective has failed.

The keys are counters, of which only changes count, so those left by an earlier run mean nothing.
"""

import threading
import time
from contextlib import suppress

import torch.distributed as dist

_ALARM = "streamer/1/alarm"
_PRESENT = "streamer/1/present/{}"
# A part of the timeout is kept back for asking who is there, and is divided into ticks.
_TICKS = 15
_BEATS = 10  # The ticks for which each rank answers.
_LIMIT = 12  # The ticks for which the result is awaited. The rest are for the load to unwind.
_CLOSE_SECONDS = 4.0


class FailureDetector:
    """Answers on a thread of its own, since a store whose host hangs blocks its callers."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        kept_back = min(3.0, timeout / 3)
        self.patience = timeout - kept_back
        """How long a collective may take, for the check after it to end within `timeout`."""
        self._tick = kept_back / _TICKS
        self._store = dist.distributed_c10d._get_process_group_store(group)
        self._rank, self._size = group.rank(), group.size()
        self._woken = threading.Event()
        self._absent: list[int] = []
        self.alarmed = False
        """Some rank has given up on the group."""
        self._thread = threading.Thread(target=self._listen, name="streamer-roll", daemon=True)
        self._thread.start()

    def absent(self) -> list[int]:
        """Raise the alarm, and list the ranks that do not answer. Empty if that is not known."""
        self.alarmed = True
        self.close()
        return self._absent

    def close(self) -> None:
        if not self._woken.is_set():
            self._woken.set()
            self._thread.join(_LIMIT * self._tick if self.alarmed else _CLOSE_SECONDS)

    def _listen(self) -> None:
        with suppress(RuntimeError):  # The store has gone with its host.
            quiet = self._store.add(_ALARM, 0)
            while not self._woken.wait(self._tick) and self._store.add(_ALARM, 0) == quiet:
                pass
            if self.alarmed or not self._woken.is_set():
                self.alarmed = True
                self._check_ranks()

    def _check_ranks(self) -> None:
        self._store.add(_ALARM, 1)
        silent = {rank: self._count(rank) for rank in range(self._size)}
        for beat in range(_BEATS):
            self._store.add(_PRESENT.format(self._rank), 1)
            time.sleep(self._tick)
            if beat >= _BEATS // 2:  # So that a check that runs late still has an answer.
                silent = {rank: n for rank, n in silent.items() if self._count(rank) == n}
                self._absent = list(silent)

    def _count(self, rank: int) -> int:
        return self._store.add(_PRESENT.format(rank), 0)
