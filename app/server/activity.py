"""`/activity`: what an operator must see, and the list of models does not show."""

import time
from dataclasses import dataclass
from heapq import nlargest
from itertools import pairwise

from streamer.protocol.status import Failure, Following

from ..store.history import History
from ..store.model import PendingRequest
from .services import Services

_MOVES_SHOWN = 10


@dataclass(frozen=True)
class UnreadyPreload:
    name: str | None
    source: str
    reason: str


@dataclass(frozen=True)
class PendingLoad:
    name: str | None
    source: str
    waiting_for: str
    seconds: float
    requests: int


@dataclass(frozen=True)
class FailedLoad:
    name: str | None
    source: str
    error: Failure
    bytes: int
    total_bytes: int
    seconds_ago: float


@dataclass(frozen=True)
class PreviousVersion:
    name: str
    id: str
    tier: str
    bytes: int


@dataclass(frozen=True)
class RecentMove:
    name: str
    old_id: str
    id: str
    version: int | None
    cause: str
    seconds_ago: float


@dataclass(frozen=True)
class Activity:
    not_ready: list[UnreadyPreload]
    """Why `/readyz` answers 503."""
    pending: list[PendingLoad]
    """Loads whose headers are not yet read, so that they have no id."""
    failures: list[FailedLoad]
    """Those that are not among the models, the latest first."""
    unloaded_bytes: dict[str, int]
    """By tier: the memory of unloaded models that clients still hold."""
    previous: list[PreviousVersion]
    """The models that are resident only so that a name can be rolled back."""
    following: dict[str, Following]
    """By name, even one that has no version yet."""
    moves: list[RecentMove]
    """The latest moves of names from one model to another, the latest first."""


def activity_of(services: Services) -> Activity:
    now, registry = time.monotonic(), services.registry
    not_ready = [
        UnreadyPreload(request.name, request.summary, error or "it is still loading")
        for request, error in services.preloads.waiting
    ]
    pending: dict[object, list[PendingRequest]] = {}
    for request in registry.pending_requests:
        pending.setdefault((request.name, request.source), []).append(request)
    explained = {(it.name, it.source) for it in not_ready}
    return Activity(
        not_ready,
        [
            PendingLoad(
                first.name,
                first.source,
                first.progress.waiting_for or "its headers",
                now - first.began,
                1 + len(others),
            )
            for first, *others in pending.values()
        ],
        [
            FailedLoad(*key, it.error, it.bytes, it.total_bytes, now - it.time)
            for key, it in reversed(services.loader.failures.items())
            if key not in explained
        ],
        registry.budget.released_by_tier(),
        [
            PreviousVersion(name, it.model.id, it.model.tier, it.model.info.bytes)
            for name, it in registry.aliases.kept.items()
            if not registry.aliases.count(it.model)
        ],
        {name: it.status(registry.aliases.holder(name)) for name, it in registry.follows.items()},
        _recent_moves(registry.history),
    )


def _recent_moves(history: History) -> list[RecentMove]:
    moves = ((name, *pair) for name, it in history.entries.items() for pair in pairwise(it))
    now = time.time()
    return [
        RecentMove(name, old.info.id, new.info.id, new.info.version, new.cause, now - new.time)
        for name, old, new in nlargest(_MOVES_SHOWN, moves, key=lambda it: it[2].time)
    ]
