"""`streamer ready`, for probes and for scripts that must wait for a model."""

from typing import Annotated

from typer import Option

import streamer
from streamer.errors import ConflictError, quote
from streamer.protocol.daemon_api import DEFAULT_URL, read_token
from streamer.protocol.status import ModelStatus, status_to_json
from streamer.urls import redact

from .flags import Json, TokenFile, Url
from .output import print_json


def ready(
    name: str,
    source: Annotated[str | None, Option(help="It must have been loaded from here.")] = None,
    channel: Annotated[str | None, Option(help="It must follow this channel.")] = None,
    url: Url = DEFAULT_URL,
    token_file: TokenFile = None,
    json: Json = False,
) -> None:
    """Succeed only if the daemon has a name's weights ready."""
    status = streamer.Client(url, read_token(token_file)).status(name)
    if objection := _objection(status, source, channel):
        raise ConflictError(f"{quote(name)} {objection}")
    if json:
        print_json(status_to_json(status))


def _objection(status: ModelStatus, source: str | None, channel: str | None) -> str | None:
    if status.error:
        return f"failed to load: {status.error.message}"
    if status.state != "ready":
        return f"is {status.state}"
    if source and not _is_same(source, status.source):
        return f"is from {quote(status.source, 300)}, not from {quote(redact(source), 300)}"
    if channel and not (status.following and _is_same(channel, status.following.channel)):
        return f"does not follow {quote(redact(channel), 300)}"
    return None


def _is_same(wanted: str, shown: str | list[str]) -> bool:
    """The daemon shows a source without its credentials and its query string."""
    names = [shown] if isinstance(shown, str) else shown
    return [name.rstrip("/") for name in names] == [redact(wanted).rstrip("/")]
