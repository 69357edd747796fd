"""From what the caller named to one validated index of the whole model."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from streamer.errors import FormatError, IntegrityError, NotFoundError, quote_all
from streamer.formats import index_file
from streamer.formats.index import Checksum, Index, TensorEntry
from streamer.formats.reading import Reading
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import PROBE_BYTES, Location, Source
from streamer.sources.cache import Locator
from streamer.spec import LoadSpec
from streamer.urls import redact

from .discover import discover, read_shard_index
from .rereading import header_checks

_CONCURRENCY = 32

log = logging.getLogger(__name__)


async def resolve(
    job: Job, sources: Sequence[str], spec: LoadSpec, *, headers_only: bool = False
) -> Index:
    """Open every file and read every header, and warn of any protection asked for in vain.

    `headers_only` promises that no tensor will be read, so an encrypted file needs no key.
    """
    index = await index_sources(job, sources, spec, headers_only=headers_only)
    if spec.verify and not index.checks:
        job.warn(f"{index.files[0].name} carries no checksums, so there was nothing to verify")
    elif index.unchecked:
        files = list(dict.fromkeys(entry.source.name for entry in index.unchecked))
        job.warn(
            f"{len(index.unchecked)} of {len(index.entries)} tensors carry no checksum and were "
            f"not verified: {quote_all([entry.name for entry in index.unchecked], 3)} "
            f"in {quote_all(files, 3)}"
        )
    if spec.key is not None and not index.encrypted:
        job.warn(f"a key was given, but {index.files[0].name} has weights that are not encrypted")
    return index


async def index_sources(
    job: Job, sources: Sequence[str], spec: LoadSpec, *, headers_only: bool = False
) -> Index:
    reading = Reading(job, spec.verify, spec.key, headers_only)
    locator = Locator(job, sources, spec.variant)
    await _require_room_for_heads(job, redact(sources[0]), len(sources))
    found = await job.map(
        lambda source: discover(locator.locate(source), spec.variant, job.warn),
        sources,
        _CONCURRENCY,
    )
    files = [file for group in found for file in group]
    await _require_room_for_heads(job, files[0].location.name, len(files) - len(sources))
    opened = await job.map(lambda file: file.source or file.location.open(), files, _CONCURRENCY)
    parts = await _index_all(reading, [s for s in opened if not _is_shard_index(s)])
    for file, source in zip(files, opened, strict=True):
        if _is_shard_index(source):
            parts.append(await _index_sharded(reading, source, file.location.parent()))
    await locator.remember()
    index = parts[0] if len(parts) == 1 else await job.run(_merge, parts)
    for it in index.files:
        log.debug("resolved %r: %d bytes, pinned to the version %s", it.name, it.size, it.version)
    log.debug("indexed %d tensors as %s", len(index.entries), index.format)
    return index


async def _require_room_for_heads(job: Job, name: str, files: int) -> None:
    if files > 1:
        await job.run(job.guard.check_memory, name, files * PROBE_BYTES)


def _is_shard_index(source: Source) -> bool:
    # A safetensors file starts with `{` too when its header's length is 123 modulo 256.
    return source.head[5:8] != b"\0\0\0" and layouts.is_shard_index(source.head)


async def _index_all(reading: Reading, sources: Sequence[Source]) -> list[Index]:
    return await reading.job.map(partial(_index_one, reading), sources, _CONCURRENCY)


def _index_one(reading: Reading, source: Source) -> Index:
    if not reading.verify or source.sha256 is None:
        return _indexed(reading, source)
    with header_checks(source) as headers:
        index = _indexed(reading, source)
    # Loading again would only read the same damaged copy.
    subject = "the whole file" if source.remote else "the whole file, as cached on this machine,"
    whole = Checksum(
        source, 0, source.size, "SHA-256", hashlib.sha256, source.sha256, subject, True
    )
    return replace(index, checks=[*index.checks, whole, *headers], unchecked=())


def _indexed(reading: Reading, source: Source) -> Index:
    index = index_file(source, reading)
    for check in index.checks:
        # No read will come by a tensor without bytes, yet its checksum may cover its header.
        if check.start == check.stop and check.hasher().digest() != check.expected:
            raise IntegrityError(
                f"{source.name}: {check.subject} fails its {check.algorithm} check; "
                "fetch the file again",
                source=source.name,
            )
    return index


async def _index_sharded(reading: Reading, source: Source, folder: Location) -> Index:
    job = reading.job
    await job.run(
        job.guard.check_memory, source.name, 6 * min(source.size, layouts.MAX_INDEX_BYTES)
    )
    weight_map = await job.run(read_shard_index, source)
    shards = sorted(set(weight_map.values()))
    await _require_room_for_heads(job, source.name, len(shards))
    opened = await job.map(
        lambda shard: _open_if_present(folder.child(shard)), shards, _CONCURRENCY
    )
    if missing := [shard for shard, file in zip(shards, opened, strict=True) if file is None]:
        raise NotFoundError(
            f"{source.name} names shards that do not exist: {quote_all(missing)}; fetch them"
        )
    parts = await _index_all(reading, [file for file in opened if file])
    return await job.run(_follow, job, source, weight_map, dict(zip(shards, parts, strict=True)))


def _open_if_present(location: Location) -> Source | None:
    try:
        return location.open()
    except NotFoundError:
        return None


def _follow(
    job: Job, source: Source, weight_map: dict[str, str], shards: dict[str, Index]
) -> Index:
    """Take each tensor from the shard that the index names, and from no other."""

    def listed(entries: Sequence[TensorEntry], shard: str) -> list[TensorEntry]:
        return [entry for entry in entries if weight_map.get(entry.name) == shard]

    index = _merge(
        [
            replace(
                part, entries=listed(part.entries, shard), unchecked=listed(part.unchecked, shard)
            )
            for shard, part in shards.items()
        ]
    )
    if len(index.entries) < len(weight_map):
        found = {entry.name for entry in index.entries}
        missing = [f"{name} in {shard}" for name, shard in weight_map.items() if name not in found]
        raise FormatError(
            f"{source.name} lists tensors that their shards lack: {quote_all(missing)}; "
            "fetch the index and its shards from one revision"
        )
    if left := [e for part in shards.values() for e in part.entries if e.name not in weight_map]:
        job.warn(
            f"{source.name} does not list {len(left)} tensors of its shards, which are left out: "
            f"{quote_all([entry.name for entry in left], 3)}; to load them, list them there"
        )
    return replace(index, files=[source, *index.files])


def _merge(parts: Sequence[Index]) -> Index:
    entries: dict[str, TensorEntry] = {}
    for part in parts:
        if clashes := [entry.name for entry in part.entries if entry.name in entries]:
            raise FormatError(
                f"{entries[clashes[0]].source.name} and {part.files[0].name} both hold "
                f"{quote_all(clashes, 3)}; name one file, or an index"
            )
        entries.update((entry.name, entry) for entry in part.entries)
    return Index(
        entries=list(entries.values()),
        files=[file for part in parts for file in part.files],
        format="+".join(dict.fromkeys(part.format for part in parts)),
        metadata={key: value for part in parts for key, value in part.metadata.items()},
        checks=[check for part in parts for check in part.checks],
        unchecked=[entry for part in parts for entry in part.unchecked],
        encrypted=all(part.encrypted for part in parts),
    )
