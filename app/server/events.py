"""A model's status as server-sent events, at a cost that does not grow with the watchers."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from streamer.protocol.status import status_to_json

from ..store.model import Alias
from ..store.registry import Registry

_INTERVAL = 0.1
_MOST_PER_SECOND = 1000  # For all watchers together, so that they leave the loop time for probes.


class Events:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._latest: WeakKeyDictionary[Alias, tuple[float, bool, bytes]] = WeakKeyDictionary()
        self._last_turn = 0.0

    async def follow(self, alias: Alias, name: str) -> AsyncIterator[bytes]:
        """Yield at intervals while the load that `name` asked for runs, and once when it ends."""
        while True:
            await self._turn()
            if self._registry.outlives_alias(name, alias):
                alias = self._registry.latest(name)
            ended = alias.ended.is_set()
            yield self._line(alias, ended)
            if ended:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL):
                    await alias.ended.wait()

    async def _turn(self) -> None:
        now = time.monotonic()
        self._last_turn = max(now, self._last_turn + 1 / _MOST_PER_SECOND)
        await asyncio.sleep(self._last_turn - now)

    def _line(self, alias: Alias, ended: bool) -> bytes:
        """Computed once in each interval, for all of the alias's watchers."""
        now, latest = time.monotonic(), self._latest.get(alias)
        if latest is None or now - latest[0] >= _INTERVAL * 0.9 or latest[1] != ended:
            line = f"data: {json.dumps(status_to_json(alias.status()))}\n\n".encode()
            latest = self._latest[alias] = now, ended, line
        return latest[2]
