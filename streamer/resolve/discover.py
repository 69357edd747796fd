"""Finding out whether a location is a file or a folder, and which of a folder's files to read."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from streamer.errors import (
    DeniedError,
    FormatError,
    NotFoundError,
    OptionError,
    SourceError,
    quote,
    quote_all,
)
from streamer.formats import READABLE, foreign
from streamer.formats.channel.head import HEAD
from streamer.formats.distributed.names import DATA_SUFFIX, is_member
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import Location, Source, is_web_page
from streamer.sources.local import BrokenLinkError

from .folder_files import is_model
from .leftovers import Leftovers, find_leftovers
from .manifests import declared_weights, read_shard_index
from .ranks import choose_members, guess_members, metadata_beside
from .siblings import OpenFile as OpenFile

_CONFIG = "config.json"
# Signs in a name that a file is only a part of a model, or a copy that was set aside.
_PART_OR_COPY = r"(?i:-of-\d|rank|part|\.(bak|old|orig|tmp)$)"

Warn = Callable[[str], object]
log = logging.getLogger(__name__)


class File(NamedTuple):
    location: Location
    source: Source | None = None
    """Set if finding the file took opening it."""

    def open(self) -> OpenFile:
        return self.location, self.source or self.location.open()


class Found(NamedTuple):
    """The files to read for one source."""

    files: list[File]
    folder: Location | None = None
    """Set if the source is a folder."""
    names: Sequence[str] = ()
    """The folder's names to account for, if it can be listed."""


def discover(job: Job, location: Location, variant: str | None, warn: Warn) -> Found:
    """The file itself, or the index or weights that its folder holds."""
    if variant and not re.fullmatch(r"[\w.+-]+", variant):
        raise OptionError(f"variant must be a name such as 'fp16', not {quote(variant)}")
    if location.name.endswith("/"):
        if found := _in_folder(job, location, variant, warn):
            return found
        raise NotFoundError(f"{location.name} does not exist or holds no weights; check the path")
    try:
        source = location.open()
    except (NotFoundError, DeniedError):
        # Web servers and S3 both answer 403 or 404 for a folder.
        if found := _in_folder(job, location, variant, warn):
            return found
        raise
    # A server may answer for a folder with its listing, and a store with an empty marker.
    doubtful = source.remote and (not source.size or is_web_page(source.head))
    if doubtful and (found := _in_folder(job, location, variant, warn)):
        return found
    if location.name.endswith(DATA_SUFFIX):
        return Found(_chosen("it describes the named file", File(*metadata_beside(location))))
    return Found(_chosen("it is a file", File(location, source)))


def explain_no_weights(names: Sequence[str], left: Leftovers) -> str:
    """What a folder that gives no tensors holds instead, and what to do."""
    if telling := foreign.identify_folder(names):
        return f"{quote(telling[0])} is {telling[1]}"
    if readable := [path for path, kind in left.weights.items() if kind is READABLE]:
        return f"there are weights in {quote_all(readable)}; {READABLE.fix}"
    for path, kind in left.weights.items():
        return f"{quote(path)} is {kind}"
    if subfolders := sorted(name for name in names if name.endswith("/") and name[0] != "."):
        return f"name one of its folders: {quote_all(subfolders)}"
    holds = f"it has {quote_all(sorted(names))}; " if names else ""
    return f"{holds}fetch the weights, or name the folder that has them"


def _chosen(reason: str, *files: File) -> list[File]:
    log.debug("chose %s, since %s", quote_all([file.location.name for file in files]), reason)
    return list(files)


def _in_folder(job: Job, folder: Location, variant: str | None, warn: Warn) -> Found | None:
    """`None` if there is no sign of a folder."""
    try:
        names = folder.children()
    except BrokenLinkError:
        raise
    except NotFoundError:
        return None
    if names and HEAD in names:
        return None  # A channel, which `find_source` looks for next.
    if names == [] and os.path.isabs(folder.name):
        raise NotFoundError(f"{folder.name} is an empty folder; fetch or mount the weights there")
    if names is None and folder.name.endswith(".ckpt"):  # So Lightning names its folders.
        # A link to a file may refuse a path below it in a way that hides the first error.
        with suppress(SourceError):
            return Found(files, folder) if (files := _by_members(job, folder)) else None
    if names == [] or (names is None and folder.name.endswith((*layouts.WEIGHT_SUFFIXES, ".json"))):
        return None
    has_config = not variant and (names is None or _CONFIG in names)
    if has_config and (path := _declared_weights(job, folder)):
        files = _chosen(f"{_CONFIG} names it", File(folder.child(path)))
        # The config has chosen over the standard names, so those need no word.
        names = [it for it in names or () if not it.startswith(("model.", "pytorch_model."))]
    elif names is None:
        files = _by_usual_names(job, folder, variant, warn)
    else:
        files = _by_names(job, folder, names, variant, warn)
    return Found(files, folder, names or ()) if files else None


def _by_names(
    job: Job, folder: Location, names: list[str], variant: str | None, warn: Warn
) -> list[File]:
    others = [name for name in names if not is_member(name)]
    if len(others) < len(names):
        # A whole model beside a distributed checkpoint was exported from it, and loads faster.
        if not (variant or any(map(is_model, others))) and (own := choose_members(folder, names)):
            return _chosen("ranks saved it", *(File(folder.child(name)) for name in own))
        names = others if any(map(is_model, others)) else names
    try:
        chosen = layouts.choose_files(folder.name, names, variant)
    except FormatError:
        # The usual advice is to name one file, which would load one rank's part of the model.
        weights = sorted(filter(layouts.is_weights, names))
        if telling := foreign.identify_folder(weights):
            raise FormatError(
                f"{folder.name} holds {quote_all(weights)}: {quote(telling[0])} is {telling[1]}"
            ) from None
        raise
    if not chosen:
        return _by_bytes(job, folder, names, variant)
    if len(chosen) == 1 and (index := _index_over(job, folder, chosen[0], names, variant, warn)):
        return index
    if len(chosen) == 1 and foreign.is_one_of_several(chosen[0]):
        warn(f"{folder.name} holds only {quote(chosen[0])}, which is {foreign.RANK_PART}")
    if absent := layouts.shard_in_doubt(chosen):
        warn(
            f"{folder.name} numbers its shards from 0 and has no index, so it may lack "
            f"{quote(absent)}; fetch its index, or give a list of all its files"
        )
    files = [File(folder.child(name)) for name in chosen]
    return _chosen(f"the naming rules prefer that among {len(names)} names", *files)


def _by_bytes(job: Job, folder: Location, names: list[str], variant: str | None) -> list[File]:
    """The one file of weights in a folder where no name is that of weights."""
    files = [] if foreign.identify_folder(names) else [it for it in names if it[-1] != "/"]
    left = find_leftovers(job, folder, files)
    if list(left.weights.values()) == [READABLE] and not (variant or left.unknown):
        [name] = left.weights
        # With a known suffix, the naming rules have passed over it on purpose.
        if not (name.endswith(tuple(layouts.WEIGHT_SUFFIXES)) or re.search(_PART_OR_COPY, name)):
            return _chosen("only its bytes are those of weights", File(folder.child(name)))
    raise NotFoundError(
        f"{folder.name} holds no weights to load: {explain_no_weights(names, left)}"
    )


def _index_over(
    job: Job, folder: Location, file: str, names: list[str], variant: str | None, warn: Warn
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
        shards = set(read_shard_index(job, source).values())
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


def _declared_weights(job: Job, folder: Location) -> str | None:
    try:
        config = folder.child(_CONFIG).open()
    except (NotFoundError, DeniedError):
        return None
    return declared_weights(job, config)


def _by_usual_names(job: Job, folder: Location, variant: str | None, warn: Warn) -> list[File]:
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
            index = _index_over(job, folder, name, [], variant, warn)
            return index or _chosen("it is the first usual name found", File(location, source))
    files = [] if variant else _by_members(job, folder)
    if denials and not files:
        raise denials[0]
    return files


def _by_members(job: Job, folder: Location) -> list[File]:
    files = [File(*file) for file in guess_members(job, folder)]
    return files and _chosen("ranks saved it", *files)
