"""Fetching one version of a model's folder. Its files are copied, and never run."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from streamer.errors import DeniedError, FormatError, IntegrityError, NotFoundError
from streamer.formats.distributed.names import is_member
from streamer.formats.index import Index
from streamer.protocol.client import DaemonClient
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import Source
from streamer.sources.cache import Locator
from streamer.spec import LoadSpec
from streamer.urls import scheme_of

from .channels import newest_version
from .folder_files import (
    WHOLE_MODEL,
    is_model,
    is_plain_path,
    public,
)
from .folder_files import FolderFiles as FolderFiles
from .listing import folder_of, named_by
from .markers import Holder as Holder
from .markers import read_contents
from .markers import write_folder as write_folder
from .resolver import resolve
from .snapshot import Snapshot
from .snapshot import has_config as has_config
from .snapshot import require_config as require_config
from .stand_ins import SCHEME, StandInLocation, find_stand_ins

if TYPE_CHECKING:
    from streamer.planning.selection import Target

_MOST_FETCHES = 4


async def fetch_folder(
    job: Job,
    sources: Sequence[str],
    index: Index | Sequence[Index] | None = None,
    *,
    held: "Sequence[Target] | None" = None,
    code: bool = False,
    bare: bool = False,
    version: int | None = None,
    via: DaemonClient | None = None,
) -> FolderFiles:
    """The folder that `sources` name or lie in. With `index`, it is of those weights' version.

    A pipeline has several indexes. `held` is what a load takes of its index, if it selects or
    casts. A failure stops `job`, so give a child of it where the weights are to load anyway.
    With `bare`, the weights of `index` need no config beside them.
    """
    indexes = [index] if isinstance(index, Index) else index or []
    # A daemon that is published to gives its own name for the source.
    is_upload = indexes and indexes[0].side_files and scheme_of(sources[0]) == SCHEME
    place = None if is_upload else (await find_stand_ins(job, sources[:1], via))[0]
    if not indexes and (sources[1:] or (version and not place)):
        indexes = [await resolve(job, sources, LoadSpec(version=version), headers_only=True)]
    loaded = {file.name: file for each in indexes for file in each.files}
    if indexes and indexes[0].side_files and not place:
        sides = await job.run(indexes[0].side_files)
        files = FolderFiles(name=public(sources[0]), files=sides, pins={}, origins={})
        paths = dict.fromkeys(loaded, "")
    elif place:
        files, here = await job.run(_of_stand_in, place), place.stand_in.local_names
        paths = {name: _path_in(place.folder.name, here.get(name, name)) for name in loaded}
        if files.joined and not sources[1:]:
            paths = {name: path or WHOLE_MODEL for name, path in paths.items()}
    else:
        try:
            files, paths = await _of_store(job, sources, loaded, code, bare)
        except (NotFoundError, DeniedError):
            if indexes or job.stopped or not (version := await _newest(job, sources[0])):
                raise
            return await fetch_folder(job, sources, code=code, version=version)
        if not indexes and any(map(is_member, files.pins)) and not _has_whole_model(files.pins):
            index = await resolve(job, sources, LoadSpec(), headers_only=True)
            return await fetch_folder(job, sources, index, held=held, code=code, bare=bare)
        # No rank's file has the shapes of the model, so one header stands for them all.
        if len(indexes) == 1 and any(is_member(posixpath.basename(name)) for name in loaded):
            paths = dict.fromkeys(paths, "")
    if not all(paths.values()) and (sources[1:] or not place):
        files = await job.run(files.joining, sources, indexes[0])
        paths = dict.fromkeys(paths, WHOLE_MODEL)
    files = files if code else files.without_code()
    return await job.run(_with_load, files, indexes, held, paths) if indexes else files


def _has_whole_model(paths: Collection[str]) -> bool:
    return any(is_model(path) and not is_member(path) for path in paths)


async def _newest(job: Job, source: str) -> int | None:
    """`None` if it is no channel."""
    with suppress(NotFoundError, DeniedError):
        return (await newest_version(job, source)).version
    return None


def _with_load(
    files: FolderFiles,
    indexes: Sequence[Index],
    held: "Sequence[Target] | None",
    paths: Mapping[str, str],
) -> FolderFiles:
    """Note which tensors the load takes from each file. `paths` gives a file's, by its name."""
    stored = [entry for index in indexes for entry in index.entries]
    entries = stored if held is None else [it.entry for it in held]
    tensors = {paths[file.name]: list[str]() for index in indexes for file in index.files}
    if tensors.keys() <= files.pins.keys():
        for entry in entries:
            tensors[paths.get(entry.source.name) or next(reversed(tensors))].append(entry.name)
        total = len(stored)
    else:  # They came from a holder, and the folder says which file each is of.
        names, total = {entry.name for entry in entries}, sum(map(len, files.held.values()))
        tensors = {path: [it for it in own if it in names] for path, own in files.held.items()}
    cast = next((it.dtype.name for it in held or () if it.dtype is not it.entry.dtype), None)
    partial, metadata = len(entries) < total, {} if indexes[1:] else indexes[0].metadata
    return replace(files, held=tensors, cast=cast, partial=partial, metadata=metadata)


def _of_stand_in(place: StandInLocation) -> FolderFiles:
    stand_in = place.stand_in
    files = stand_in.files
    if scheme_of(stand_in.root.name) is None:
        files = replace(files, files=read_contents(Path(stand_in.root.name)))
    return files.within(place.folder.path)


async def _of_store(
    job: Job, sources: Sequence[str], pinned: Mapping[str, Source], code: bool, bare: bool
) -> tuple[FolderFiles, dict[str, str]]:
    locator = Locator(job, sources, "side files")
    first = await job.run(locator.locate, sources[0])
    folder = await job.run(first.parent if first.name in pinned else partial(folder_of, first))
    paths = {name: _path_in(folder.name, name) for name in pinned}
    locations = [await job.run(locator.locate, it) for it in sources if folder is not first]
    named = {_path_in(folder.name, it.name): it for it in locations}
    if "" in named or "" in paths.values() or (sources[1:] and not named):
        named, paths = {}, dict.fromkeys(paths, "")  # The folder is not all that is loaded.
    loaded = {paths[name]: file for name, file in pinned.items() if paths[name]}
    for _ in range(_MOST_FETCHES):
        fetch = Snapshot(job, folder, code, named, loaded, bare)
        if await fetch.run():
            break
    else:
        raise IntegrityError(
            f"the config and tokenizer files of {folder.name} keep changing as they are read; load "
            "it again once it has been written"
        )
    await locator.remember()
    pins = fetch.pins()
    named = {path: location for path, location in named.items() if path in pins}
    origins = {"": folder.name} | {path: location.name for path, location in named.items()}
    if scheme_of(folder.name) == "hf":
        from streamer.sources.hub.source import at_commit

        origins = {path: at_commit(job, name) for path, name in origins.items()}
    elif scheme_of(folder.name) == "oci":
        from streamer.sources.oci.source import at_digest

        origins = {path: at_digest(job, name) for path, name in origins.items()}
    files = FolderFiles(
        name=folder.name, source=public(sources[0]), files=fetch.data, pins=pins, origins=origins
    )
    if named and list(named) != _usual_choice(fetch.data):
        shards = [it for path in named for it in named_by(path, fetch.data[path], guess=False)]
        files = files.standing_for(list(named), {*named, *shards, *paths.values()})
    elif named:
        files = replace(files, origins={"": origins[""]})
    return files.signed(sources), paths


def _usual_choice(paths: Collection[str]) -> list[str]:
    with suppress(FormatError, NotFoundError):
        return layouts.choose_files("", [path for path in paths if "/" not in path], None)
    return []


def _path_in(folder: str, name: str) -> str:
    """Empty if the file is not in the folder."""
    prefix = folder.rstrip("/") + "/"
    path = posixpath.normpath(name[len(prefix) :].lstrip("/")) if name.startswith(prefix) else ""
    path = unquote(path) if scheme_of(name) in ("http", "https") else path
    return path if is_plain_path(path) else ""
