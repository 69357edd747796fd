"""Serving a load request: plan it, then join the model that it names or fetch that model."""

import asyncio
import errno
import itertools
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from prometheus_client import Counter, Histogram

from streamer import errors
from streamer.config import Config
from streamer.errors import SourceError, StreamerError, quote
from streamer.resident.filling import fill_resident, model_id
from streamer.runtime.job import Job, open_job
from streamer.units import KiB
from streamer.urls import redact

from ..logs import METRICS, event
from ..peers.source import open_peers
from ..schema import LoadRequest
from ..store.budget import Allocation
from ..store.evictor import Evictor
from ..store.model import Alias, Loading, Model, PendingRequest
from .planning import LoadPlan, plan_load
from .scratch import LoadGuard

MAX_TRANSFERS = 4
"""Loads that move bytes at once. Each has a staging pool, which the budgets leave room for."""
_MAX_PLANNING = 16
_MAX_FALLBACKS = 16
_PLAN_BYTES = KiB  # For each tensor, while it is planned, read and entered in the table.
_EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)
_CANCELLED = "the load was cancelled"

_FAILURES = Counter("streamer_load_failures", "Failed loads.", ["code"], registry=METRICS)
_BYTES = Counter("streamer_loaded_bytes", "Weights loaded.", registry=METRICS)
_RETRIES = Counter("streamer_read_retries", "Retries in finished loads.", registry=METRICS)
_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_TIME = Histogram("streamer_load_seconds", "Time of each load.", buckets=_BUCKETS, registry=METRICS)


@dataclass
class _Load:
    request: LoadRequest
    order: int
    reuse: str | None
    admitted: asyncio.Future[Alias] = field(default_factory=asyncio.Future)
    model: Model | None = None
    """The model that this request fetches. `None` if it has joined one that was there."""
    error: StreamerError | None = None


@dataclass
class Loader:
    evictor: Evictor
    config: Config
    allow: Sequence[str]
    peers: Sequence[str]
    token: str | None = field(repr=False)
    max_loads: int

    def __post_init__(self) -> None:
        self.registry = self.evictor.registry
        self._orders = itertools.count(1)
        self._planning = asyncio.Semaphore(_MAX_PLANNING)
        self._planning_at: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._transferring = asyncio.Semaphore(MAX_TRANSFERS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    async def start(
        self, request: LoadRequest, order: int | None = None, reuse: str | None = None
    ) -> Alias:
        """Return once the model has an id and room. The load goes on if the caller is cancelled."""
        if self._closed:
            raise errors.UnreachableError("the daemon is stopping; try again once it is back")
        if len(self._tasks) >= self.max_loads:
            raise errors.BusyError(
                f"{len(self._tasks)} loads are running or queued; try again, or raise --max-loads"
            )
        load = _Load(request, next(self._orders) if order is None else order, reuse)
        self._tasks.add(task := asyncio.create_task(self._serve(load)))
        task.add_done_callback(self._tasks.discard)
        outcomes: list[asyncio.Future[Any]] = [load.admitted, task]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not load.admitted.done():
            # A task that is cancelled before its first step records no error.
            raise load.error or errors.ConflictError(_CANCELLED)
        return load.admitted.result()

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, load: _Load) -> None:
        try:
            try:
                await self._join_or_fetch(load)
            except SourceError as error:
                await self._fetch_with_fallbacks(load, error)
            if load.model:
                self._succeed(load.model)
        except (Exception, asyncio.CancelledError) as cause:
            self._fail(load, cause)

    async def _join_or_fetch(self, load: _Load) -> None:
        request, registry, task = load.request, self.registry, asyncio.current_task()
        assert task is not None
        pending = PendingRequest(name=request.name, order=load.order, task=task)
        async with self._open_job(request) as job:
            with registry.pending(pending):
                plan = await self._plan(job, request)
                reused = await self._model_on_gpu(job, plan, load.reuse) if load.reuse else None
            info = reused.info if reused else plan.info
            registry.require_nameable(pending, info.id)

            model = registry.live(info.id)
            if model is None:
                loading = Loading(job.meter, task, plan.allocation)
                model = load.model = Model(info=info, tier=plan.allocation.tier, loading=loading)
            elif model.loading is not None:
                _add_fallback(model.loading, request)
            alias = registry.add_alias(model, request.name or info.id, load.order, request.pin)
            alias.warnings = job.warnings

            if load.model:
                first_file = plan.source_index.files[0].name
                await job.run(job.claim_memory, first_file, info.tensors * _PLAN_BYTES)
                await self.evictor.admit(job, plan.allocation, quote(info.source, 300), alias.name)
            alias.polled |= not request.wait
            load.admitted.set_result(alias)

            if load.model:
                event("loading", id=info.id, name=alias.name, source=info.source)
                await self._fetch(job, plan, plan.allocation)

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
                async with self._open_job(request) as job:
                    model.loading.meter = job.meter
                    plan = await self._plan(job, request)
                    if plan.info.id != model.id:
                        raise errors.IntegrityError(
                            f"{quote(plan.info.source, 300)} changed during the load; load it again"
                        )
                    return await self._fetch(job, plan, model.loading.allocation)
            except SourceError as latest:
                error = latest
        raise error

    @asynccontextmanager
    async def _open_job(self, request: LoadRequest) -> AsyncIterator[Job]:
        config = self.config
        retries = config.retries if request.retries is None else request.retries
        config = replace(config, timeout=request.read_timeout or config.timeout, retries=retries)
        guard = LoadGuard(self.allow, self.evictor, request.name or "")
        try:
            async with open_job(config, guard) as guard.job:
                yield guard.job
        finally:
            guard.release()

    async def _plan(self, job: Job, request: LoadRequest) -> LoadPlan:
        # Give one server at most half the slots, so that a silent one does not block the others.
        server = "/".join(redact(request.sources[0]).split("/")[:3])
        server_slots = self._planning_at.setdefault(server, asyncio.Semaphore(_MAX_PLANNING // 2))
        async with server_slots, self._planning:
            plan = await plan_load(job, request)
        assert isinstance(job.guard, LoadGuard)
        job.guard.release()
        return plan

    async def _model_on_gpu(self, job: Job, plan: LoadPlan, gpu: str) -> Model | None:
        """The model with the same weights on the GPU `GPU-<uuid>`, if it is there already."""
        uuid = gpu.removeprefix("GPU-")
        device = next(
            (m.info.device for m in self.registry.models if m.info.gpu_uuid == uuid), None
        )
        if device is None:
            return None
        model = self.registry.live(await job.run(model_id, plan.source_index, plan.spec, device))
        return model if model and model.tier == "gpu" else None

    async def _fetch(self, job: Job, plan: LoadPlan, allocation: Allocation) -> None:
        peers = None
        # Do not ask peers for an encrypted model, since they would send it decrypted.
        if self.peers and plan.layout.size and plan.spec.key is None:
            peers = partial(open_peers, self.peers, self.token, plan.info, plan.layout)
        async with self._transferring:
            allocate = partial(self.evictor.allocate, allocation)
            allocation.table = await fill_resident(job, plan.layout, allocate, peers)

    def _succeed(self, model: Model) -> None:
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
        event("loaded", id=model.id, tier=model.tier, bytes=size, seconds=seconds, retries=retries)

    def _fail(self, load: _Load, cause: BaseException) -> None:
        error = load.error = _as_streamer_error(cause)
        source = load.request.redacted
        if isinstance(cause, asyncio.CancelledError):
            event("cancelled", source=source)
        else:
            _FAILURES.labels(error.code).inc()
            event("failed", logging.WARNING, source=source, code=error.code, message=str(error))
        if load.model:
            self.registry.failed(load.model, error)


def _fetch_key(request: LoadRequest) -> object:
    """The fields that may let one request fetch a model where another for the same id failed."""
    return *request.sources, request.read_timeout, request.retries


def _add_fallback(loading: Loading, request: LoadRequest) -> None:
    loading.fallbacks[_fetch_key(request)] = request
    if len(loading.fallbacks) > _MAX_FALLBACKS:
        del loading.fallbacks[next(iter(loading.fallbacks))]


def _as_streamer_error(cause: BaseException) -> StreamerError:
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
