"""Admitting weights to a tier, and moving others down or out to make room for them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from streamer.devices import HOST, Device
from streamer.errors import BudgetError, StreamerError
from streamer.resident.filling import copy_to_host
from streamer.resident.segments import Segment
from streamer.runtime.job import Job
from streamer.units import format_size

from ..logs import event
from .budget import Holding, Holdings
from .model import Model
from .registry import Registry


class Room:
    def __init__(
        self, registry: Registry, holdings: Holdings, new_segment: Callable[[Device, int], Segment]
    ) -> None:
        self._registry = registry
        self._holdings = holdings
        self._new_segment = new_segment
        # One for each device, or one load would take the room that another has made.
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._moves: dict[str, tuple[Holding, int]] = {}
        """By GPU: what waits for a model to move to the host, and the bytes that this will free."""

    async def admit(self, job: Job, wanted: Holding, subject: str, name: str) -> None:
        """Count `wanted`, or raise `BudgetError`. What is now called `name` is the last to go."""
        if self._fits_beside_move(wanted):
            self._holdings.add(wanted)
            return
        async with self._turns[wanted.device.name]:
            await self._admit(job, wanted, subject, name)

    def allocate(self, holding: Holding) -> Segment:
        """Blocks. A second attempt gets the same segment. Releasing the holding closes it."""
        holding.segment = holding.segment or self._new_segment(holding.device, holding.size)
        return holding.segment

    def trim_host(self) -> None:
        """An earlier daemon may have left more than this one's budget."""
        excess = self._holdings.used(HOST.name) - self._holdings.budget(HOST)
        for model in _first_to_cover(self._registry.movable(), excess):
            self._registry.evict(model)

    async def _admit(self, job: Job, wanted: Holding, subject: str, name: str) -> None:
        while self._shortfall(wanted) > 0:
            await self._registry.settle()
            if (shortfall := self._shortfall(wanted)) <= 0:
                break
            movable = self._movable(wanted.device, name)
            if sum(model.facts.bytes for model in movable) < shortfall:
                raise self._refusal(wanted, subject, movable)
            if wanted.device.is_host:
                for model in _first_to_cover(movable, shortfall):
                    self._registry.evict(model)
            else:
                self._moves[wanted.device.name] = wanted, movable[0].facts.bytes
                try:
                    await self._demote(job, movable[0], name)
                finally:
                    del self._moves[wanted.device.name]
        self._holdings.add(wanted)

    def _fits_beside_move(self, wanted: Holding) -> bool:
        """A move takes seconds. A load need not wait for it, if it leaves the earlier one room."""
        if wanted.device.name not in self._moves:
            return False
        earlier, freed = self._moves[wanted.device.name]
        return self._shortfall(wanted) <= 0 and self._shortfall(earlier) + wanted.size <= freed

    def _shortfall(self, wanted: Holding) -> int:
        device, holdings = wanted.device, self._holdings
        over_budget = holdings.used(device.name) + wanted.nbytes - holdings.budget(device)
        lacking = wanted.size - holdings.obtainable(wanted)
        return lacking if wanted.scratch else max(over_budget, lacking)

    def _movable(self, device: Device, name: str) -> list[Model]:
        named = {label.model for label in self._registry.labels if label.name == name}
        here = [
            model
            for model in self._registry.movable()
            if model.holding is not None and model.holding.device.name == device.name
        ]
        return sorted(here, key=named.__contains__)

    async def _demote(self, job: Job, model: Model, name: str) -> None:
        """Move a model from its card to the host, or out if it cannot go there."""
        old = model.holding
        assert old is not None
        new = Holding(device=HOST, nbytes=old.nbytes, size=old.size)
        try:
            with self._holdings.using(old) as segment, suppress(BudgetError):
                await self.admit(job, new, model.id, name)
                try:
                    await job.run(
                        copy_to_host, job, segment, old.table, partial(self.allocate, new)
                    )
                    new.table = old.table
                except (StreamerError, RuntimeError, OSError) as error:
                    event("demotion_failed", logging.WARNING, id=model.id, message=str(error))
            # It may have been attached, pinned or unloaded meanwhile.
            if model in self._registry.movable():
                if new.table:
                    self._registry.move(model, new)
                else:
                    self._registry.evict(model)
        finally:
            if model.holding is not new:
                self._holdings.release(new)

    def _refusal(self, wanted: Holding, subject: str, movable: Sequence[Model]) -> BudgetError:
        device, holdings = wanted.device, self._holdings
        budget, idle = holdings.budget(device), sum(model.facts.bytes for model in movable)
        kept = holdings.used(device.name) - idle
        needs = f"{subject} needs {_exactly(wanted.nbytes or wanted.size)} on {device.name}"
        if not wanted.scratch and kept + wanted.nbytes > budget:
            return BudgetError(
                f"{needs}, where the budget is {_exactly(budget)} and {_exactly(kept)} of it is "
                "pinned, attached or loading; unload a model, load less, or raise "
                f"--{wanted.tier}-memory"
            )
        return BudgetError(
            f"{needs}, which can give only {_exactly(max(0, holdings.obtainable(wanted) + idle))} "
            "even without its idle models; load less, free memory, or enlarge the container "
            "(or --state-dir)"
        )


def _first_to_cover(models: Sequence[Model], nbytes: int) -> list[Model]:
    chosen = []
    for model in models:
        if nbytes > 0:
            chosen.append(model)
            nbytes -= model.facts.bytes
    return chosen


def _exactly(nbytes: int) -> str:
    return f"{format_size(nbytes)} ({nbytes} bytes)"
