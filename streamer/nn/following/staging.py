"""The background half of a follower: it watches its feed, and keeps one version ready."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import aclosing, suppress

from streamer.config import Config
from streamer.errors import NotFoundError, UnknownModelError
from streamer.runtime.job import open_job, raise_if_task_cancelled

from .feeds import Feed, Offer, Version
from .swap import Holder, Swap

log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 10.0
_FREE_AFTER = 0.02  # Seconds, by which the `update` that dropped the memory has returned.


class Stager:
    """`changed` guards the public attributes, and is notified after each look at the feed."""

    def __init__(self, feed: Feed, holder: Holder, interval: float, config: Config) -> None:
        self.changed = threading.Condition()
        self.holder = holder
        self.held: Offer | None = None
        self.ready: Swap | None = None
        self.wanted: Version | None = None
        """The version to stage and keep, in place of the newest."""
        self.error: Exception | None = None
        self.failures = 0
        """How many looks have failed, other than for want of a first version."""
        self.is_early = False
        """The wanted version is still to be published."""
        self.name = feed.name
        self._feed, self._interval, self._config = feed, interval, config
        self._refused: dict[Version, tuple[float, float]] = {}
        """For a version that failed: when to try it again, and the delay until then."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken = asyncio.Event()

    def want(self, version: Version | None, *, at_once: bool = False) -> None:
        """`at_once` also ends the delay after a failure."""
        if self.held and version == self.held.version:
            version = None
        if at_once:
            self._refused = {}
        if at_once or version != self.wanted:
            self.wanted = version
            self._soon(self._woken.set)

    def swapped(self, swap: Swap) -> None:
        """The module now holds this version. What it let go of is freed here, after the pause."""
        with self.changed:
            garbage, offer = [swap, self.ready], swap.staged.offer
            self._soon(lambda: asyncio.get_running_loop().call_later(_FREE_AFTER, garbage.clear))
            if self.ready and self.ready.staged is swap.staged:
                self.ready = None
            if self.wanted == offer.version:
                self.wanted = None
            self.held = offer

    def note(self, error: Exception | None, counted: bool = True) -> None:
        """Say how the latest attempt ended."""
        with self.changed:
            if error is not None and str(error) != str(self.error):
                log.warning("following %s is held up: %s", self.name, str(error))
            self.error = error and error.with_traceback(None)  # Its frames may hold a version.
            self.failures += error is not None and counted
            self.changed.notify_all()

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        async with aclosing(self._feed), asyncio.TaskGroup() as beside:
            beside.create_task(self._feed.watch(self._woken.set))
            while True:
                self._woken.clear()
                await self._look()
                raise_if_task_cancelled()
                with suppress(TimeoutError):
                    # Not `wait_for`, which before Python 3.12 can swallow a cancellation.
                    async with asyncio.timeout(self._interval):
                        await self._woken.wait()

    async def _look(self) -> None:
        try:
            newest, trouble = await self._feed.newest()
        except Exception as error:
            return self.note(error, not isinstance(error, NotFoundError | UnknownModelError))
        # If the wanted version cannot be had, go on to the newest, on which ranks can then agree.
        choices = dict.fromkeys(it for it in (self.wanted, newest.version) if it is not None)
        refused = self._refused
        for version in refused.keys() - choices.keys():
            del refused[version]
        for version in choices:
            due, delay = refused.get(version, (-math.inf, self._interval / 2))
            if due > time.monotonic():
                continue
            try:
                await self._stage(version, newest)
                refused.pop(version, None)
                break
            except Exception as error:
                delay = min(2 * delay, _LONGEST_BACKOFF)
                refused[version] = time.monotonic() + delay, delay
                self.note(error)
                self._woken.set()
                return
        if not refused:
            self.note(trouble)

    async def _stage(self, version: Version, newest: Offer) -> None:
        with self.changed:
            ready = self.ready and self.ready.staged.offer
            have = [it for it in (newest, ready, self.held) if it and it.version == version]
        found = have[0] if have else await self._feed.find(version, newest)
        offer, self.is_early = found or newest, found is None
        with self.changed:
            if self.held and self.held.id == offer.id:
                self.ready = None  # The name has moved back.
                return
            if self.ready and self.ready.staged.offer.id == offer.id:
                return
        staged = await self._feed.fetch(offer)
        async with open_job(self._config) as job:
            swap = await job.run(self.holder.prepare, staged)
        with self.changed:
            kept = self.ready is not None and self.ready.staged.offer.version == self.wanted
            if not kept or offer.version == self.wanted:
                # Keep the old one until the lock is free, since freeing it takes long.
                self.ready, swap = swap, self.ready or swap
                self.changed.notify_all()
        log.debug("staged version %s of %s", offer.version, self.name)

    def _soon(self, callback: Callable[[], object]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(callback)
