"""Queueing the writes of the daemon's state."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from .aliases import Aliases
from .model import Alias


class Saver:
    """Writes run in turn, and each covers all earlier changes."""

    def __init__(self, aliases: Aliases) -> None:
        self.write: Callable[[Iterable[Alias]], Awaitable[None]] | None = None
        """Set if there is a `--state-dir`."""
        self._aliases = aliases
        self._last: asyncio.Task[None] | None = None
        self._is_queued = False

    def queue(self) -> None:
        if self.write and not self._is_queued:
            self._is_queued = True
            self._last = asyncio.create_task(self._write_after(self._last))

    async def wait(self) -> None:
        if self._last and not self._last.done():
            await asyncio.wait([self._last])

    async def _write_after(self, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await asyncio.wait([previous])
        self._is_queued = False
        assert self.write is not None
        await self.write(self._aliases)
