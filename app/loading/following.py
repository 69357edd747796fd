"""Keeping names on the newest versions of their channels."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace

from streamer.errors import (
    ConflictError,
    IntegrityError,
    NotFoundError,
    OptionError,
    SourceError,
    StreamerError,
    quote,
)
from streamer.formats.channel.head import Published
from streamer.formats.index import Index
from streamer.protocol.status import Failure
from streamer.resolve.channels import newest_version, resolve_update
from streamer.resolve.resolver import resolve
from streamer.runtime.job import Job, raise_if_task_cancelled
from streamer.spec import LoadSpec
from streamer.urls import scheme_of

from ..logs import event
from ..schema import LoadRequest
from ..store.follow import Follow
from ..store.model import Alias
from .allow import AllowGuard
from .held import index_held
from .loader import Loader
from .outcomes import as_streamer_error
from .requests import Intent

_POLL_SECONDS = 0.2
_POLL_TIMEOUT = 5.0
_POLLS_PER_JOB = 200
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class Followers:
    def __init__(self, loader: Loader) -> None:
        self._loader, self._registry = loader, loader.registry
        self._running: dict[Follow, _Follower] = {}

    def resume(self) -> None:
        """Start on the names that flags and an earlier daemon have put in the registry."""
        for follow in self._registry.follows.values():
            self._run(follow)

    async def follow(self, request: LoadRequest) -> Alias | None:
        """Give the newest version's load, or `None` if the channel has no version yet."""
        registry, name = self._registry, _name_to_follow(request)
        registry.require_not_id(name)
        if name in registry.writers:
            raise ConflictError(f"{quote(name)} has a publisher; close it, or choose another name")
        before, order = registry.follows.get(name), self._loader.next_order()
        earlier = before and replace(before)
        if before and _same_weights(before.request, request):
            follow, follower = before, self._running[before]
            follow.request, follow.order, follow.skipped = request, order, None
        else:
            registry.stop_following(name)
            follow = registry.follows[name] = Follow(name=name, request=request, order=order)
            follower = self._run(follow)
            event("following", name=name, source=request.redacted)
        registry.save()
        try:
            alias = await follower.next_load(join=not request.wait)
            if alias and request.wait:
                await alias.wait_until_ready()
        except StreamerError:
            # A request that fails changes nothing, so the name follows what it did before.
            if registry.follows.get(name) is follow and follow.request is request:
                if earlier and follow is before:
                    follow.request, follow.skipped = earlier.request, earlier.skipped
                    registry.save()
                else:
                    registry.stop_following(name)
                    if earlier:
                        registry.follows[name] = earlier
                        self._run(earlier)
            raise
        return alias

    async def close(self) -> None:
        tasks = [follow.task for follow in self._running if follow.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _run(self, follow: Follow) -> "_Follower":
        follower = self._running[follow] = _Follower(self._loader, follow)
        follow.task = asyncio.create_task(follower.run())
        follow.task.add_done_callback(lambda _: self._running.pop(follow).end())
        return follower


@dataclass
class _Follower:
    """Loads one version at a time, so that a name never moves backwards."""

    loader: Loader
    follow: Follow
    asked: asyncio.Event = field(default_factory=asyncio.Event)
    waiters: list[asyncio.Future[Alias | None]] = field(default_factory=list)
    staging: Alias | None = None
    failed: Published | None = None
    """The version that failed last. It is tried again at `retry_at`, and any other at once."""
    failures: int = 0
    retry_at: float = 0.0
    distrusts_held: bool = False
    loaded: tuple[Published, str] | None = None
    """Its last load, and the id that it gave. That model's options may be spelled otherwise."""
    is_plain: bool | None = None
    """Whether the source holds a model that is no channel, once that has been looked into."""

    async def next_load(self, *, join: bool) -> Alias | None:
        if join and self.staging:
            return self.staging
        self.waiters.append(waiter := asyncio.Future[Alias | None]())
        self.asked.set()
        return await waiter

    def end(self) -> None:
        message = f"{quote(self.follow.name)} has stopped following its channel"
        self._answer(self.waiters, ConflictError(message))

    async def run(self) -> None:
        loader = self.loader
        config = replace(loader.config, cache_dir=None, retries=1, timeout=_POLL_TIMEOUT)
        # A job keeps its connections. But it also keeps local files open, and a branch pinned.
        is_kept = scheme_of(self.follow.request.sources[0]) not in (None, "file", "hf", "oci")
        while True:
            async with aclosing(
                Job(config, AllowGuard(loader.allow, self.follow.request.reach))
            ) as job:
                for _ in range(_POLLS_PER_JOB if is_kept else 1):
                    self.asked.clear()
                    await self._step(job, list(self.waiters))
                    raise_if_task_cancelled()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_SECONDS):
                            await self.asked.wait()
                    if job.stopped:
                        break

    async def _step(self, job: Job, waiters: Sequence[asyncio.Future[Alias | None]]) -> None:
        follow, order = self.follow, self.follow.order
        try:
            newest = await self._poll(job, asked=bool(waiters))
            if newest is None:
                return self._answer(waiters, None)
            if waiters or self._is_due(newest):
                order = follow.order
                await self._stage(newest, waiters)
            elif self.failed != newest:
                self._report(None)
        except Exception as cause:
            error = as_streamer_error(cause)
            self._answer(waiters, error)
            if follow.order == order:  # Otherwise a later request has overtaken the load.
                self._report(error)

    async def _poll(self, job: Job, *, asked: bool) -> Published | None:
        follow, [channel] = self.follow, self.follow.request.sources
        try:
            follow.newest = await newest_version(job, channel)
        except NotFoundError:
            if follow.held(self._holder):
                raise
            if asked or self.is_plain is None:
                self.is_plain = await self._holds_plain_model()
            if self.is_plain:
                message = f"{follow.request.summary} is no channel; load it without following"
                raise OptionError(message) from None
            follow.error = None
            follow.tried.clear()
            return None
        if follow.skipped not in (None, follow.newest):
            follow.skipped = None
            self.loader.registry.save()
        return follow.newest

    async def _holds_plain_model(self) -> bool:
        """Without this, a name would wait for ever on a folder that is no channel."""
        request = self.follow.request
        with suppress(StreamerError):
            async with self.loader.open_job(request) as job:
                index = await resolve(job, request.sources, LoadSpec(), headers_only=True)
            return index.version is None
        return False

    def _is_due(self, newest: Published) -> bool:
        follow, holder = self.follow, self._holder
        held = follow.held(holder)
        if held and newest.is_behind(held):
            raise SourceError(
                f"{follow.request.summary} gives {newest.version} as its newest version, and the "
                f"name has {held.version} already; check for a stale copy, or load that version "
                "by hand"
            )
        is_held = holder and (
            self.loaded == (newest, holder.model.id)
            or (held == newest and holder.model.info.options == follow.request.options)
        )
        if is_held or newest == follow.skipped:
            self.failed = None
            return False
        return newest != self.failed or time.monotonic() >= self.retry_at

    async def _stage(
        self, newest: Published, waiters: Sequence[asyncio.Future[Alias | None]]
    ) -> None:
        follow, holder = self.follow, self._holder
        held = None if self.distrusts_held else follow.held(holder)
        # A pin or a refresh is for the request that asked for it, not for each version.
        fields = {"version": newest.version, "wait": True} | (
            {} if waiters else {"pin": None, "refresh": False}
        )
        request = follow.request.model_copy(update=fields)

        async def find(job: Job, spec: LoadSpec) -> Index:
            model = holder.model if held and holder and not request.refresh else None
            base = await index_held(job, model.info, model.allocation) if model else None
            version = held.version if held and base else None
            channel, alone = request.sources[0], self.loader.swarm is None
            return await resolve_update(job, channel, spec, version, base, prefetch=alone)

        self.failures = self.failures if newest == self.failed else 0
        try:
            self.staging = await self.loader.start(
                request, follow.order, intent=Intent("follow", find)
            )
            self._answer(waiters, self.staging)
            await self.staging.wait_until_ready()
            self.loaded = newest, self.staging.model.id
        except StreamerError as error:
            # The held bytes may be what is wrong, so try once without them.
            self.distrusts_held = bool(held) and not self.failures and type(error) is IntegrityError
            pause = min(_FIRST_PAUSE * 2 ** min(self.failures, 10), _LONGEST_PAUSE)
            self.failed, self.failures = newest, self.failures + 1
            self.retry_at = time.monotonic() + pause
            raise
        finally:
            self.staging = None
        self.failed, self.distrusts_held = None, False
        self._report(None)

    def _report(self, error: StreamerError | None) -> None:
        follow = self.follow
        failure = Failure(code=error.code, message=str(error)) if error else None
        subject = {"name": follow.name, "source": follow.request.redacted}
        if failure and failure != follow.error:
            behind = follow.status(self._holder).behind
            event("follow_failed", logging.WARNING, **subject, behind=behind, **vars(failure))
        elif follow.error and not failure:
            event("follow_recovered", **subject)
        follow.error = failure
        follow.tried.set()

    def _answer(
        self, waiters: Sequence[asyncio.Future[Alias | None]], outcome: Alias | Exception | None
    ) -> None:
        for waiter in waiters:
            if not waiter.done():
                if isinstance(outcome, Exception):
                    waiter.set_exception(outcome)
                else:
                    waiter.set_result(outcome)
        self.waiters = [it for it in self.waiters if not it.done()]

    @property
    def _holder(self) -> Alias | None:
        return self.loader.registry.aliases.holder(self.follow.name)


def _name_to_follow(request: LoadRequest) -> str:
    if scheme_of(request.sources[0]) == "streamer":
        raise OptionError("a daemon cannot follow its own name; use watch, or follow the channel")
    if request.name is None or len(request.sources) > 1 or request.version is not None:
        raise OptionError("follow takes one channel and a name, and no version")
    return request.name


def _same_weights(one: LoadRequest, other: LoadRequest) -> bool:
    return (one.origin, one.options) == (other.origin, other.options)
