"""Following the folders that slime and ModelExpress write back to a whole checkpoint."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from streamer.errors import DeniedError, FormatError, NotFoundError, OptionError, quote
from streamer.formats.channel.manifest import MAX_CHAIN
from streamer.formats.parsing import Context, map_io
from streamer.formats.safetensors import reader as safetensors
from streamer.formats.trainer_deltas import SUPPORTED, Change
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Location, Source, is_web_page

from .discover import File, OpenFile
from .manifests import is_shard_index, read_index_file, stays_inside

INDEX = "model.safetensors.index.json"
_FOLDER = re.compile(r"weight_v([0-9]{6,18})/?")


class DeltaFolder(NamedTuple):
    folder: Location
    file: Source
    """Its index."""
    fields: dict[str, str]
    weight_map: dict[str, str]


class Chain(NamedTuple):
    deltas: list[DeltaFolder]
    """Oldest first."""
    full: str | None
    """The name of the folder beside the first that holds its base, if there is one."""


def is_delta(index: Source) -> bool:
    return b'"delta_encoding"' in index.head and is_shard_index(index)


def version_in(root: Location, version: int | None) -> File | None:
    """The index of a version's folder. It is written last, so one without it does not count."""
    numbers = [] if version is None else [version]
    if version is None:
        with suppress(NotFoundError, DeniedError):
            matches = map(_FOLDER.fullmatch, root.children() or ())
            numbers = sorted((int(match[1]) for match in matches if match), reverse=True)
    return next(filter(None, (_index_in(root, f"weight_v{n:06}") for n in numbers)), None)


def follow_chain(job: Job, named: Sequence[OpenFile]) -> Chain:
    """From the last delta that is named, back through the others and the folders beside them."""
    *others, last = (_read_folder(job, *file) for file in named)
    unused, deltas, full = {it.fields["version"]: it for it in others}, [last], None
    while len(deltas) <= MAX_CHAIN:
        earlier = unused.pop(deltas[-1].fields["base_version"], None) or _beside(job, deltas[-1])
        if not isinstance(earlier, DeltaFolder):
            full = earlier
            break
        deltas.append(earlier)
    else:
        raise FormatError(
            f"{last.file.name} needs more than {MAX_CHAIN} deltas, or they form a loop; name a "
            "later base"
        )
    for it in unused.values():
        raise OptionError(
            f"{it.file.name} is no ancestor of {last.file.name}; list one chain, oldest first"
        )
    return Chain(deltas[::-1], full)


def read_changes(job: Job, delta: DeltaFolder) -> tuple[list[Source], list[Change]]:
    """Its shards, and what they change."""
    paths = sorted(set(delta.weight_map.values()))
    job.claim_memory(delta.file.name, len(paths) * PROBE_BYTES)
    files = map_io(job, lambda path: delta.folder.child(path).open(), paths)
    indexes = map_io(
        job, partial(safetensors.read_index, context=Context(job, lambda _: [])), files
    )
    how = delta.fields["delta_encoding"], delta.fields["checksum_format"]
    changes = [
        Change(entry, *how, index.metadata.get(entry.name, ""))
        for path, index in zip(paths, indexes, strict=True)
        for entry in index.entries
        if delta.weight_map.get(entry.name) == path
    ]
    if not len(changes) == len(delta.weight_map) == sum(len(it.entries) for it in indexes):
        raise FormatError(
            f"{delta.file.name} and its shards list different tensors; fetch the folder again"
        )
    return files, changes


def _beside(job: Job, delta: DeltaFolder) -> DeltaFolder | str | None:
    """The delta that this one builds on, or the name of the full version's folder."""
    base = delta.fields["base_version"]
    names = [f"weight_v{int(base):06}"] if re.fullmatch("[0-9]{1,18}", base) else []
    # ModelExpress's versions have ids of any kind, though their folders may be numbered.
    own = _FOLDER.fullmatch(delta.folder.name.rstrip("/").rpartition("/")[2])
    names += [base, *([f"weight_v{int(own[1]) - 1:06}"] if own and not names else [])]
    for name in filter(stays_inside, names):
        if file := _index_in(delta.folder.parent(), name):
            if not is_delta(file.open()[1]):
                return name
            if (earlier := _read_folder(job, *file.open())).fields["version"] == base:
                return earlier
    return None


def _index_in(root: Location, folder: str) -> File | None:
    location = root.child(f"{folder}/{INDEX}")
    with suppress(NotFoundError, DeniedError):
        if not is_web_page((source := location.open()).head):
            return File(location, source)
    return None


def _read_folder(job: Job, location: Location, index: Source) -> DeltaFolder:
    metadata, weight_map = read_index_file(job, index, may_be_empty=True)
    fields = {key: str(metadata.get(key, "")) for key in ("version", "base_version", *SUPPORTED)}
    for key, known in SUPPORTED.items():
        if fields[key] not in known:
            raise FormatError(
                f"{index.name} has the {key} {quote(fields[key])}, and only {' or '.join(known)} "
                "can be read; set the trainer to write that"
            )
    return DeltaFolder(location.parent(), index, fields, weight_map)
