"""Telling how loads ended: in the log, in the metrics and among the recent failures."""

import asyncio
import errno
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from prometheus_client import Counter, Histogram

from streamer import errors
from streamer.errors import StreamerError
from streamer.protocol.status import Failure
from streamer.stats import progress_bytes

from ..logs import METRICS, event
from ..schema import LoadRequest
from ..store.model import Model
from .requests import Load

CANCELLED = "the load was cancelled"
_FAILURES_KEPT = 20
_EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)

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


class RecentFailures(dict[tuple[str | None, str], RecentFailure]):
    """By name and source: the latest failures that left no row, until such a load succeeds."""

    def add(self, load: Load, error: StreamerError) -> None:
        stats = load.model.stats if load.model and load.admitted.done() else None
        reached = (progress_bytes(stats), stats.total_bytes) if stats else (0, 0)
        failure = Failure(code=error.code, message=str(error))
        key = load.request.name, load.request.summary
        self[key] = RecentFailure(failure, *reached, time.monotonic())
        if len(self) > _FAILURES_KEPT:
            del self[next(iter(self))]

    def forget(self, request: LoadRequest) -> None:
        self.pop((request.name, request.summary), None)


def report_loaded(model: Model, names: Sequence[str]) -> None:
    assert model.stats is not None
    size, seconds, retries = model.info.bytes, round(model.stats.seconds, 3), model.stats.retries
    _BYTES.inc(size)
    _TIME.observe(seconds)
    _RETRIES.inc(retries)
    figures = {"tier": model.tier, "bytes": size, "seconds": seconds, "retries": retries}
    figures |= {"version": model.info.version} if model.info.version else {}
    event("loaded", id=model.id, name=next(iter(names), None), names=names, **figures)


def report_failed(request: LoadRequest, error: StreamerError) -> None:
    _FAILURES.labels(error.code).inc()
    subject = {"name": request.name, "source": request.redacted}
    event("failed", logging.WARNING, **subject, code=error.code, message=str(error))


def as_streamer_error(cause: BaseException) -> StreamerError:
    """Make a new error, so that storing it does not keep a traceback and its index alive."""
    if isinstance(cause, StreamerError):
        return errors.error_for(cause.code, str(cause))
    if isinstance(cause, asyncio.CancelledError):
        return errors.ConflictError(CANCELLED)
    if isinstance(cause, OSError) and cause.errno in _EXHAUSTED:
        message = f"the daemon ran out: {cause.strerror}; raise its limits, or load less"
        return errors.BudgetError(message)
    logging.getLogger(__name__).error("a load failed unexpectedly", exc_info=cause)
    return StreamerError(f"unexpected {type(cause).__name__}; see the daemon's log")
