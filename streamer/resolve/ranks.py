"""Finding all of a checkpoint that ranks saved together, from its folder or one of its files."""

from collections.abc import Callable, Collection, Sequence
from itertools import count

from streamer.errors import FormatError, quote, quote_all
from streamer.formats.distributed import names, rank_files
from streamer.formats.distributed.names import RANKS_AHEAD, RankFile
from streamer.formats.distributed.reader import MAX_RANKS, unfinished
from streamer.formats.index import Index
from streamer.formats.parsing import map_io, past_limit, require_limit
from streamer.formats.safetensors import reader as safetensors
from streamer.runtime.job import Job
from streamer.sources.base import Location, Source

from .siblings import OpenFile, Siblings, probe

_MOST_GUESSED_FILES = 4096


def choose_members(folder: Location, listed: Collection[str]) -> list[str]:
    """The metadata among a folder's names, or else every rank's safetensors. Empty for neither."""
    if data := min((it for it in listed if it.endswith(names.DATA_SUFFIX)), default=None):
        if metadata := min(filter(names.is_metadata, listed), default=None):
            return [metadata]  # `.metadata` sorts before a rank's own, as torch prefers it too.
        raise _without_metadata(folder, data)
    return sorted(filter(names.rank_file, listed))


def guess_members(job: Job, folder: Location) -> list[OpenFile]:
    """`choose_members` for a folder that cannot be listed."""
    if source := probe(location := folder.child(names.METADATA)):
        return [(location, source)]
    if probe(location := folder.child(names.first_data(0))):
        return [metadata_beside(location)]
    if source := probe(location := folder.child((first := RankFile(1, 1, 1)).name)):
        siblings = Siblings(job, location)
        return [(location, source), *siblings.open(_others(source, siblings, [first])).values()]
    return []


def metadata_beside(data: Location) -> OpenFile:
    """What a `.distcp` file stands for, since it does not say what it holds."""
    folder = data.parent()
    for name in (names.METADATA, names.rank_metadata(0)):
        if source := probe(location := folder.child(name)):
            return location, source
    raise _without_metadata(folder, names.last_part(data.name))


def without_repeats(files: Sequence[OpenFile]) -> list[OpenFile]:
    """Several named files of one distributed checkpoint all lead to the same tensors."""
    firsts: dict[object, OpenFile] = {}
    for number, file in enumerate(files):
        folder, _, name = file[0].name.rpartition("/")
        firsts.setdefault(folder if names.is_metadata(name) else number, file)
    return list(firsts.values())


def join_rank_files(
    job: Job, files: Sequence[OpenFile], parts: Sequence[Index], index: Callable[[OpenFile], Index]
) -> list[Index]:
    """`parts` are the indexes of `files`. Those that hold pieces become one for each folder."""
    others, by_folder = [], dict[str, list[tuple[Location, Index]]]()
    for (location, _), part in zip(files, parts, strict=True):
        if part.pieces:
            by_folder.setdefault(location.name.rpartition("/")[0], []).append((location, part))
        else:
            others.append(part)
    return others + [it for own in by_folder.values() for it in _joined(job, own, index)]


def _joined(
    job: Job, named: list[tuple[Location, Index]], index: Callable[[OpenFile], Index]
) -> list[Index]:
    """The whole checkpoint or, if no rank has cut any tensor, just the named files."""
    parts = {names.last_part(location.name): part for location, part in named}
    first, siblings = named[0][1].files[0], Siblings(job, named[0][0])
    if known := list(filter(None, map(names.rank_file, parts))):
        more = siblings.open(_others(first, siblings, known))
        if odd := [file.name for _, file in more.values() if not safetensors.matches(file.head)]:
            raise FormatError(f"{odd[0]} is not valid safetensors; fetch or save it again")
        parts |= zip(more, map_io(job, index, list(more.values())), strict=True)
    found = sorted(filter(None, map(names.rank_file, parts)))
    folder, ranks = siblings.folder.name, {it.rank for it in found}
    if not any(part.unreadable for part in parts.values()):  # No piece follows another.
        if len(ranks) == 1:
            job.warn(
                f"{first.name} is one rank's file, and no other rank's is beside it, so its "
                "tensors are whole only if one rank saved them; save with enable_consolidation=True"
            )
        elif len(named) == len(parts) and len(ranks) < max(ranks, default=0):
            absent_rank = next(rank for rank in count(1) if rank not in ranks)
            job.warn(
                f"{folder} has no file shard-{absent_rank:05}-*, though it has a later rank's, so "
                "tensors may be missing; fetch every rank's files from one finished save"
            )
        return [part for _, part in named]
    if len({it.files for it in found}) > 1:
        raise FormatError(f"{folder} holds the files of several saves; remove the older ones")
    joined = rank_files.join(dict(sorted(parts.items())))
    if joined.entries:
        given = f"{max(ranks)} ranks saved it" if ranks else f"it has just {len(parts)} files"
        if absent := names.absent_among(found):
            given += f", and had nothing to write to {quote_all(absent, 3)}"
        job.warn(
            f"{folder} has pieces from HuggingFaceStorageWriter, which records neither the whole "
            f"shapes nor the number of ranks, so its tensors are whole only if {given}; check that"
        )
    return [joined]


def _others(first: Source, siblings: Siblings, known: Sequence[RankFile]) -> list[str]:
    """The ranks' files besides those that are `known`."""
    given = {it.name for it in known}
    if siblings.names is not None:
        return sorted(filter(names.rank_file, siblings.names - given))
    found, files, last = [], known[0].files, max(known).rank
    require_limit(first, "its count of files for each rank", files, _MOST_GUESSED_FILES)
    require_limit(first, "its rank", last, MAX_RANKS)
    for start in count(1, RANKS_AHEAD):
        if start > MAX_RANKS + RANKS_AHEAD:
            raise past_limit(first, "its checkpoint's count of ranks", MAX_RANKS)
        ranks = range(start, start + RANKS_AHEAD)
        guesses = [RankFile(rank, n + 1, files).name for rank in ranks for n in range(files)]
        found += (more := siblings.find([name for name in guesses if name not in given]))
        if not more and start > last:
            break
    return found


def _without_metadata(folder: Location, data: str) -> FormatError:
    sign = f"it has {quote(data)} but not the hidden file '.metadata', which torch writes last"
    return unfinished(folder.name, sign)
