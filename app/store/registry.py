"""The lifecycle of models and names. It runs on the event loop, and never awaits mid-change."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from streamer.errors import ConflictError, OptionError, StreamerError, UnknownModelError, quote

from ..logs import event
from .budget import Allocation, MemoryBudget
from .model import Alias, Model, PendingRequest

_FAILURES_KEPT = 100


class Registry:
    """Every model and its aliases. A model stays for as long as it has one.

    A name has at most one ready alias. New weights take the name over only once they are ready.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.aliases: list[Alias] = []
        self.write_state: Callable[[list[Alias]], Awaitable[None]] | None = None
        self._pending: list[PendingRequest] = []
        self._cancelled_tasks: set[asyncio.Task[None]] = set()
        self._last_write: asyncio.Task[None] | None = None
        self._write_queued = False

    @property
    def models(self) -> list[Model]:
        return list(dict.fromkeys(alias.model for alias in self.aliases))

    def live(self, model_id: str) -> Model | None:
        return next((m for m in self.models if m.id == model_id and m.state != "failed"), None)

    def movable(self) -> list[Model]:
        """The models that are ready, idle and unpinned, least recently used first."""
        pinned = {alias.model for alias in self.aliases if alias.pinned}
        idle = [
            m for m in self.models if m.allocation and not m.allocation.in_use and m not in pinned
        ]
        return sorted(idle, key=lambda model: model.last_used)

    def find(self, name: str) -> Alias:
        """By name or by id: the ready alias if there is one, or else the latest."""
        return max(self._require(name), key=lambda it: (it.model.state == "ready", it.order))

    def latest(self, name: str) -> Alias:
        """By name or by id: the latest request's alias, preferring a model that has not failed."""
        alive = self.live(name)
        return max(self._require(name), key=lambda it: (it.model is alive, it.order))

    async def when_ready(self, name: str) -> Alias:
        while (pending := self._pending_for(name)) and not self._lookup(name):
            await pending[0].ended.wait()
        while (alias := self.find(name)).model.state != "ready":
            await alias.ended.wait()
            if not self._outlives_alias(name, alias):
                await alias.wait_until_ready()
        return alias

    async def follow(self, alias: Alias, name: str, seconds: float) -> AsyncIterator[Alias]:
        """Yield at intervals while the load that `name` asked for runs, and once when it ends."""
        while True:
            if self._outlives_alias(name, alias):
                alias = self.latest(name)
            ended = alias.ended.is_set()
            yield alias
            if ended:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(alias.ended.wait(), seconds)

    @contextmanager
    def lease(self, model: Model) -> Iterator[Allocation]:
        """Count a client of a ready model. Do not await between finding the model and this call."""
        allocation = model.allocation
        assert allocation is not None
        with self.budget.using(allocation):
            model.leases += 1
            try:
                yield allocation
            finally:
                model.leases -= 1
                model.last_used = time.monotonic()

    @contextmanager
    def pending(self, request: PendingRequest) -> Iterator[None]:
        """While the body runs, clients can wait for the request's name, or unload it."""
        request.overtaken_by = self.overtaker(request.name, request.order)
        self._pending.append(request)
        try:
            yield
        finally:
            self._pending.remove(request)
            request.ended.set()

    def overtaker(self, name: str | None, order: int) -> str | None:
        """The id of the ready model that a later request has put under a name."""
        later = (it.model for it in self.aliases if it.name == name and it.order > order)
        return next((model.id for model in later if model.state == "ready"), None)

    def require_nameable(self, request: PendingRequest, model_id: str) -> None:
        if request.name in {model.id for model in self.models} - {model_id}:
            raise OptionError(f"{quote(request.name)} is another model's id; choose another name")
        if request.overtaken_by not in (None, model_id):
            raise ConflictError(
                f"a later request has given {quote(request.name)} to the model "
                f"{request.overtaken_by}; load again to take the name back"
            )

    def add_alias(self, model: Model, name: str, order: int, pin: bool | None = None) -> Alias:
        """Give a model a name. Without `pin`, the name stays pinned or unpinned as it was."""
        same_name = [alias for alias in self.aliases if alias.name == name]
        alias = next((alias for alias in same_name if alias.model is model), None)
        if alias is None:
            self.aliases.append(alias := Alias(name=name, model=model, order=order))
        alias.order = max(alias.order, order)
        alias.pinned = any(it.pinned for it in same_name) if pin is None else pin
        model.last_used = time.monotonic()
        self._remove([it for it in same_name if it.model.state == "failed"])
        if model.state == "ready":
            self._take_name(alias)
        return alias

    def unpin(self, aliases: list[Alias]) -> None:
        for alias in aliases:
            alias.pinned = False
        self.save()

    def ready(self, model: Model) -> None:
        assert model.loading is not None
        model.stats = model.loading.meter.snapshot(done=True)
        model.allocation, model.loading = model.loading.allocation, None
        model.last_used = time.monotonic()
        aliases = self._aliases_of(model)
        for alias in aliases:
            self._take_name(alias)
        if not aliases:  # It was unloaded just as it finished.
            self.budget.release(model.allocation)

    def failed(self, model: Model, error: StreamerError) -> None:
        assert model.loading is not None
        model.stats = model.loading.meter.snapshot()
        self.budget.release(model.loading.allocation)
        model.error, model.loading = error, None
        for alias in self._aliases_of(model):
            alias.ended.set()
        self._remove([alias for alias in self._aliases_of(model) if not alias.polled])
        self._remove([it for it in self.aliases if it.model.state == "failed"][:-_FAILURES_KEPT])

    def move(self, model: Model, allocation: Allocation) -> None:
        """Swap a ready model's weights for a copy in another tier."""
        assert model.allocation is not None
        self.budget.release(model.allocation)
        model.allocation, model.tier = allocation, allocation.tier
        self.save()
        event("demoted", id=model.id, bytes=allocation.nbytes)

    def evict(self, models: set[Model]) -> None:
        self._remove([alias for alias in self.aliases if alias.model in models], "evicted")

    async def unload(self, name: str, *, force: bool = False) -> Alias | None:
        """Remove a name, or all the names of an id. Returns once the memory is freed."""
        pending = self._pending_for(name)
        aliases = self._lookup(name) if pending else self._require(name)
        shown = self.find(name) if aliases else None
        for model in {alias.model for alias in aliases}:
            if model.clients and not force and set(self._aliases_of(model)) <= set(aliases):
                raise ConflictError(
                    f"{quote(name)} has {model.clients} attached clients; let them drop their "
                    "tensors, or force it (they keep what they have)"
                )
        self._remove(aliases)
        for request in pending:
            self._cancel(request.task)
        await self.wait_until_freed()
        return shown

    async def wait_until_freed(self) -> None:
        """Wait for cancelled loads to unwind, and for unloaded memory to be freed."""
        if self._cancelled_tasks:
            await asyncio.wait(set(self._cancelled_tasks))
        await self.budget.wait_until_freed()

    def save(self) -> None:
        """Queue a write of the state. Writes run in turn, and each covers all earlier changes."""
        if self.write_state and not self._write_queued:
            self._write_queued = True
            self._last_write = asyncio.create_task(self._write_after(self._last_write))

    async def wait_until_saved(self) -> None:
        """Call before telling a client anything, so that a restart cannot undo what it was told."""
        if self._last_write and not self._last_write.done():
            await asyncio.wait([self._last_write])

    async def _write_after(self, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await asyncio.wait([previous])
        self._write_queued = False
        assert self.write_state is not None
        await self.write_state(self.aliases)

    def _pending_for(self, name: str) -> list[PendingRequest]:
        return [request for request in self._pending if request.name == name]

    def _lookup(self, name: str) -> list[Alias]:
        by_id = [alias for alias in self.aliases if alias.model.id == name]
        return by_id or [alias for alias in self.aliases if alias.name == name]

    def _require(self, name: str) -> list[Alias]:
        if aliases := self._lookup(name):
            return aliases
        raise UnknownModelError(f"no model is called {quote(name)}; see `streamer ls`")

    def _aliases_of(self, model: Model) -> list[Alias]:
        return [alias for alias in self.aliases if alias.model is model]

    def _outlives_alias(self, name: str, alias: Alias) -> bool:
        """Whether `name` is the id of a model that goes on loading, without this alias."""
        return alias.cancelled and self.live(name) is alias.model

    def _take_name(self, alias: Alias) -> None:
        alias.ended.set()
        same_name = [it for it in self.aliases if it.name == alias.name]
        rivals = [it for it in same_name if it.model.state == "ready"]
        # Cancel earlier requests too, or one could evict these weights and then take their name.
        rivals += [it for it in same_name if it.model.loading and it.order < alias.order]
        for request in self._pending_for(alias.name):
            if request.order < alias.order:
                request.overtaken_by = alias.model.id
        self._remove(sorted(rivals, key=lambda it: it.order)[:-1], "replaced")

    def _remove(self, aliases: list[Alias], why: str = "unloaded") -> None:
        for alias in aliases:
            self.aliases.remove(alias)
            alias.cancelled = not alias.ended.is_set()
            alias.ended.set()
        self.save()
        for model in {it.model for it in aliases} - {it.model for it in self.aliases}:
            if model.allocation is not None:
                self.budget.release(model.allocation)
                event(why, id=model.id, bytes=model.info.bytes)
            elif model.loading is not None:
                self._cancel(model.loading.task)

    def _cancel(self, task: asyncio.Task[None]) -> None:
        task.cancel()
        self._cancelled_tasks.add(task)
        task.add_done_callback(self._cancelled_tasks.discard)
