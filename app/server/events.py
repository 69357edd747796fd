"""Server-sent events: a load's progress, and a name's moves."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from streamer.protocol.status import ModelStatus, status_to_json

from ..store.model import Alias
from ..store.registry import Registry
from .services import Services
from .view import View

_INTERVAL = 0.1
_MOST_PER_SECOND = 1000  # For all watchers together, so that they leave the loop time for probes.
_MOVES_KEPT = 64  # For a watcher that does not keep up.


class EventStream(StreamingResponse):
    """`on_end` is called however the reply ends, even if it never began."""

    media_type = "text/event-stream"

    def __init__(
        self, lines: AsyncGenerator[bytes, None], on_end: Callable[[], object] = lambda: None
    ) -> None:
        super().__init__(lines, headers={"Cache-Control": "no-store"})
        self._lines, self._on_end = lines, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()
            await self._lines.aclose()


async def moves_of(services: Services, view: View, name: str) -> AsyncGenerator[bytes, None]:
    """The name's status if it has weights, and again each time that it moves."""
    moves, moved = deque[ModelStatus]([], _MOVES_KEPT), asyncio.Event()

    def notify(status: ModelStatus) -> None:
        moves.append(view.shown_status(status))
        moved.set()

    if view.lookup(name) and (alias := view.find(name)).model.state == "ready":
        notify(view.status(alias))
    (watchers := view.watchers.setdefault(name, set())).add(notify)
    try:
        while not services.stopping.is_set():
            moved.clear()
            yield _event(moves.popleft()) if moves else b": alive\n\n"
            if not (moves or moved.is_set()):
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await moved.wait()
    finally:
        watchers.remove(notify)
        if not watchers:
            del view.watchers[name]


def _event(status: ModelStatus) -> bytes:
    return f"data: {json.dumps(status_to_json(status))}\n\n".encode()


class _Latest(NamedTuple):
    time: float
    ended: bool
    status: ModelStatus
    line: bytes


class Events:
    """The status of loads, at a cost that does not grow with the watchers."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._latest: WeakKeyDictionary[Alias, _Latest] = WeakKeyDictionary()
        self._last_turn = 0.0

    async def follow(self, view: View, alias: Alias, name: str) -> AsyncGenerator[bytes, None]:
        """Yield at intervals while the load that `name` asked for runs, and once when it ends."""
        while True:
            await self._turn()
            if view.outlives_alias(name, alias):
                alias = view.latest(name)
            if ended := alias.ended.is_set():
                await alias.wait_until_whole()
            latest = self._latest_of(alias, ended)
            yield _event(view.shown_status(latest.status)) if view.rights.reach else latest.line
            if ended:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL):
                    await alias.ended.wait()

    async def _turn(self) -> None:
        now = time.monotonic()
        self._last_turn = max(now, self._last_turn + 1 / _MOST_PER_SECOND)
        await asyncio.sleep(self._last_turn - now)

    def _latest_of(self, alias: Alias, ended: bool) -> _Latest:
        """Computed once in each interval, for all of the alias's watchers."""
        now, latest = time.monotonic(), self._latest.get(alias)
        if latest is None or now - latest.time >= _INTERVAL * 0.9 or latest.ended != ended:
            status = self._registry.status(alias)
            latest = self._latest[alias] = _Latest(now, ended, status, _event(status))
        return latest
