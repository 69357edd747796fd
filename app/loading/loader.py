"""Serving a load request: plan it, then join the model that it names or fetch that model."""

import asyncio
import errno
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import Counter, Histogram

from streamer import errors
from streamer.config import Config
from streamer.devices import HOST
from streamer.errors import SourceError, StreamerError, quote, quote_all
from streamer.protocol.status import Failure
from streamer.resident.filling import fill_resident, model_id
from streamer.runtime.job import Job, open_job
from streamer.stats import progress_bytes
from streamer.units import GiB, KiB

from ..logs import METRICS, event
from ..peers.deltas import shared_deltas, update_in
from ..peers.swarm import Swarm
from ..schema import LoadRequest
from ..store.budget import Allocation
from ..store.evictor import Evictor
from ..store.history import Entry
from ..store.model import Alias, Loading, Model, ModelInfo, NamesOthers, PendingRequest
from ..store.progress import Progress
from ..store.refreshes import family_of, freshness_of, refreshed_id
from .files import read_files
from .held import digest_of, index_held
from .limits import Limits
from .planning import FindIndex, LoadPlan, plan_load, weigh_without_key
from .scratch import LoadGuard

_MAX_FALLBACKS = 16
_FAILURES_KEPT = 20
_PLAN_BYTES = KiB  # For each tensor, while it is planned, read and entered in the table.
_KEY_BYTES = GiB  # The most that deriving a key usually takes.
_EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)
_CANCELLED = "the load was cancelled"

_FAILURES = Counter("streamer_load_failures", "Failed loads.", ["code"], registry=METRICS)
_BYTES = Counter("streamer_loaded_bytes", "Weights loaded.", registry=METRICS)
_RETRIES = Counter("streamer_read_retries", "Retries in finished loads.", registry=METRICS)
_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_TIME = Histogram("streamer_load_seconds", "Time of each load.", buckets=_BUCKETS, registry=METRICS)


class RecentFailure(NamedTuple):
    error: Failure
    bytes: int
    total_bytes: int
    time: float


class Intent(NamedTuple):
    """Why a load is made, beyond what its request says."""

    cause: str = "load"
    """As `Move.cause`."""
    find: FindIndex | None = None
    exactly: Entry | None = None
    """For a rollback: any other weights are refused, and any other files are left out."""
    attaching: bool = False
    """The caller wants only the weights. It waits for no files, and has none read again."""


@dataclass
class _Load:
    request: LoadRequest
    order: int
    reuse: str | None
    intent: Intent
    reads_files: bool
    end: Callable[[], None]
    """Stops counting it against the limits."""
    stamp: int
    """What a refresh marks its files with. Zero for any other load."""
    admitted: asyncio.Future[Alias] = field(default_factory=asyncio.Future)
    model: Model | None = None
    """The model that this request is fetching. `None` if it has joined one that was there."""
    files: Sequence[str] = ()
    error: StreamerError | None = None


@dataclass
class Loader:
    evictor: Evictor
    config: Config
    allow: Sequence[str] | None
    swarm: Swarm | None
    """`None` if the daemon has no peers."""
    max_loads: int

    def __post_init__(self) -> None:
        self.registry = self.evictor.registry
        self.failures: dict[tuple[str | None, str], RecentFailure] = {}
        """By name and source: the latest failures that left no row, until such a load succeeds."""
        self._orders = itertools.count(1)
        self._limits = Limits(self.max_loads)
        self._tasks: dict[asyncio.Task[None], _Load] = {}
        self._digests: set[asyncio.Task[None]] = set()
        self._closed = False

    def next_order(self) -> int:
        return next(self._orders)

    async def start(
        self,
        request: LoadRequest,
        order: int | None = None,
        reuse: str | None = None,
        *,
        files: bool = True,
        intent: Intent | None = None,
    ) -> Alias:
        """Return once the model has an id and room. The load goes on if the caller is cancelled."""
        if self._closed:
            raise errors.UnreachableError("the daemon is stopping; try again once it is back")
        end = self._limits.accept(request, partial(self._holds, request.origin))
        stamp = self.registry.refreshes.new_stamp() if request.refresh else 0
        order = self.next_order() if order is None else order
        load = _Load(request, order, reuse, intent or Intent(), files, end, stamp)
        self._tasks[task := asyncio.create_task(self._serve(load))] = load
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(lambda _: end())
        outcomes: list[asyncio.Future[Any]] = [load.admitted, task]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not load.admitted.done():
            # A task that is cancelled before its first step records no error.
            raise load.error or errors.ConflictError(_CANCELLED)
        return load.admitted.result()

    async def close(self) -> None:
        self._closed = True
        for task in (tasks := [*self._tasks, *self._digests]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _holds(self, origin: str) -> bool:
        return any(it.info.origin == origin and not it.error for it in self.registry.models)

    async def _serve(self, load: _Load) -> None:
        try:
            try:
                while not load.admitted.done():
                    await self._join_or_fetch(load)
            except SourceError as error:
                await self._fetch_with_fallbacks(load, error)
            self._succeed(load)
        except (Exception, asyncio.CancelledError) as cause:
            self._fail(load, cause)

    async def _join_or_fetch(self, load: _Load) -> None:
        """Admits nothing if the files were refreshed meanwhile, since its headers may be stale."""
        request, registry, task = load.request, self.registry, asyncio.current_task()
        assert task is not None
        stamps = registry.refreshes.stamps
        async with self.open_job(request) as job:
            progress = Progress(job)
            pending = PendingRequest(
                name=request.name,
                source=request.summary,
                order=load.order,
                task=task,
                progress=progress,
            )
            with registry.pending(pending):
                plan = await self._plan(job, request, progress, load.intent.find)
                freshness = load.stamp * len(plan.files) or freshness_of(plan.files, stamps)
                reused = await self._model_on_gpu(job, plan, load.reuse, freshness)
            if freshness < freshness_of(plan.files, registry.refreshes.stamps):
                load.stamp = load.stamp and registry.refreshes.new_stamp()
                return
            info = replace(plan.info, id=refreshed_id(plan.info.id, freshness))
            info = reused.info if reused else info
            registry.require_nameable(pending, info.id)

            model = registry.live(info.id)
            _require_exactly(load, info.id, model)
            if model is None:
                if sum(it.model is not None for it in self._tasks.values()) >= self.max_loads:
                    raise self._limits.busy()
                loading, tier = Loading(progress, task, plan.allocation), plan.allocation.tier
                model = Model(info=info, tier=tier, loading=loading, freshness=freshness)
                load.model, load.files = model, plan.files
            elif model.loading is not None:
                _add_fallback(model.loading, request)
            name, cause = request.name_for(info.id), load.intent.cause
            alias = registry.add_alias(model, name, load.order, request.pin, cause)
            alias.warnings = job.warnings

            if load.model:
                if cause in ("follow", "publish"):  # Such a name holds two versions at most.
                    registry.drop_previous(name)
                    await registry.budget.wait_until_freed()
                await self._admit(job, plan, alias, progress)
            if request.refresh:
                self._warn_of_other_names(job, model)
            alias.polled |= not request.wait
            load.admitted.set_result(alias)

            async with self._reading_files(job, load, request, plan):
                if load.model:
                    event("loading", id=info.id, name=alias.name, source=info.source)
                    await self._fetch(job, load, plan, model)

    @asynccontextmanager
    async def _reading_files(
        self, job: Job, load: _Load, request: LoadRequest, plan: LoadPlan
    ) -> AsyncIterator[None]:
        """Read the small files while the body runs. The weights do not wait for them."""
        alias, intent, registry = load.admitted.result(), load.intent, self.registry
        has_some = intent.attaching and (alias.files or alias.reading)
        had_none = intent.exactly and not intent.exactly.files
        # A request that takes over a failed load may be another team's, with another folder.
        may_read = load.reads_files and request.reach == load.request.reach
        if has_some or had_none or not may_read or alias not in registry.aliases:
            yield
            return
        if alias.reading:
            alias.reading.cancel()
        expected = intent.exactly.files if intent.exactly else None
        job.raise_if_cancelled()
        reading = alias.reading = asyncio.create_task(
            read_files(job, self.evictor, request, plan, alias, expected, quiet=intent.attaching)
        )
        alias.serving = alias.serving if intent.attaching else asyncio.current_task()
        try:
            yield
            if not reading.done() or request.refresh:
                self._succeed(load)
                await asyncio.wait([reading])
            # A refresh has moved the names of the stale copies too, and their files are as stale.
            for heir in registry.aliases.of(alias.model) if request.refresh else ():
                if not (heir.files or heir.reading):
                    registry.give_files(heir, alias.files)
                    registry.history.note_files(heir)
        finally:
            reading.cancel()
            while not reading.done():  # Its threads must end before the job does.
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([reading])

    async def _fetch_with_fallbacks(self, load: _Load, error: SourceError) -> None:
        """Try the requests that joined, since they may have a fresh signature or more retries."""
        model, tried = load.model, {_fetch_key(load.request)}
        while model and model.loading and model.loading.fallbacks and load.admitted.done():
            key, request = model.loading.fallbacks.popitem()
            if key in tried:
                continue
            tried.add(key)
            event("handed_over", logging.WARNING, id=model.id, message=str(error))
            try:
                async with self.open_job(request) as job:
                    model.loading.progress = Progress(job)
                    plan = await self._plan(job, request, model.loading.progress)
                    is_same = refreshed_id(plan.info.id, model.freshness) == model.id
                    if not is_same or plan.layout.size != model.loading.allocation.size:
                        raise errors.IntegrityError(
                            f"{quote(plan.info.source, 300)} changed during the load; load it again"
                        )
                    async with self._reading_files(job, load, request, plan):
                        return await self._fetch(job, load, plan, model)
            except SourceError as latest:
                error = latest
        raise error

    @asynccontextmanager
    async def open_job(self, request: LoadRequest) -> AsyncIterator[Job]:
        timeout = request.read_timeout or self.config.timeout
        config = replace(self.config, timeout=timeout, refresh=request.refresh)
        if request.retries is not None:
            config = replace(config, retries=request.retries)
        guard = LoadGuard(self.allow, self.evictor, request)
        try:
            async with open_job(config, guard) as guard.job:
                yield guard.job
        finally:
            guard.release()

    async def _plan(
        self, job: Job, request: LoadRequest, progress: Progress, find: FindIndex | None = None
    ) -> LoadPlan:
        assert isinstance(job.guard, LoadGuard)
        async with self._limits.planning(request, progress):
            if request.secret is not None and HOST.available() < _KEY_BYTES:
                # The headroom may be too small for the key, so learn whether it may evict.
                job.guard.may_evict = self.evictor.could_admit(
                    await weigh_without_key(job, request)
                )
            plan = await plan_load(job, request, find)
        job.guard.release()
        progress.totals = plan.layout.stored_bytes, plan.layout.tensors
        return plan

    async def _model_on_gpu(
        self, job: Job, plan: LoadPlan, gpu: str | None, freshness: int
    ) -> Model | None:
        """The model with the same weights on the GPU `GPU-<uuid>`, if it is there already."""
        if not gpu:
            return None
        uuid = gpu.removeprefix("GPU-")
        device = next(
            (m.info.device for m in self.registry.models if m.info.gpu_uuid == uuid), None
        )
        if device is None:
            return None
        plain_id = await job.run(model_id, plan.source_index, plan.spec, device)
        model = self.registry.live(refreshed_id(plain_id, freshness))
        return model if model and model.tier == "gpu" else None

    async def _admit(self, job: Job, plan: LoadPlan, alias: Alias, progress: Progress) -> None:
        for stale in self.registry.stale_copies(alias.model):
            stale.last_used = time.monotonic()  # Evict it last, so that its names can move.
        first_file = plan.source_index.files[0].name
        await job.run(job.claim_memory, first_file, plan.info.tensors * _PLAN_BYTES)
        with progress.queued("room in memory"):
            await self.evictor.admit(job, plan.allocation, quote(plan.info.source, 300), alias.name)

    def _warn_of_other_names(self, job: Job, fresh: Model) -> None:
        same_source = (
            it for it in self.registry.aliases if it.model.info.origin == fresh.info.origin
        )
        others = {
            it.name
            for it in same_source
            if not (it.is_id or it.kept) and family_of(it.model.id) != family_of(fresh.id)
        }
        if others := others - {it.name for it in self.registry.aliases.of(fresh)}:
            message = NamesOthers(
                f"the refresh leaves {quote_all(sorted(others))} as they are, since they hold "
                "this source with other options or in another version; load those names again"
            )
            job.warn(message)

    async def _fetch(self, job: Job, load: _Load, plan: LoadPlan, model: Model) -> None:
        assert model.loading is not None
        progress, allocation, with_peers = model.loading.progress, model.loading.allocation, None
        # Peers would send an encrypted model decrypted, and a refreshed one stale.
        swarm = self.swarm if plan.spec.key is None and not model.freshness else None
        async with self._limits.transfer(plan, progress), AsyncExitStack() as held:
            held.enter_context(progress.transferring())
            if swarm and (update := update_in(plan.source_index)):  # Less than a peer's copy.
                await held.enter_async_context(
                    shared_deltas(job, swarm, self.registry.budget, update)
                )
            elif swarm and plan.layout.size:
                with_peers = partial(swarm.fill, plan.info.id, plan.layout, allocation)
            allocate = partial(self.evictor.allocate, allocation)
            allocation.table = await fill_resident(job, plan.layout, allocate, with_peers)
        if (entry := load.intent.exactly) and entry.digest:
            model.digest = await _digest(job, model.info, allocation)
            _require_exactly(load, model.id, model)

    async def _note_digest(self, model: Model, names: Sequence[str]) -> None:
        """A weak version does not prove that a source is unchanged, so a rollback checks this."""
        with suppress(StreamerError, OSError):
            async with open_job(self.config) as job:
                model.digest = await _digest(job, model.info, model.allocation)
        for name in {*names, *(it.name for it in self.registry.aliases.of(model))}:
            self.registry.history.amend(name, model.id, digest=model.digest)
        self.registry.save()

    def _succeed(self, load: _Load) -> None:
        load.end()
        self.failures.pop((load.request.name, load.request.summary), None)
        model, load.model = load.model, None
        if model is None:
            return
        if load.stamp:
            self.registry.refreshes.record(load.files, load.stamp)
        self.registry.ready(model)
        assert model.stats is not None
        size, seconds, retries = (
            model.info.bytes,
            round(model.stats.seconds, 3),
            model.stats.retries,
        )
        _BYTES.inc(size)
        _TIME.observe(seconds)
        _RETRIES.inc(retries)
        names = [alias.name for alias in self.registry.aliases.of(model)]
        figures = {"tier": model.tier, "bytes": size, "seconds": seconds, "retries": retries}
        figures |= {"version": model.info.version} if model.info.version else {}
        event("loaded", id=model.id, name=next(iter(names), None), names=names, **figures)
        if model.info.weak and not model.digest:
            self._digests.add(task := asyncio.create_task(self._note_digest(model, names)))
            task.add_done_callback(self._digests.discard)
            self.registry.await_when_freeing(task)  # It holds the memory open until it ends.

    def _fail(self, load: _Load, cause: BaseException) -> None:
        error = load.error = as_streamer_error(cause)
        request, model = load.request, load.model
        subject = {"name": request.name, "source": request.redacted}
        if model:
            self.registry.failed(model, error)
        if isinstance(cause, asyncio.CancelledError):
            return event("cancelled", **subject)
        _FAILURES.labels(error.code).inc()
        event("failed", logging.WARNING, **subject, code=error.code, message=str(error))
        self.failures.pop(key := (request.name, request.summary), None)
        if not (model and self.registry.aliases.count(model)):
            stats = model.stats if model and load.admitted.done() else None
            reached = (progress_bytes(stats), stats.total_bytes) if stats else (0, 0)
            failure = Failure(code=error.code, message=str(error))
            self.failures[key] = RecentFailure(failure, *reached, time.monotonic())
            if len(self.failures) > _FAILURES_KEPT:
                del self.failures[next(iter(self.failures))]


async def _digest(job: Job, info: ModelInfo, allocation: Allocation | None) -> str | None:
    index = await index_held(job, info, allocation)
    return await job.run(digest_of, job, index) if index else None


def _require_exactly(load: _Load, model_id: str, model: Model | None) -> None:
    entry = load.intent.exactly
    if entry and (
        model_id != entry.info.id or (model and entry.digest not in (None, model.digest))
    ):
        raise errors.ConflictError(
            f"{quote(entry.info.source, 300)} no longer gives the model {entry.info.id}, so "
            f"{quote(load.request.name)} is not rolled back; load the weights that you want"
        )


def _fetch_key(request: LoadRequest) -> object:
    """The fields that may let one request fetch a model where another for the same id failed."""
    return *request.sources, request.read_timeout, request.retries


def _add_fallback(loading: Loading, request: LoadRequest) -> None:
    loading.fallbacks[_fetch_key(request)] = request
    if len(loading.fallbacks) > _MAX_FALLBACKS:
        del loading.fallbacks[next(iter(loading.fallbacks))]


def as_streamer_error(cause: BaseException) -> StreamerError:
    """Make a new error, so that storing it does not keep a traceback and its index alive."""
    if isinstance(cause, StreamerError):
        return errors.error_for(cause.code, str(cause))
    if isinstance(cause, asyncio.CancelledError):
        return errors.ConflictError(_CANCELLED)
    if isinstance(cause, OSError) and cause.errno in _EXHAUSTED:
        message = f"the daemon ran out: {cause.strerror}; raise its limits, or load less"
        return errors.BudgetError(message)
    logging.getLogger(__name__).error("a load failed unexpectedly", exc_info=cause)
    return StreamerError(f"unexpected {type(cause).__name__}; see the daemon's log")
