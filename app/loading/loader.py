"""Serving a load request: resolve it, then join the model that it names or fetch that model."""

import asyncio
import errno
import itertools
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from streamer.config import Config
from streamer.errors import (
    BudgetError,
    BusyError,
    ConflictError,
    IntegrityError,
    SourceError,
    StreamerError,
    UnreachableError,
    error_for,
    quote,
)
from streamer.formats.index import Index
from streamer.resident.filling import Layout, fill_resident
from streamer.runtime.job import Job, open_job
from streamer.units import KiB
from streamer.urls import redact

from ..logs import event
from ..peers.taking import Peers
from ..schema import LoadRequest
from ..store.budget import Holding, Holdings
from ..store.evictor import Room
from ..store.model import Enquiry, Facts, Label, Loading, Model
from ..store.registry import Registry
from .placement import Placement
from .planning import id_on, study
from .scratch import LoadGuard

TRANSFERS = 4
"""Loads that move bytes at once. Each has a staging pool, which the budgets leave room for."""
_RESOLUTIONS = 16
_SPARES = 16
_PLAN_BYTES = KiB  # For each tensor, while it is planned, read and entered in the table.
_EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)


class Loader:
    def __init__(
        self,
        registry: Registry,
        holdings: Holdings,
        room: Room,
        *,
        config: Config,
        allow: Sequence[str],
        peers: Peers,
        max_loads: int,
    ) -> None:
        self._registry = registry
        self._holdings = holdings
        self._room = room
        self._config = config
        self._allow = allow
        self._peers = peers
        self._max_loads = max_loads
        self._order = itertools.count(1)
        self._resolving = asyncio.Semaphore(_RESOLUTIONS)
        self._resolving_at: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._transferring = asyncio.Semaphore(TRANSFERS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    async def start(
        self, request: LoadRequest, order: int | None = None, reuse: str | None = None
    ) -> Label:
        """Returns once the model has an id and room. It loads whatever becomes of the caller."""
        if self._closed:
            raise UnreachableError("the daemon is stopping; try again once it is back")
        if len(self._tasks) >= self._max_loads:
            raise BusyError(
                f"{len(self._tasks)} loads are running or queued; try again, or raise --max-loads"
            )
        order = next(self._order) if order is None else order
        begun: asyncio.Future[Label | StreamerError] = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._serve(request, order, reuse, begun))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: _report_if_silent(begun))
        result = await asyncio.shield(begun)
        if isinstance(result, StreamerError):
            raise result
        return result

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(
        self,
        request: LoadRequest,
        order: int,
        reuse: str | None,
        begun: asyncio.Future[Label | StreamerError],
    ) -> None:
        own: Model | None = None
        holding: Holding | None = None
        try:
            try:
                async with self._job(request) as job:
                    enquiry = Enquiry(name=request.name, order=order, task=_this_task())
                    with self._registry.enquiring(enquiry):
                        placement, index, layout, facts = await self._study(job, request)
                        if reuse is not None:
                            facts = await self._reused(job, request, index, reuse) or facts
                    self._registry.require_nameable(enquiry, facts.id)
                    model = self._registry.live(facts.id)
                    if model is None:
                        loading = Loading(job.meter, enquiry.task)
                        model = own = Model(facts=facts, tier=placement.tier, loading=loading)
                    elif model.loading is not None:
                        _keep_spare(model.loading, request)
                    name = request.name or facts.id
                    label = self._registry.label(model, name, order, request.pin)
                    label.warnings = job.warnings
                    if own is not None:
                        await job.run(
                            job.guard.check_memory, index.files[0].name, facts.tensors * _PLAN_BYTES
                        )
                        holding = Holding(
                            device=placement.holder, nbytes=facts.bytes, size=layout.size
                        )
                        await self._room.admit(job, holding, quote(facts.source, 300), name)
                    label.polled |= not request.wait
                    begun.set_result(label)
                    if holding is None:
                        return
                    event("loading", id=facts.id, name=name, source=facts.source)
                    await self._fill(job, request, layout, facts, holding)
            except SourceError as failure:
                if own is None or holding is None or not begun.done():
                    raise
                await self._fill_from_spares(own, holding, request, failure)
            assert own is not None
            self._ready(own, holding)
        except (Exception, asyncio.CancelledError) as cause:
            error = _as_streamer_error(cause)
            _log_failure(request, cause, error)
            if holding is not None:
                self._holdings.release(holding)
            if own is not None:
                self._registry.failed(own, error)
            if not begun.done():
                begun.set_result(error)

    @asynccontextmanager
    async def _job(self, request: LoadRequest) -> AsyncIterator[Job]:
        config = self._config
        retries = config.retries if request.retries is None else request.retries
        config = replace(config, timeout=request.read_timeout or config.timeout, retries=retries)
        guard = LoadGuard(self._allow, self._room, self._holdings, request.name or "")
        try:
            async with open_job(config, guard) as guard.job:
                yield guard.job
        finally:
            guard.release()

    async def _study(
        self, job: Job, request: LoadRequest
    ) -> tuple[Placement, Index, Layout, Facts]:
        """One silent server takes only half the turns, so that others' loads go on."""
        server = "/".join(redact(request.sources[0]).split("/")[:3])
        share = self._resolving_at.setdefault(server, asyncio.Semaphore(_RESOLUTIONS // 2))
        async with share, self._resolving:
            return await study(job, request)

    async def _reused(self, job: Job, request: LoadRequest, index: Index, gpu: str) -> Facts | None:
        """Those of the model that the request would give on this GPU, if it is there already."""
        uuid = gpu.removeprefix("GPU-")
        there = {m.facts.device for m in self._registry.models if m.facts.gpu_uuid == uuid}
        if not there:
            return None
        model = self._registry.live(await job.run(id_on, there.pop(), request, index))
        return model.facts if model is not None and model.tier == "gpu" else None

    async def _fill(
        self,
        job: Job,
        request: LoadRequest,
        layout: Layout,
        facts: Facts,
        holding: Holding,
    ) -> None:
        async with self._transferring:
            allocate = partial(self._room.allocate, holding)
            # What was encrypted at rest does not cross the network unasked in the clear.
            secret = request.secret is not None
            peers = None if secret else self._peers.replica_of(facts, layout)
            holding.table = await fill_resident(job, layout, allocate, peers)

    async def _fill_from_spares(
        self, model: Model, holding: Holding, failed: LoadRequest, error: SourceError
    ) -> None:
        """One request's expired signature or impatience must not fail those that joined it."""
        loading, tried = model.loading, {_way(failed)}
        assert loading is not None
        while loading.spares:
            way, request = loading.spares.popitem()
            if way in tried:
                continue
            tried.add(way)
            event("handed_over", logging.WARNING, id=model.id, message=str(error))
            try:
                async with self._job(request) as job:
                    loading.meter = job.meter
                    _, _, layout, facts = await self._study(job, request)
                    if facts.id != model.id:
                        raise IntegrityError(
                            f"{quote(facts.source, 300)} changed during the load; load it again"
                        )
                    await self._fill(job, request, layout, facts, holding)
                return
            except SourceError as latest:
                error = latest
        raise error

    def _ready(self, model: Model, holding: Holding) -> None:
        self._registry.ready(model, holding)
        assert model.stats is not None
        event(
            "loaded",
            id=model.id,
            tier=model.tier,
            bytes=model.facts.bytes,
            seconds=round(model.stats.seconds, 3),
            retries=model.stats.retries,
        )


def _this_task() -> asyncio.Task[None]:
    task = asyncio.current_task()
    assert task is not None
    return task


def _way(request: LoadRequest) -> object:
    """What may let one request fetch a model where another for the same id could not."""
    return *request.sources, request.read_timeout, request.retries


def _keep_spare(loading: Loading, request: LoadRequest) -> None:
    loading.spares[_way(request)] = request
    if len(loading.spares) > _SPARES:
        del loading.spares[next(iter(loading.spares))]


def _report_if_silent(begun: asyncio.Future[Label | StreamerError]) -> None:
    """A task that is cancelled before its first step reports nothing."""
    if not begun.done():
        begun.set_result(_cancelled())


def _cancelled() -> StreamerError:
    return ConflictError("the load was cancelled")


def _log_failure(request: LoadRequest, cause: BaseException, error: StreamerError) -> None:
    if isinstance(cause, asyncio.CancelledError):
        event("cancelled", source=request.shown)
    else:
        event("failed", logging.WARNING, source=request.shown, code=error.code, message=str(error))


def _as_streamer_error(cause: BaseException) -> StreamerError:
    """A fresh error, so that one kept in the registry keeps no traceback and no index."""
    if isinstance(cause, StreamerError):
        return error_for(cause.code, str(cause))
    if isinstance(cause, asyncio.CancelledError):
        return _cancelled()
    if isinstance(cause, OSError) and cause.errno in _EXHAUSTED:
        return BudgetError(f"the daemon ran out: {cause.strerror}; raise its limits, or load less")
    logging.getLogger(__name__).error("a load failed unexpectedly", exc_info=cause)
    return StreamerError(f"unexpected {type(cause).__name__}; see the daemon's log")
