"""Finding out whether a location is a file or a folder, and which of a folder's files to read."""

import fnmatch
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from streamer.errors import DeniedError, FormatError, NotFoundError, OptionError, quote, quote_all
from streamer.runtime.job import Job
from streamer.sources import layouts, locate
from streamer.sources.base import Location, Source, is_web_page
from streamer.units import MiB
from streamer.urls import redact

_CONFIG = "config.json"
_LONGEST_CONFIG = 64 * MiB

Warn = Callable[[str], object]
OpenFile = tuple[Location, Source]
log = logging.getLogger(__name__)


class File(NamedTuple):
    location: Location
    source: Source | None = None
    """Set if finding the file took opening it."""

    def open(self) -> OpenFile:
        return self.location, self.source or self.location.open()


def discover(location: Location, variant: str | None, warn: Warn) -> list[File]:
    """The file itself, or the index or weights that its folder holds."""
    if variant and not re.fullmatch(r"[\w.+-]+", variant):
        raise OptionError(f"variant must be a name such as 'fp16', not {quote(variant)}")
    if location.name.endswith("/"):
        if files := _in_folder(location, variant, warn):
            return files
        raise NotFoundError(f"{location.name} does not exist or holds no weights; check the path")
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
    return _chosen("it is a file", File(location, source))


def _chosen(reason: str, *files: File) -> list[File]:
    log.debug("chose %s, since %s", quote_all([file.location.name for file in files]), reason)
    return list(files)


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
    if names == [] or (names is None and folder.name.endswith((*layouts.WEIGHT_SUFFIXES, ".json"))):
        return []
    if not variant and (names is None or _CONFIG in names) and (path := _declared_weights(folder)):
        return _chosen(f"{_CONFIG} names it", File(folder.child(path)))
    if names is None:
        return _by_usual_names(folder, variant, warn)
    chosen = layouts.choose_files(folder.name, names, variant)
    if len(chosen) == 1 and (index := _index_over(folder, chosen[0], names, variant, warn)):
        return index
    if absent := layouts.shard_in_doubt(chosen):
        warn(
            f"{folder.name} numbers its shards from 0 and has no index, so it may lack "
            f"{quote(absent)}; fetch its index, or give a list of all its files"
        )
    files = [File(folder.child(name)) for name in chosen]
    return _chosen(f"the naming rules prefer that among {len(names)} names", *files)


def _index_over(
    folder: Location, file: str, names: list[str], variant: str | None, warn: Warn
) -> list[File]:
    """The index of the same name as `file`, if the file is only a part of its model.

    transformers reads the file, but its saves can leave either of the two out of date. `names` is
    empty for a folder that cannot be listed.
    """
    if not (index := layouts.index_beside(file, names or layouts.usual_names(variant), variant)):
        return []
    try:
        source = folder.child(index).open()
        if is_web_page(source.head) and index not in names:
            return []
        shards = set(read_shard_index(source).values())
    except (NotFoundError, DeniedError):
        return []
    except FormatError as error:
        warn(f"{quote(file)} is read alone, though it may be only a part of the model: {error}")
        return []
    if shards > {file}:
        return _chosen(f"{quote(file)} is one of its shards", File(folder.child(index), source))
    if file not in shards and not shards.isdisjoint(names):
        warn(
            f"{folder.name} holds both {quote(file)}, which is read, and the shards of "
            f"{quote(index)}; remove the older of the two, or name the one to load"
        )
    return []


def _declared_weights(folder: Location) -> str | None:
    try:
        config = folder.child(_CONFIG).open()
    except (NotFoundError, DeniedError):
        return None
    return layouts.declared_weights(config.name, config.read(0, min(config.size, _LONGEST_CONFIG)))


def _by_usual_names(folder: Location, variant: str | None, warn: Warn) -> list[File]:
    denials = []
    for name in layouts.usual_names(variant):
        location = folder.child(name)
        try:
            source = location.open()
        except NotFoundError:
            continue
        except DeniedError as error:  # S3 also denies a missing key to those who may not list.
            denials.append(error)
            continue
        if not is_web_page(source.head):
            index = _index_over(folder, name, [], variant, warn)
            return index or _chosen("it is the first usual name found", File(location, source))
    if denials:
        raise denials[0]
    return []
