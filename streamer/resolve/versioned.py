"""Telling the sources that have versions from plain checkpoints."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from streamer.errors import DeniedError, NotFoundError, OptionError
from streamer.formats.channel.head import Head
from streamer.formats.index import Index
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import is_web_page
from streamer.sources.cache import Locator
from streamer.spec import LoadSpec
from streamer.urls import redact

from .channels import read_head, resolve_update
from .discover import Found, OpenFile, discover

IndexPlain = Callable[[Sequence[str], LoadSpec], Awaitable[Index]]


class _Channel(Found):
    """It has no files until a version is chosen."""

    head: Head


def find_source(job: Job, locator: Locator, spec: LoadSpec, source: str) -> Found:
    """`discover`, but a channel is found too. A plain checkpoint costs no further request."""
    location = locator.locate(source)

    def as_channel() -> Found | None:
        if not location.name.endswith((*layouts.WEIGHT_SUFFIXES, ".json")):
            with suppress(NotFoundError, DeniedError):
                channel = _Channel([])
                channel.head = read_head(job, source)
                return channel
        return None

    if spec.version is not None and (found := as_channel()):
        return found
    try:
        found = discover(job, location, spec.variant, job.warn)
    except (NotFoundError, DeniedError):
        if found := as_channel():
            return found
        raise
    # A server may answer for a channel with its listing, and a store with an empty marker.
    file = None if found.folder else found.files[0].source
    doubtful = file is not None and file.remote and (not file.size or is_web_page(file.head))
    return (as_channel() if doubtful else None) or found


async def index_versioned(
    job: Job,
    sources: Sequence[str],
    spec: LoadSpec,
    found: Sequence[Found],
    opened: Sequence[OpenFile],
    index_plain: IndexPlain,
) -> Index | None:
    """The index of a published version, or `None` if the sources are a plain checkpoint."""
    for source, each in zip(sources, found, strict=True):
        if isinstance(each, _Channel):
            if len(sources) > 1:
                raise OptionError(f"{redact(source)} is a channel, so give it alone, not in a list")
            return await resolve_update(job, source, spec, head=each.head)
    if spec.version is not None:
        raise OptionError(
            f"{redact(sources[0])} is no channel, so it has no versions; leave it out"
        )
    return None
