"""From what the caller named to one validated index of the whole model."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from streamer.errors import FormatError, IntegrityError, quote, quote_all
from streamer.formats import foreign, index_file
from streamer.formats.columns import Columns, column, fields_of
from streamer.formats.index import Checksum, Index, TensorEntry, named
from streamer.formats.joined import has_pieces, with_pieces_joined
from streamer.formats.parsing import Context
from streamer.globs import selector
from streamer.protocol.client import DaemonClient
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Source
from streamer.sources.cache import Locator
from streamer.spec import LoadSpec
from streamer.urls import redact

from .discover import File, Found, OpenFile, discover, explain_no_weights
from .folder_files import WHOLE_MODEL, identity_of
from .holders import take_from_holders
from .leftovers import find_leftovers, warn_of_leftovers
from .manifests import is_shard_index, read_shard_index
from .markers import explain_copy
from .ranks import join_rank_files, without_repeats
from .rereading import digest_checks
from .siblings import Siblings
from .stand_ins import StandInLocation, find_stand_ins
from .versioned import find_source, index_versioned

_CONCURRENCY = 32

log = logging.getLogger(__name__)


async def resolve(
    job: Job,
    sources: Sequence[str],
    spec: LoadSpec,
    *,
    headers_only: bool = False,
    via: DaemonClient | None = None,
) -> Index:
    """Open every file and read every header, and warn if `verify` or `key` has no effect.

    `headers_only` promises that no tensor will be read, so an encrypted file needs no key.
    `via` is the daemon to ask for `streamer://`.
    """
    index = await index_sources(job, sources, spec, headers_only=headers_only, via=via)
    was_verified = index.format == "resident" and not index.unchecked
    if spec.verify and not (index.checks or was_verified):
        job.warn(f"{index.files[0].name} carries no checksums, so there was nothing to verify")
    elif index.unchecked:
        files = list(dict.fromkeys(entry.source.name for entry in index.unchecked))
        job.warn(
            f"{len(index.unchecked)} of {len(index.entries)} tensors carry no checksum and were "
            f"not verified: {quote_all([entry.name for entry in index.unchecked], 3)} "
            f"in {quote_all(files, 3)}"
        )
    if spec.key is not None and not index.encrypted and index.format != "resident":
        job.warn(f"a key was given, but {index.files[0].name} has weights that are not encrypted")
    return index


async def index_sources(
    job: Job,
    sources: Sequence[str],
    spec: LoadSpec,
    *,
    headers_only: bool = False,
    via: DaemonClient | None = None,
) -> Index:
    if len(sources) > 1:
        await job.run(job.claim_memory, redact(sources[0]), len(sources) * PROBE_BYTES)
    places = await find_stand_ins(job, sources, via, spec)
    plain = [source for source, place in zip(sources, places, strict=True) if not place]
    parts, left = await take_from_holders(list(filter(None, places)), spec, via, headers_only)
    if any(place.stand_in.holder and place.stand_in.holder.verify for place in left):
        spec = replace(spec, verify=True)
    for place in [
        it for it in left if it.stand_in.files.joined and await job.run(it.is_whole_model)
    ]:
        files = place.stand_in.files
        origins, pinned = list(files.origins.values()), replace(spec, version=files.version)
        parts.append(await index_sources(job, origins, pinned, headers_only=headers_only))
        if identity_of(parts[-1]) != files.pins[WHOLE_MODEL].version:
            raise place.stand_in.outdated(files.source)
        left.remove(place)
    if plain or left:
        spec = spec if plain else replace(spec, version=None)
        parts += await _index_files(job, plain, left, spec, headers_only)
    index = parts[0] if len(parts) == 1 else await job.run(_merge, parts)
    for it in index.files:
        log.debug("resolved %r: %d bytes, pinned to the version %s", it.name, it.size, it.version)
    job.scratch.release()
    log.debug("indexed %d tensors as %s", len(index.entries), index.format)
    return index


async def _index_files(
    job: Job,
    sources: Sequence[str],
    places: Sequence[StandInLocation],
    spec: LoadSpec,
    headers_only: bool,
) -> list[Index]:
    locator = Locator(job, sources, spec.variant)
    index_one = partial(_index_one, job, spec, headers_only)
    found = await job.map(partial(find_source, job, locator, spec), sources, _CONCURRENCY)
    found += await job.map(
        lambda it: discover(job, it, spec.variant, job.warn), places, _CONCURRENCY
    )
    files = [file for each in found for file in each.files]
    if (more := len(files) - len(found)) > 1:
        await job.run(job.claim_memory, files[0].location.name, more * PROBE_BYTES)
    if all(file.source for file in files):  # Opened already, so spare the trip to a thread.
        opened = list(map(File.open, files))
    else:
        opened = await job.map(File.open, files, _CONCURRENCY)
    index_plain = partial(index_sources, job, headers_only=headers_only)
    names = [*sources, *(place.name for place in places)]
    if versioned := await index_versioned(job, names, spec, found, opened, index_plain):
        return [versioned]
    weights = without_repeats([file for file in opened if not is_shard_index(file[1])])
    parts = await job.map(index_one, weights, _CONCURRENCY)
    if any(part.pieces for part in parts):
        parts = await job.run(join_rank_files, job, weights, parts, index_one)
    for location, source in opened:
        if is_shard_index(source):
            weight_map, checks = await job.run(_read_weight_map, job, source, spec.verify)
            shards = await job.run(Siblings(job, location).open, sorted({*weight_map.values()}))
            indexes = await job.map(index_one, shards.values(), _CONCURRENCY)
            by_shard = dict(zip(shards, indexes, strict=True))
            part = await job.run(_follow, job, source, weight_map, by_shard)
            parts.append(replace(part, checks=[*part.checks, *checks]))
    if any(map(has_pieces, parts)):
        parts = await job.map(with_pieces_joined, parts, _CONCURRENCY)
    if folders := [each for each in found if each.folder]:
        await job.run(_account_for, job, folders, parts, spec.variant)
    for each in {locator, *(place.stand_in.locator for place in places)}:
        await each.remember()
    return parts


def _read_weight_map(job: Job, file: Source, verify: bool) -> tuple[dict[str, str], list[Checksum]]:
    """A shard index and, for a load that verifies, the checks of its store's digest."""
    checks: list[Checksum] = []
    with digest_checks(file, checks) if verify and file.find_sha256() else nullcontext():
        weight_map = read_shard_index(job, file)
    return weight_map, checks


def _account_for(job: Job, folders: list[Found], parts: list[Index], variant: str | None) -> None:
    """Refuse a folder that gives no tensors, and warn of the weights that one leaves out."""
    for files, folder, names in folders:
        assert folder is not None
        here = folder.stand_in.local_names if isinstance(folder, StandInLocation) else {}
        empty = {part.files[0].name for part in parts if not (part.entries or part.unreadable)}
        opened = [here.get(file.name, file.name) for part in parts for file in part.files]
        prefix = folder.name.rstrip("/") + "/"
        read = {name.removeprefix(prefix).lstrip("/") for name in opened if name.startswith(prefix)}
        if empty.issuperset(file.location.name for file in files):
            left = find_leftovers(job, folder, [name for name in names if name not in read])
            raise FormatError(
                f"{folder.name} gives no tensors, since {quote_all(sorted(read))} has none: "
                f"{explain_no_weights(names, left)}"
            )
        warn_of_leftovers(job, folder, names, read, variant, parts)


def _index_one(job: Job, spec: LoadSpec, headers_only: bool, file: OpenFile) -> Index:
    """Index a file and the siblings that its format opens, with their store's digests."""
    location, source = file
    folder, siblings = Siblings(job, location), dict[str, Source]()
    checks: list[Checksum] = []
    patterns = spec.include, spec.exclude
    wants = job.shared((selector, patterns), partial(selector, *patterns))

    def open_siblings(paths: Sequence[str]) -> list[Source]:
        new = [path for path in dict.fromkeys(paths) if path not in siblings]
        for path, (_, sibling) in folder.open(new).items():
            siblings[path] = checked(sibling)
        return [siblings[path] for path in paths]

    def checked(file: Source) -> Source:
        has_digest = spec.verify and file.find_sha256() is not None
        return stack.enter_context(digest_checks(file, checks)) if has_digest else file

    with ExitStack() as stack:
        context = Context(
            job, open_siblings, spec.verify, spec.key, headers_only, folder.find, wants
        )
        try:
            index = index_file(checked(source), context)
        except FormatError:
            if cause := explain_copy(source):
                raise FormatError(cause) from None
            raise
    files = [source, *siblings.values()]
    for check in index.checks:
        # No read passes over a tensor without bytes, yet its checksum may cover its header.
        if check.start == check.stop and check.hasher().digest() != check.expected:
            raise IntegrityError(
                f"{source.name}: {check.subject} fails its {check.algorithm} check; "
                "fetch the file again",
                source=source.name,
            )
    stored = [piece.entry for piece in index.pieces] or index.entries
    unchecked = index.unchecked if index.checks else stored
    if not spec.verify or all(each.sha256 is not None for each in files):
        unchecked = ()
    return replace(index, files=files, checks=[*index.checks, *checks], unchecked=unchecked)


def _follow(job: Job, at: Source, weight_map: dict[str, str], shards: dict[str, Index]) -> Index:
    """Take each tensor from the shard that the index names, and from no other."""
    parts, left = [], list[str]()
    weight_map = _with_extra_state(weight_map, shards)
    for shard, part in shards.items():
        is_here = partial(_is_in_shard, weight_map, shard)
        entries, unchecked = named(part.entries, is_here), named(part.unchecked, is_here)
        unreadable = {k: why for k, why in part.unreadable.items() if is_here(k)}
        values = {k: it for k, it in part.plain_values.items() if weight_map.get(k, shard) == shard}
        part_taken = replace(part, entries=entries, unchecked=unchecked, unreadable=unreadable)
        parts.append(replace(part_taken, plain_values=values))
        left += [name for name in column(part.entries, "name") if name not in weight_map]
        left += [name for name in part.unreadable if name not in weight_map]
    index = _merge(parts)
    if len(index.entries) + len(index.unreadable) < len(weight_map):
        index = replace(index, unreadable={**index.unreadable, **_lacking(at, weight_map, index)})
    if left:
        job.warn(
            f"{at.name} does not list {len(left)} tensors of its shards, which are left out: "
            f"{quote_all(left, 3)}; to load them, list them there"
        )
    return replace(index, files=[at, *index.files])


def _is_in_shard(weight_map: dict[str, str], shard: str, name: str) -> bool:
    return weight_map.get(name) == shard


def _with_extra_state(weight_map: dict[str, str], shards: dict[str, Index]) -> dict[str, str]:
    """Add the tensors within extra state, which an index lists as one value."""
    within = {}
    for shard, part in shards.items():
        if part.plain_values:
            for name in (*(entry.name for entry in part.entries), *part.unreadable):
                owner, mark, _ = name.partition("_extra_state.")
                if mark and weight_map.get(f"{owner}_extra_state") == shard:
                    within[name] = shard
    return within | weight_map if within else weight_map


def _lacking(at: Source, weight_map: dict[str, str], index: Index) -> dict[str, str]:
    """The message for each tensor that its shard lacks. One for each shard, to bound memory."""
    found = {entry.name for entry in index.entries}.union(index.unreadable, index.plain_values)
    by_shard: defaultdict[str, list[str]] = defaultdict(list)
    for name, shard in weight_map.items():
        if name not in found:
            by_shard[shard].append(name)
    messages = {
        shard: f"{at.name} lists tensors that the shard {quote(shard)} lacks: {quote_all(names)}; "
        "fetch the index and its shards from one revision"
        for shard, names in by_shard.items()
    }
    return {name: messages[shard] for shard, names in by_shard.items() for name in names}


def _merge(parts: Sequence[Index]) -> Index:
    sources: dict[str, Source] = {}
    for part in parts:
        if clashes := [name for name in column(part.entries, "name") if name in sources]:
            both = [sources[clashes[0]].name, part.files[0].name]
            telling = foreign.identify_folder([name.rpartition("/")[2] for name in both])
            fix = f"each is {telling[1]}" if telling else "name one file, or an index"
            raise FormatError(f"{' and '.join(both)} both hold {quote_all(clashes, 3)}; {fix}")
        sources.update(fields_of(part.entries, "name", "source"))
    return Index(
        entries=Columns.joined(TensorEntry, [part.entries for part in parts]),
        files=[file for part in parts for file in part.files],
        format="+".join(dict.fromkeys(part.format for part in parts)),
        metadata={key: value for part in parts for key, value in part.metadata.items()},
        checks=[check for part in parts for check in part.checks],
        unchecked=[entry for part in parts for entry in part.unchecked],
        encrypted=all(part.encrypted for part in parts),
        unreadable={name: why for part in parts for name, why in part.unreadable.items()},
        plain_values={name: it for part in parts for name, it in part.plain_values.items()},
    )
