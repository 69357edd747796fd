"""The daemon's log: one line for each event, as JSON unless a terminal reads it."""

import json
import logging
import sys
import traceback
import warnings
from datetime import UTC, datetime
from typing import Any

from streamer.errors import StreamerWarning

from .cli.output import as_text

LOG = logging.getLogger("streamer_app.events")


def event(kind: str, level: int = logging.INFO, /, **fields: object) -> None:
    """The metrics count these too."""
    LOG.log(level, kind, extra={"fields": fields})


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(for_people=sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    LOG.setLevel(logging.INFO)
    warnings.simplefilter("always", StreamerWarning)
    warnings.showwarning = lambda message, *_, **__: event(
        "warning", logging.WARNING, message=str(message)
    )


class _Lines(logging.Formatter):
    def __init__(self, *, for_people: bool) -> None:
        super().__init__()
        self._for_people = for_people

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "event": record.msg}
        fields: dict[str, Any] | None = getattr(record, "fields", None)
        if fields is None:
            head["event"], fields = record.name, {"message": record.getMessage()}
        if record.exc_info and record.exc_info[0]:
            # Not its text: a library's message may quote a signed URL.
            fields["exception"] = record.exc_info[0].__name__
            if isinstance(error := record.exc_info[1], OSError):
                fields["errno"] = error.errno
            fields["traceback"] = traceback.format_tb(record.exc_info[2])
        if self._for_people:
            return as_text(" ".join([*head.values(), *(f"{k}={v}" for k, v in fields.items())]))
        return json.dumps(head | fields)
