"""Admitting weights to a tier, and demoting or evicting others to make room for them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from streamer.devices import HOST, Device
from streamer.errors import BudgetError, StreamerError, quote
from streamer.resident.filling import copy_to_host, new_segment
from streamer.resident.segments import HostSegment, MemfdSegment, Segment
from streamer.runtime.job import Job
from streamer.units import MiB, format_size

from ..logs import event
from .budget import Allocation
from .model import Alias, Model
from .registry import Registry
from .state import StateDir

_NEVER_LENT = 64 * MiB  # Of the headroom, for threads and sockets.


class Evictor:
    def __init__(self, registry: Registry, state: StateDir | None) -> None:
        self.registry, self.budget, self._state = registry, registry.budget, state
        # Admit one load at a time on each device, or it could take the room that another has made.
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._demotions: dict[str, tuple[Allocation, int]] = {}
        """By GPU: what waits for a model to move to the host, and the bytes that this will free."""

    async def admit(self, job: Job, wanted: Allocation, subject: str, name: str) -> None:
        """Count `wanted`, or raise `BudgetError`. The model now called `name` is evicted last."""
        if self._fits_beside_demotion(wanted):
            return self.budget.add(wanted)
        async with self._locks[wanted.device.name]:
            while self._shortfall(wanted) > 0:
                await self.registry.wait_until_freed()
                if (shortfall := self._shortfall(wanted)) <= 0:
                    break
                movable = self._to_move(wanted.device, shortfall, name)
                if (lacking := shortfall - self._bytes_of(movable)) > 0:
                    if not (wanted.device.is_host and self._shed_files(lacking, movable)):
                        raise self._refusal(wanted, subject, movable)
                elif wanted.device.is_host:
                    self.registry.evict(movable)
                elif not self.registry.aliases.count(movable[0]):
                    self.registry.evict(movable[:1])
                else:
                    await self._demote(job, movable[0], wanted, name)
            self.budget.add(wanted)

    async def admit_files(self, wanted: Allocation) -> bool:
        """Count a name's small files if they fit. They evict nothing but previous versions."""
        while self._shortfall(wanted) > 0:
            await self.registry.wait_until_freed()
            if (shortfall := self._shortfall(wanted)) <= 0:
                break
            movable = self._to_move(HOST, shortfall)
            spare = [it for it in movable if not self.registry.aliases.count(it)]
            if self._bytes_of(spare) < shortfall:
                return False
            self.registry.evict(spare)
        self.budget.add(wanted)
        return True

    async def lend(self, scratch: Allocation, subject: str) -> None:
        """Count working memory for a load that may yet be refused, and so must evict nothing.

        It may take as much of the headroom as eviction could give back, once the load is admitted.
        """
        if self._shortfall(scratch) > 0:
            await self.registry.wait_until_freed()
        if (shortfall := self._shortfall(scratch)) > 0:
            movable = self._to_move(HOST, shortfall)
            if self._bytes_of(movable) < shortfall:
                raise self._refusal(scratch, subject, movable)
            if shortfall > self.budget.headroom - _NEVER_LENT:
                raise BudgetError(
                    f"{subject} needs {_exactly(scratch.size)} on cpu, which is more than is free, "
                    "and nothing is evicted until the weights are known to fit; unload a model, "
                    "lower --host-memory, or enlarge the container"
                )
        self.budget.add(scratch)

    def could_admit(self, wanted: Allocation) -> bool:
        shortfall = self._shortfall(wanted)
        return self._bytes_of(self._to_move(wanted.device, shortfall)) >= shortfall

    def allocate(self, wanted: Allocation) -> Segment:
        """Create its segment, once. It blocks. Releasing the allocation closes the segment."""
        if wanted.room:
            wanted.room.result()
        if wanted.segment is None and wanted.device.is_host:
            wanted.segment = self._new_host_segment(wanted.size)
        wanted.segment = wanted.segment or new_segment(wanted.device, wanted.size)
        return wanted.segment

    async def keep_reserve(self) -> None:
        requests = self.registry.pending_requests
        await self.budget.keep_reserve(self._new_host_segment, lambda: bool(requests))

    def trim_host(self) -> None:
        """Evict down to the host budget, since an earlier daemon may have had a larger one."""
        excess = self.budget.used(HOST.name) - self.budget.limit(HOST)
        self.registry.evict(self._to_move(HOST, excess))

    def _new_host_segment(self, nbytes: int) -> HostSegment:
        return self._state.new_segment(nbytes) if self._state else MemfdSegment(nbytes)

    def _fits_beside_demotion(self, wanted: Allocation) -> bool:
        """A demotion takes seconds. A load need not wait, if it leaves the waiting load room."""
        if wanted.device.name not in self._demotions:
            return False
        waiting, freed = self._demotions[wanted.device.name]
        return self._shortfall(wanted) <= 0 and self._shortfall(waiting) + wanted.size <= freed

    def _shortfall(self, wanted: Allocation) -> int:
        device, budget = wanted.device, self.budget
        over_budget = budget.used(device.name) + wanted.nbytes - budget.limit(device)
        lacking = wanted.size - budget.obtainable(wanted)
        return lacking if wanted.scratch else max(over_budget, lacking)

    def _to_move(self, device: Device, nbytes: int, name: str | None = None) -> list[Model]:
        """Enough movable models to free `nbytes`, or else all, least recently used first.

        Those that are only kept for a rollback come before all others.
        """
        aliases, chosen = self.registry.aliases, []
        ranks = {it.model: -1 for it in aliases.kept.values() if not aliases.count(it.model)}
        ranks |= {it.model: 1 for it in aliases.named(name)}
        for model in sorted(aliases.models, key=lambda it: (ranks.get(it, 0), it.last_used)):
            if nbytes <= 0:
                break
            is_there = model.allocation and model.allocation.device.name == device.name
            if is_there and self.registry.is_movable(model):
                chosen.append(model)
                nbytes -= self._bytes_of([model])
        return chosen

    def _bytes_of(self, models: Sequence[Model]) -> int:
        """What evicting them frees in their tier. Small files are on the host."""
        named = [it for m in models if m.tier == "host" for it in self.registry.aliases.of(m)]
        return sum(model.info.bytes for model in models) + _files_bytes(named)

    def _shed_files(self, nbytes: int, evicted: Sequence[Model]) -> bool:
        """Drop small files to free `nbytes`, if they are all that keeps some weights out."""
        others = (it for it in self.registry.aliases if it.files and it.model not in evicted)
        owners = [it for it in others if it.files and not it.files.allocation.in_use]
        if _files_bytes(owners) < nbytes:
            return False
        owners.sort(key=lambda it: (not it.kept, it.pinned, it.model.last_used))
        for alias in owners:
            files = alias.files
            self.registry.give_files(alias, None)
            message = (
                f"{quote(alias.name)} has lost its config and tokenizer files, to make room for "
                "weights; raise --host-memory, and load it again"
            )
            alias.warnings.append(message)
            event("warning", logging.WARNING, message=message)
            if files and not files.owners and (nbytes := nbytes - files.allocation.nbytes) <= 0:
                break
        return True

    async def _demote(self, job: Job, model: Model, waiting: Allocation, name: str) -> None:
        """Move a model from its GPU to the host, or evict it if it cannot go there."""
        old = model.allocation
        assert old is not None
        new = Allocation(device=HOST, nbytes=old.nbytes, size=old.size, takes_reserve=True)
        self._demotions[old.device.name] = waiting, old.nbytes
        try:
            with self.budget.using(old) as segment, suppress(BudgetError):
                await self.admit(job, new, model.id, name)
                try:
                    await job.run(copy_to_host, job, segment, old.table, lambda: self.allocate(new))
                    new.table = old.table
                except (StreamerError, RuntimeError, OSError) as error:
                    event("demotion_failed", logging.WARNING, id=model.id, message=str(error))
            # It may have been attached, pinned or unloaded meanwhile.
            if self.registry.is_movable(model):
                if new.table:
                    self.registry.move(model, new)
                else:
                    self.registry.evict({model})
        finally:
            del self._demotions[old.device.name]
            if model.allocation is not new:
                self.budget.release(new)

    def _refusal(self, wanted: Allocation, subject: str, movable: Sequence[Model]) -> BudgetError:
        device, budget = wanted.device, self.budget
        limit, idle = budget.limit(device), self._bytes_of(movable)
        kept = budget.used(device.name) - idle
        needs = f"{subject} needs {_exactly(wanted.nbytes or wanted.size)} on {device.name}"
        if not wanted.scratch and kept + wanted.nbytes > limit:
            return BudgetError(
                f"{needs}, where the budget is {_exactly(limit)} and {_exactly(kept)} of it is "
                "pinned, attached or loading; unload a model, load less, or raise "
                f"--{wanted.tier}-memory"
            )
        return BudgetError(
            f"{needs}, which can give only {_exactly(max(0, budget.obtainable(wanted) + idle))} "
            "even without its idle models; load less, free memory, or enlarge the container "
            "(or --state-dir)"
        )


def _files_bytes(aliases: Sequence[Alias]) -> int:
    return sum(files.allocation.nbytes for files in {it.files for it in aliases if it.files})


def _exactly(nbytes: int) -> str:
    return f"{format_size(nbytes)} ({nbytes} bytes)"
