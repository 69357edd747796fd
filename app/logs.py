"""The daemon's log: one line for each event, as JSON unless a terminal reads it."""

import json
import logging
import sys
import traceback
import warnings
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter

from streamer.errors import StreamerWarning

METRICS = CollectorRegistry()
"""The daemon's counters. Each is defined beside the code that increments it."""
_EVENTS = Counter("streamer_events", "Events, logged or not.", ["event"], registry=METRICS)
logger = logging.getLogger(__name__)


def event(kind: str, level: int = logging.INFO, /, **fields: object) -> None:
    """Count an event, and log it if the log level lets it through."""
    _EVENTS.labels(kind).inc()
    logger.log(level, kind, extra={"fields": fields})


def start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    handler.setLevel(level.upper())
    # Other libraries stay at `warning`, since their debug messages may hold credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("streamer", "streamer_app"):
        logging.getLogger(package).setLevel(level.upper())
    warnings.simplefilter("always", StreamerWarning)
    warnings.showwarning = lambda message, *_, **__: event(
        "warning", logging.WARNING, message=str(message)
    )


def as_text(value: object) -> str:
    """Escape control characters, so that a name from a file cannot send commands to a terminal."""
    return "".join(
        c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value)
    )


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "event": record.msg}
        fields: dict[str, Any] | None = getattr(record, "fields", None)
        if fields is None:
            head["event"], fields = record.name, {"message": record.getMessage()}
        if record.exc_info and record.exc_info[0]:
            # Leave out the exception's message, which may quote a signed URL.
            fields["exception"] = record.exc_info[0].__name__
            if isinstance(error := record.exc_info[1], OSError):
                fields["errno"] = error.errno
            fields["traceback"] = traceback.format_tb(record.exc_info[2])
        if sys.stderr.isatty():
            return as_text(" ".join([*head.values(), *(f"{k}={v}" for k, v in fields.items())]))
        return json.dumps(head | fields)
