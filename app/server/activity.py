"""`/activity`: what an operator must see, and the list of models does not show."""

import time
from dataclasses import dataclass
from heapq import nlargest
from itertools import pairwise

from streamer.protocol.status import Failure, Following

from ..store.model import PendingRequest
from .services import Services
from .view import View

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


def activity_of(services: Services, view: View) -> Activity:
    now, rights = time.monotonic(), view.rights

    def is_seen(name: str | None) -> bool:
        return rights.has_name(name) if name else rights.has_all_names

    unready = [it for it in services.preloads.waiting if is_seen(it[0].name)]
    pending: dict[object, list[PendingRequest]] = {}
    for request in view.pending_requests:
        pending.setdefault((request.name, request.source), []).append(request)
    explained = {(request.name, request.summary) for request, _ in unready}
    released = view.budget.released_by_tier()
    return Activity(
        [
            UnreadyPreload(request.name, view.shown_source(request.summary), _reason(view, error))
            for request, error in unready
        ],
        [
            PendingLoad(
                first.name,
                view.shown_source(first.source),
                first.progress.waiting_for or "its headers",
                now - first.began,
                1 + len(others),
            )
            for first, *others in pending.values()
            if is_seen(first.name)
        ],
        [
            FailedLoad(
                name,
                view.shown_source(source),
                view.shown_failure(it.error),
                it.bytes,
                it.total_bytes,
                now - it.time,
            )
            for (name, source), it in reversed(services.loader.failures.items())
            if is_seen(name) and (name, source) not in explained
        ],
        released if rights.has_all_names else dict.fromkeys(released, 0),
        [
            PreviousVersion(name, it.model.id, it.model.tier, it.model.info.bytes)
            for name, it in view.aliases.kept.items()
            if is_seen(name) and all(other.kept for other in view.lookup(it.model.id))
        ],
        view.following(),
        _recent_moves(view),
    )


def _reason(view: View, error: str | None) -> str:
    """A preload's error has no code, so it may be one that says what the other names hold."""
    if error is None:
        return "it is still loading"
    return error if view.rights.has_all_names else "it has not loaded yet, and is being tried again"


def _recent_moves(view: View) -> list[RecentMove]:
    histories = (it for it in view.history.entries.items() if view.rights.has_name(it[0]))
    moves = ((name, *pair) for name, it in histories for pair in pairwise(it))
    now = time.time()
    return [
        RecentMove(name, old.info.id, new.info.id, new.info.version, new.cause, now - new.time)
        for name, old, new in nlargest(_MOVES_SHOWN, moves, key=lambda it: it[2].time)
    ]
