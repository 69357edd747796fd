"""Finding out whether a location is a file or a folder, and which of a folder's files to read."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from streamer.errors import DeniedError, FormatError, NotFoundError, OptionError, quote, quote_all
from streamer.formats import is_web_page
from streamer.runtime.job import Job
from streamer.sources import layouts, locate
from streamer.sources.base import Location, Source
from streamer.units import MiB
from streamer.urls import redact

_FILE_SUFFIXES = (*layouts.WEIGHT_SUFFIXES, ".json")
_CONFIG = "config.json"
_LONGEST_CONFIG = 64 * MiB

Warn = Callable[[str], object]


class File(NamedTuple):
    location: Location
    source: Source | None = None
    """Set if finding the file took opening it."""


def discover(location: Location, variant: str | None, warn: Warn) -> list[File]:
    """The file itself, or the index or weights that its folder holds."""
    if variant and not re.fullmatch(r"[\w.+-]+", variant):
        raise OptionError(f"variant must be a name such as 'fp16', not {quote(variant)}")
    if location.name.endswith("/"):
        return _in_folder(location, variant, warn) or _nothing_in(location)
    try:
        source = location.open()
    except (NotFoundError, DeniedError):
        # Web servers and S3 both answer 403 or 404 for a folder.
        if files := _in_folder(location, variant, warn):
            return files
        raise
    # A server may answer for a folder with its listing, and a store with an empty marker.
    doubtful = source.remote and (not source.size or is_web_page(source.head))
    if doubtful and (files := _in_folder(location, variant, warn)):
        return files
    return [File(location, source)]


def matching_files(job: Job, sources: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """What the first pattern that matches anything finds in a folder."""
    folder = sources[0]
    for pattern in patterns:
        subfolder, _, glob = pattern.rpartition("/")
        inside = _join(folder, subfolder) if subfolder else folder
        if not glob:
            return [inside]
        with suppress(NotFoundError):
            children = locate(job, inside).children()
            if found := sorted(fnmatch.filter([glob] if children is None else children, glob)):
                return [_join(inside, name) for name in found]
    raise NotFoundError(
        f"{redact(folder)} has no file like {quote_all(list(patterns))}; check the path"
    )


def _join(folder: str, path: str) -> str:
    base, mark, query = folder.partition("?") if folder.startswith("http") else (folder, "", "")
    return f"{base.rstrip('/')}/{path}{mark}{query}"


def read_shard_index(source: Source) -> dict[str, str]:
    if source.size > layouts.MAX_INDEX_BYTES:
        raise FormatError(
            f"{source.name} has {source.size} bytes, above the {layouts.MAX_INDEX_BYTES} allowed "
            "for an index; check the path"
        )
    return layouts.parse_shard_index(source.name, source.read(0, source.size))


def _in_folder(folder: Location, variant: str | None, warn: Warn) -> list[File]:
    """Empty if there is no sign of a folder."""
    try:
        names = folder.children()
    except NotFoundError:
        return []
    if names == [] or (names is None and folder.name.endswith(_FILE_SUFFIXES)):
        return []
    if not variant and (names is None or _CONFIG in names) and (files := _as_declared(folder)):
        return files
    if names is None:
        return _by_usual_names(folder, variant, warn)
    chosen = layouts.choose_files(folder.name, names, variant)
    if len(chosen) == 1 and (index := layouts.index_beside(chosen[0], names, variant)):
        return [_index_over(folder, chosen[0], index, names, warn) or File(folder.child(chosen[0]))]
    if absent := layouts.shard_in_doubt(chosen):
        warn(
            f"{folder.name} numbers its shards from 0 and has no index, so it may lack "
            f"{quote(absent)}; fetch its index, or give a list of all its files"
        )
    return [File(folder.child(name)) for name in chosen]


def _index_over(
    folder: Location, file: str, index: str, names: list[str], warn: Warn
) -> File | None:
    """The index, if the file of the same name is only a part of its model.

    transformers reads the file, but its saves can leave either of the two out of date.
    """
    try:
        source = folder.child(index).open()
        if is_web_page(source.head) and index not in names:
            return None
        shards = set(read_shard_index(source).values())
    except (NotFoundError, DeniedError):
        return None
    except FormatError as error:
        warn(f"{quote(file)} is read alone, though it may be only a part of the model: {error}")
        return None
    if shards > {file}:
        return File(folder.child(index), source)
    if file not in shards and not shards.isdisjoint(names):
        warn(
            f"{folder.name} holds both {quote(file)}, which is read, and the shards of "
            f"{quote(index)}; remove the older of the two, or name the one to load"
        )
    return None


def _as_declared(folder: Location) -> list[File]:
    try:
        config = folder.child(_CONFIG).open()
    except (NotFoundError, DeniedError):
        return []
    text = config.read(0, min(config.size, _LONGEST_CONFIG))
    path = layouts.declared_weights(config.name, text)
    return [File(folder.child(path))] if path else []


def _by_usual_names(folder: Location, variant: str | None, warn: Warn) -> list[File]:
    denials = []
    names = layouts.usual_names(variant)
    for name in names:
        location = folder.child(name)
        try:
            source = location.open()
        except NotFoundError:
            continue
        except DeniedError as error:  # Without the right to list, S3 says so of a missing key too.
            denials.append(error)
            continue
        if not is_web_page(source.head):
            index = layouts.index_beside(name, names, variant)
            whole = _index_over(folder, name, index, [], warn) if index else None
            return [whole or File(location, source)]
    if denials:
        raise denials[0]
    return []


def _nothing_in(folder: Location) -> list[File]:
    raise NotFoundError(f"{folder.name} does not exist or holds no weights; check the path")
