"""Telling the sources that have versions from plain checkpoints."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from streamer.errors import DeniedError, NotFoundError, OptionError, quote
from streamer.formats.channel.head import Head
from streamer.formats.index import Index
from streamer.formats.trainer_deltas import with_changes
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import is_web_page
from streamer.sources.cache import Locator
from streamer.spec import LoadSpec
from streamer.urls import redact

from .channels import read_head, resolve_update
from .delta_folders import INDEX, follow_chain, is_delta, read_changes, version_in
from .discover import Found, OpenFile, discover

IndexPlain = Callable[[Sequence[str], LoadSpec], Awaitable[Index]]


class _Channel(Found):
    """It has no files until a version is chosen."""

    head: Head


class _Chosen(Found):
    """One of the versions in a trainer's folder."""


def find_source(job: Job, locator: Locator, spec: LoadSpec, source: str) -> Found:
    """`discover`, but versions are found too. A plain checkpoint costs no further request."""
    location = locator.locate(source)

    def with_versions() -> Found | None:
        # A link to a file may refuse a path below it in a way that hides the first error.
        is_link = location.name.startswith("http") or ("://" in source and "?" in source)
        path = location.name.partition("?")[0]
        if is_link and path.endswith((*layouts.WEIGHT_SUFFIXES, ".json")):
            return None
        with suppress(NotFoundError, DeniedError):
            channel = _Channel([])
            channel.head = read_head(job, source)
            return channel
        file = version_in(location, spec.version)
        return _Chosen([file]) if file else None

    if spec.version is not None and (found := with_versions()):
        return found
    try:
        found = discover(job, location, spec.variant, job.warn)
    except (NotFoundError, DeniedError):
        if spec.version is None and (found := with_versions()):
            return found
        raise
    # A server may answer for a channel with its listing, and a store with an empty marker.
    file = None if found.folder else found.files[0].source
    doubtful = file is not None and file.remote and (not file.size or is_web_page(file.head))
    return (with_versions() if doubtful else None) or found


async def index_versioned(
    job: Job,
    sources: Sequence[str],
    spec: LoadSpec,
    found: Sequence[Found],
    opened: Sequence[OpenFile],
    index_plain: IndexPlain,
) -> Index | None:
    """The index of a published version, or `None` if the files are a plain checkpoint."""
    files, deltas, plain = iter(opened), list[OpenFile](), list[str]()
    for source, each in zip(sources, found, strict=True):
        if isinstance(each, _Channel):
            if len(sources) > 1:
                raise OptionError(f"{redact(source)} is a channel, so give it alone, not in a list")
            return await resolve_update(job, source, spec, head=each.head)
        own = [file for file in islice(files, len(each.files)) if is_delta(file[1])]
        deltas += own
        plain += [] if own else [source]
    if spec.version is not None and not any(isinstance(each, _Chosen) for each in found):
        raise OptionError(f"{redact(sources[0])} is no channel, so leave out version=")
    if not deltas:
        return None
    chain, full = await job.run(follow_chain, job, deltas)
    first, base_version = chain[0].folder, chain[0].fields["base_version"]
    if full is not None:
        plain = [_like(sources, first.parent().child(f"{full}/{INDEX}").name)]
    elif not plain:
        raise NotFoundError(
            f"{first.name} is a delta against version {quote(base_version)}, which is not beside "
            "it; give a list of that checkpoint and then the delta"
        )
    elif base_version.isdecimal() and base_version.strip("0"):
        job.warn(
            f"{redact(plain[0])} is taken to be version {quote(base_version)}, the base of "
            f"{first.name}; tensors that the deltas leave alone cannot be checked"
        )
    parts = [await job.run(read_changes, job, delta) for delta in chain]
    base = await index_plain(plain, replace(spec, version=None))
    index = await job.run(with_changes, job, base, [it for _, each in parts for it in each])
    used = [*(delta.file for delta in chain), *(file for each, _ in parts for file in each)]
    return replace(index, files=[*base.files, *used], version=spec.version)


def _like(sources: Sequence[str], name: str) -> str:
    """A location's name as a source, with the credentials that a named URL has for its server."""
    for source in reversed(sources):
        shown, (url, mark, query) = redact(source), source.partition("?")
        if name.startswith("http") and shown.split("/")[:3] == name.split("/")[:3]:
            return "/".join([*url.split("/")[:3], *name.split("/")[3:]]) + mark + query
    return name
