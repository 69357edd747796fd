"""The lifecycle of models and names. It runs on the event loop, and never awaits mid-change."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from streamer.errors import (
    StreamerError,
)
from streamer.protocol.status import ModelStatus

from ..logs import event
from .budget import Allocation, MemoryBudget
from .catalog import Catalog
from .model import Alias, Files, Model, PendingRequest
from .saving import Saver

_FAILURES_KEPT = 100
_EVICTED_AT_ONCE = 8


class Registry(Catalog):
    """Every model and its aliases. A model stays for as long as it has one.

    A name has at most one ready alias. New weights take the name over only once they are ready.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        super().__init__()
        self.budget, self.saver = budget, Saver(self.aliases)
        self.watchers: dict[str, set[Callable[[ModelStatus], object]]] = {}
        """By name: what is called each time that it moves."""
        self._freeing_tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def lease(self, alias: Alias) -> Iterator[Allocation]:
        """Count a client of a model. Do not await between finding the alias and this call."""
        model = alias.model
        allocation = model.loading.allocation if model.loading else model.allocation
        assert allocation is not None
        with self.budget.using(allocation):
            model.leases += 1
            alias.leases += 1
            try:
                yield allocation
            finally:
                model.leases -= 1
                alias.leases -= 1
                model.last_used = time.monotonic()

    @contextmanager
    def pending(self, request: PendingRequest) -> Iterator[None]:
        """While the body runs, clients can wait for the request's name, or unload it."""
        request.overtaken_by = self.overtaker(request.name, request.order)
        self.pending_requests.append(request)
        try:
            yield
        finally:
            self.pending_requests.remove(request)
            request.ended.set()

    def add_alias(
        self,
        model: Model,
        name: str,
        order: int,
        pin: bool | None = None,
        cause: str = "load",
        files: Files | None = None,
    ) -> Alias:
        """Give a model a name. Without `pin` or `files`, the name keeps what it has of them."""
        same_name = self.aliases.named(name)
        alias = next((alias for alias in same_name if alias.model is model), None)
        if alias is None:
            alias = Alias(name=name, model=model, order=order)
            alias.temporary = alias.is_id and bool(
                self.aliases.count(model) or self.stale_copies(model)
            )
            self.aliases.add(alias)
        if order >= alias.order:
            alias.order, alias.cause = order, cause
        if files and files is not alias.files:
            self._take_files(alias)
            self.give_files(alias, files)
        alias.pinned = any(it.pinned for it in same_name) if pin is None else pin
        model.used_unnamed |= alias.is_id
        model.last_used = time.monotonic()
        self._remove([it for it in same_name if it.model.state == "failed"])
        if model.state == "ready":
            self._take_name(alias, is_new=not alias.ended.is_set())
            self._drop_if_temporary(alias)
        return alias

    def adopt(self, alias: Alias) -> None:
        """Add a name that an earlier daemon gave to a model that is ready."""
        alias.model.used_unnamed |= alias.is_id
        alias.ended.set()
        self.aliases.add(alias)
        if not (alias.is_id or alias.kept):
            self.history.record(alias)

    def give_files(self, alias: Alias, files: Files | None) -> None:
        """The budget counts them already, and does until their last name lets go of them."""
        old, alias.files = alias.files, files
        if files:
            files.owners += 1
        if old:
            old.owners -= 1
            if not old.owners:
                self.budget.release(old.allocation)
        self.save()

    def drop_previous(self, name: str) -> None:
        if kept := self.aliases.kept.get(name):
            self._remove([kept], "replaced")

    def stop_following(self, name: str) -> None:
        if follow := self.follows.pop(name, None):
            follow.tried.set()
            if follow.task:
                follow.task.cancel()
            event("following_ended", name=name, source=follow.request.redacted)
            self.save()

    def unpin(self, aliases: list[Alias]) -> None:
        for alias in aliases:
            alias.pinned = False
        self.save()

    def ready(self, model: Model) -> None:
        assert model.loading is not None
        stale = [alias for it in self.stale_copies(model) for alias in self.aliases.of(it)]
        waiting = [alias for alias in stale if not alias.ended.is_set()]
        for alias in stale:
            if not alias.kept:
                self._inherit(model, alias)
        model.stats = model.loading.progress.stats(done=True)
        model.allocation, model.loading = model.loading.allocation, None
        model.last_used = time.monotonic()
        aliases = self.aliases.of(model)
        for alias in aliases:
            self._take_name(alias)
        for alias in aliases:
            self._drop_if_temporary(alias)
        if not aliases:  # It was unloaded just as it finished.
            self.budget.release(model.allocation)
        self._remove(
            [it for old in {it.model for it in stale} for it in self.aliases.of(old)], "replaced"
        )
        for alias in waiting:  # Whoever waited for a stale copy gets this model instead.
            alias.name = model.id if alias.is_id else alias.name
            alias.model, alias.cancelled = model, False

    def failed(self, model: Model, error: StreamerError) -> None:
        assert model.loading is not None
        model.stats = model.loading.progress.stats()
        self.budget.release(model.loading.allocation)
        model.error, model.loading = error, None
        for alias in self.aliases.of(model):
            alias.ended.set()
            self._take_files(alias)
        self._remove([alias for alias in self.aliases.of(model) if not alias.polled])
        self._remove([it for it in self.aliases if it.model.error][:-_FAILURES_KEPT])

    def move(self, model: Model, allocation: Allocation) -> None:
        """Swap a ready model's weights for a copy in another tier."""
        assert model.allocation is not None
        self.budget.release(model.allocation)
        model.allocation, model.tier = allocation, allocation.tier
        self.save()
        event("demoted", id=model.id, bytes=allocation.nbytes)

    def evict(self, models: Iterable[Model]) -> None:
        """All lose their names now. They are logged and freed in batches, to let probes in."""
        aliases = [it for model in models for it in self.aliases.of(model)]
        previous = filter(None, (self.aliases.kept.get(it.name) for it in aliases))
        lost = list(self._unname(list(dict.fromkeys([*aliases, *previous]))).items())
        self.history.prune(self.aliases.names, len(self.aliases.names))

        def free_batch(start: int) -> None:
            for model, names in lost[start : start + _EVICTED_AT_ONCE]:
                self._let_go(model, names, "evicted")

        async def free_the_rest() -> None:
            for start in range(_EVICTED_AT_ONCE, len(lost), _EVICTED_AT_ONCE):
                free_batch(start)
                await asyncio.sleep(0)

        free_batch(0)
        if len(lost) > _EVICTED_AT_ONCE:
            self.await_when_freeing(asyncio.create_task(free_the_rest()))

    async def unload(self, name: str, *, force: bool = False) -> Alias | None:
        """Remove a name, or all the names of an id. Returns once the memory is freed."""
        pending, followed = self._pending_for(name), name in self.follows
        is_known = pending or followed or self.history.of(name)
        aliases = self.lookup(name) if is_known else self._require(name)
        shown = self.find(name) if aliases else None
        if not force:
            self._require_unused(name, aliases)
        held = [it.name for it in aliases if it is self.aliases.holder(it.name)]
        self._remove(aliases)
        for gone in {name, *held, *(it.name for it in aliases if not self.aliases.named(it.name))}:
            self.stop_following(gone)
            self.drop_previous(gone)
            self.history.entries.pop(gone, None)
        for request in pending:
            self._cancel(request.task)
        await self.wait_until_freed()
        if not (aliases or pending or followed):  # Only the history of an evicted name was left.
            self._require(name)
        return shown

    async def wait_until_freed(self) -> None:
        """Wait for cancelled loads to unwind, and for unloaded memory to be freed."""
        if self._freeing_tasks:
            await asyncio.wait(set(self._freeing_tasks))
        await self.budget.wait_until_freed()

    def save(self) -> None:
        self.saver.queue()

    async def wait_until_saved(self) -> None:
        """Call before telling a client anything, so that a restart cannot undo what it was told."""
        await self.saver.wait()

    def _inherit(self, model: Model, stale: Alias) -> None:
        """Give a model that is about to be ready a stale copy's name, or the pin of its id."""
        name = model.id if stale.is_id else stale.name
        heir = next((it for it in self.aliases.named(name) if it.model is model), None)
        if heir is None:
            heir = self.add_alias(model, name, stale.order, stale.pinned, stale.cause)
        heir.order = max(heir.order, stale.order)
        heir.pinned |= stale.pinned and stale.is_id
        heir.temporary &= stale.temporary

    def _drop_if_temporary(self, alias: Alias) -> None:
        is_spare = alias.temporary and not alias.pinned and self.aliases.count(alias.model) > 1
        if is_spare and alias in self.aliases.named(alias.name):
            self._unname([alias])

    def _take_name(self, alias: Alias, *, is_new: bool = False) -> None:
        """`is_new` if no other line of the log will say that its model has this name."""
        moved = not alias.ended.is_set()
        alias.ended.set()
        same_name = self.aliases.named(alias.name)
        others = [it for it in same_name if it is not alias]
        holder = next((it for it in others if it.model.state == "ready"), None)
        # Cancel earlier requests too, or one could evict these weights and then take their name.
        losers = [it for it in others if it.model.loading and it.order < alias.order]
        for request in self._pending_for(alias.name):
            if request.order < alias.order:
                request.overtaken_by = alias.model.id
        if holder and holder.order > alias.order:
            return self._remove([*losers, alias], "replaced")
        if holder or (is_new and not alias.is_id):
            log_move(alias.name, holder.model.id if holder else None, alias.model.id)
        if alias.is_id:
            return self._remove([*losers, holder] if holder else losers, "replaced")
        self.history.record(alias)
        self._override_following(alias, holder)
        if holder:
            self.drop_previous(alias.name)
            if self.history.keeps_previous(alias.name):
                self.aliases.keep(holder)
            else:
                losers.append(holder)
        self._remove(losers, "replaced")
        for notify in self.watchers.get(alias.name, ()) if moved else ():
            notify(self.status(alias))

    def _override_following(self, alias: Alias, holder: Alias | None) -> None:
        """A rollback makes a name skip the newest version. Another request ends its following."""
        follow = self.follows.get(alias.name)
        if follow is None or follow.order >= alias.order:
            return
        if alias.cause != "rollback":
            return self.stop_following(alias.name)
        follow.order, follow.skipped = alias.order, follow.newest or follow.held(holder)

    def _remove(self, aliases: list[Alias], why: str = "unloaded") -> None:
        for model, lost in self._unname(aliases).items():
            self._let_go(model, lost, why)

    def _unname(self, aliases: list[Alias]) -> dict[Model, list[str]]:
        names: dict[Model, list[str]] = {}
        for alias in aliases:
            self.aliases.remove(alias)
            alias.cancelled = not alias.ended.is_set()
            alias.ended.set()
            self._take_files(alias)
            names.setdefault(alias.model, []).append(alias.name)
        self.save()
        return names

    def _take_files(self, alias: Alias) -> None:
        self.give_files(alias, None)
        if alias.reading:
            alias.reading.cancel()

    def _let_go(self, model: Model, lost: list[str], why: str) -> None:
        """Log the names that a model has lost, and free it if they were its last."""
        if self.aliases.of(model):
            for name in lost if why == "unloaded" and model.allocation else ():
                log_move(name, model.id, None)
        elif model.allocation is not None:
            self.budget.release(model.allocation)
            event(why, id=model.id, name=lost[0], names=lost, bytes=model.info.bytes)
        elif model.loading is not None:
            self._cancel(model.loading.task)

    def _cancel(self, task: asyncio.Task[None]) -> None:
        task.cancel()
        self.await_when_freeing(task)

    def await_when_freeing(self, task: asyncio.Task[None]) -> None:
        self._freeing_tasks.add(task)
        task.add_done_callback(self._freeing_tasks.discard)


def log_move(name: str, old_id: str | None, new_id: str | None, level: int = logging.INFO) -> None:
    event("name_moved", level, name=name, old_id=old_id, id=new_id)
