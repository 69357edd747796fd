"""Telling when a command has its weights, from what its processes have read."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from streamer.protocol.attach import LENGTH_BYTES

_RANK_SECONDS = 120.0
"""How long to wait for a rank that is known to be missing, or for the rest of the model."""
_UNREAD_SECONDS = 900.0
_LONGEST_RECEIPT = 1024


@dataclass
class Readers:
    linger: float
    ranks: int
    """The most that the command, or any reader, has said there are."""
    nbytes: int = 0
    """The size of what is held."""
    attached: int = 0
    _read: dict[int, int] = field(default_factory=dict)
    """The bytes that each process has taken."""
    _idle_since: float = field(default_factory=time.monotonic)

    @contextmanager
    def serving(self, pid: int) -> Iterator[Callable[[bytes], object]]:
        """Count an attachment. Gives a function for the bytes that its client sends."""
        said = bytearray()
        self.attached += 1
        try:
            yield lambda data: said.extend(data[: _LONGEST_RECEIPT - len(said)])
        finally:
            self.attached -= 1
            self._idle_since = time.monotonic()
            with suppress(ValueError, KeyError, TypeError):  # It was killed, or never attached.
                receipt = json.loads(said[LENGTH_BYTES:])
                if receipt["read"] > 0:
                    self._read[pid] = self._read.get(pid, 0) + receipt["read"]
                    self.ranks = max(self.ranks, receipt["ranks"])

    def are_done(self, now: float) -> bool:
        # Engines skip some tensors, such as a draft model's, so half counts as all.
        has_all = len(self._read) >= self.ranks and 2 * sum(self._read.values()) >= self.nbytes
        patience = 0.0 if has_all else _RANK_SECONDS if self._read else _UNREAD_SECONDS
        return not self.attached and now - self._idle_since >= max(patience, self.linger)
