"""Pure: the choices that all daemons make alike, with no coordinator. Part of protocol `v2`."""

import hashlib
import struct
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest, nsmallest
from operator import itemgetter

OWNERS = 8
"""The first this many daemons to load a model share out its ranges. Later ones own none, so that
ownership does not move while a fleet starts, and no daemon need know all the others."""
_TRACKERS = 3
_REMEMBERED_SECONDS = 60.0

Loader = tuple[str, float]
"""The address of a daemon that loads a model, and when it began, by its own wall clock.

The times only put the loaders in an order that all agree on, so the clocks need not be right.
"""


def earliest(loaders: Mapping[str, float]) -> list[Loader]:
    """The owners, and as many again to stand in for them."""
    return nsmallest(2 * OWNERS, loaders.items(), key=itemgetter(1))


def trackers(key: str, addresses: Iterable[str]) -> list[str]:
    """Those that every daemon asks first, so that a few loaders in a large fleet all meet."""
    return nlargest(_TRACKERS, addresses, key=lambda address: _ranks(key, address, 1))


def ranges_won(key: str, winner: str, loser: str, units: Sequence[int]) -> int:
    """The ranges for which one instance outranks another. A unit goes by its last range."""
    count = len(units)
    first, second = (_ranks(key, instance, count) for instance in (winner, loser))
    return sum(unit for unit in set(units) if first[n := unit.bit_length() - 1] > second[n])


def _ranks(key: str, name: str, count: int) -> tuple[int, ...]:
    digest = hashlib.shake_128(f"{key} {name}".encode()).digest(8 * count)
    return struct.unpack(f"<{count}Q", digest)


class Callers:
    """The few that a daemon remembers of those that ask it about one model, to tell the others."""

    def __init__(self) -> None:
        self._earliest: dict[str, float] = {}
        self._since = -_REMEMBERED_SECONDS
        self._latest: deque[Loader] = deque(maxlen=OWNERS)

    def add(self, loader: Loader, now: float) -> None:
        if now > self._since + _REMEMBERED_SECONDS:  # Or else those of a past rollout would stay.
            self._earliest, self._since = {}, now
        if loader not in self._latest:
            self._latest.append(loader)
            self._earliest = dict(earliest(self._earliest | dict([loader])))

    def loaders(self) -> list[Loader]:
        return [*self._earliest.items(), *self._latest]
