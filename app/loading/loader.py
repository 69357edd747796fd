"""Serving a load request: plan it, then join the model that it names or fetch that model."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from streamer import errors
from streamer.config import Config
from streamer.devices import HOST
from streamer.errors import SourceError, quote, quote_all
from streamer.resident.filling import fill_resident, model_id
from streamer.runtime.job import Job, open_job
from streamer.units import GiB, KiB

from ..logs import event
from ..peers.deltas import shared_deltas, update_in
from ..peers.swarm import Swarm
from ..schema import LoadRequest
from ..store.evictor import Evictor
from ..store.model import Alias, Loading, Model, NamesOthers, PendingRequest
from ..store.progress import Progress
from ..store.refreshes import family_of, freshness_of, refreshed_id
from .files import reading_files
from .held import digest_held, note_digest
from .limits import Limits
from .outcomes import CANCELLED, RecentFailures, as_streamer_error, report_failed, report_loaded
from .planning import FindIndex, LoadPlan, plan_load, weigh_without_key
from .requests import Intent, Load
from .scratch import LoadGuard

_MAX_FALLBACKS = 16
_PLAN_BYTES = KiB  # For each tensor, while it is planned, read and entered in the table.
_KEY_BYTES = GiB  # The most that deriving a key usually takes.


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
        self.failures = RecentFailures()
        self._orders = itertools.count(1)
        self._limits = Limits(self.max_loads)
        self._tasks: dict[asyncio.Task[None], Load] = {}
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
        load = Load(request, order, reuse, intent or Intent(), files, end, stamp)
        self._tasks[task := asyncio.create_task(self._serve(load))] = load
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(lambda _: end())
        outcomes: list[asyncio.Future[Any]] = [load.admitted, task]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not load.admitted.done():
            # A task that is cancelled before its first step records no error.
            raise load.error or errors.ConflictError(CANCELLED)
        return load.admitted.result()

    async def close(self) -> None:
        self._closed = True
        for task in (tasks := [*self._tasks, *self._digests]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _holds(self, origin: str) -> bool:
        return any(it.info.origin == origin and not it.error for it in self.registry.models)

    async def _serve(self, load: Load) -> None:
        try:
            try:
                while not load.admitted.done():
                    await self._join_or_fetch(load)
            except SourceError as error:
                await self._fetch_with_fallbacks(load, error)
            self._succeed(load)
        except (Exception, asyncio.CancelledError) as cause:
            self._fail(load, cause)

    async def _join_or_fetch(self, load: Load) -> None:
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

            async with reading_files(job, self.evictor, load, request, plan, self._succeed):
                if load.model:
                    event("loading", id=info.id, name=alias.name, source=info.source)
                    await self._fetch(job, load, plan, model)

    async def _fetch_with_fallbacks(self, load: Load, error: SourceError) -> None:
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
                    async with reading_files(job, self.evictor, load, request, plan, self._succeed):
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

    async def _fetch(self, job: Job, load: Load, plan: LoadPlan, model: Model) -> None:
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
            model.digest = await digest_held(job, model.info, allocation)
            _require_exactly(load, model.id, model)

    def _succeed(self, load: Load) -> None:
        load.end()
        self.failures.forget(load.request)
        model, load.model = load.model, None
        if model is None:
            return
        if load.stamp:
            self.registry.refreshes.record(load.files, load.stamp)
        self.registry.ready(model)
        names = [alias.name for alias in self.registry.aliases.of(model)]
        report_loaded(model, names)
        if model.info.weak and not model.digest:
            task = asyncio.create_task(note_digest(self.registry, self.config, model, names))
            self._digests.add(task)
            task.add_done_callback(self._digests.discard)
            self.registry.await_when_freeing(task)  # It holds the memory open until it ends.

    def _fail(self, load: Load, cause: BaseException) -> None:
        error = load.error = as_streamer_error(cause)
        request, model = load.request, load.model
        if model:
            self.registry.failed(model, error)
        if isinstance(cause, asyncio.CancelledError):
            return event("cancelled", name=request.name, source=request.redacted)
        report_failed(request, error)
        self.failures.forget(request)
        if not (model and self.registry.aliases.count(model)):
            self.failures.add(load, error)


def _require_exactly(load: Load, model_id: str, model: Model | None) -> None:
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
