"""Pure: the safetensors files that `HuggingFaceStorageWriter` writes, one or more for each rank.

Each says where its tensors start within the whole ones. None says how large those are.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from streamer.errors import FormatError, quote
from streamer.formats.index import Index, Piece, TensorEntry
from streamer.formats.parsing import MAX_TENSORS, is_shape, past_limit
from streamer.formats.pieces import assemble, tiling_fault
from streamer.sources.base import Source

from .names import rank_file

KEY = "DCP_SHARDING_INFO"
_VERSION_KEY = "DCP_VERSION"
_ALL_FILES = "fetch every rank's files from one finished save, and load their folder"


def with_pieces(index: Index) -> Index:
    """Set `pieces` for one file. What does not start at a tensor's corner is unreadable alone."""
    file = index.files[0]
    if not f"{(version := index.metadata.get(_VERSION_KEY, '1'))}.".startswith("1."):
        raise FormatError(
            f"{file.name} has the {_VERSION_KEY} {quote(version)}, and only version 1 is known; "
            "upgrade streamer, or use torch's consolidate_safetensors_files"
        )
    pieces = _pieces(file, index.metadata[KEY], index.entries)
    later = {it.entry.name for it in pieces if any(it.corner)}
    message = f"{file.name} has one rank's pieces of tensors; {_ALL_FILES}"
    entries = [entry for entry in index.entries if entry.name not in later]
    return replace(index, entries=entries, pieces=pieces, unreadable=dict.fromkeys(later, message))


def join(files: Mapping[str, Index]) -> Index:
    """Whole tensors from the files of these names. Each reaches as far as its pieces do."""
    parts = list(files.values())
    if sum(len(part.pieces) for part in parts) > MAX_TENSORS:
        raise past_limit(parts[0].files[0], "its checkpoint's count of pieces", MAX_TENSORS)
    by_name: dict[str, dict[str, Piece]] = {}
    for file, part in files.items():
        if KEY not in part.metadata:
            raise FormatError(
                f"{part.files[0].name} has no {KEY} to place its pieces; {_ALL_FILES}"
            )
        for piece in part.pieces:
            by_name.setdefault(piece.entry.name, {})[file] = piece
    ranks = max((it.rank for it in map(rank_file, files) if it), default=0)
    entries, faults = [], {}
    for name, own in by_name.items():
        pieces = list(own.values())
        ends = [map(sum, zip(at, entry.shape, strict=True)) for at, entry in pieces]
        shape = tuple(map(max, zip(*ends, strict=False)))
        if fault := _fault(shape, pieces) or _lacks_last_piece(own, ranks, files):
            faults[name] = f"{pieces[0].entry.source.name}: {quote(name)} {fault}; {_ALL_FILES}"
        else:
            entries.append(assemble(name, shape, pieces))
    metadata = {key: value for part in parts for key, value in part.metadata.items()}
    # A file's checksums cover all of its tensors or none.
    bare = {it.entry.name for part in parts if part.unchecked for it in part.pieces}
    return Index(
        entries,
        [file for part in parts for file in part.files],
        "safetensors",
        # Without these, or `convert` would save whole tensors as pieces.
        {key: value for key, value in metadata.items() if key not in (KEY, _VERSION_KEY)},
        [check for part in parts for check in part.checks],
        unchecked=[entry for entry in entries if entry.name in bare],
        unreadable=faults,
    )


def _fault(shape: tuple[int, ...], pieces: Sequence[Piece]) -> str | None:
    if len({piece.entry.dtype for piece in pieces}) > 1 or not is_shape(shape):
        return "has pieces that differ in dtype, or that reach too far"
    return tiling_fault(shape, [(at, entry.shape) for at, entry in pieces])


def _lacks_last_piece(own: Mapping[str, Piece], ranks: int, files: Collection[str]) -> str | None:
    """No mesh cuts a tensor for every rank but the last, so that rank's file is then missing."""
    if not len(own) == ranks - 1 > 1 or any(0 in it.entry.shape for it in own.values()):
        return None
    last = (first := rank_file(next(iter(own)))) and first._replace(rank=ranks).name
    return f"lacks its piece in {quote(last)}" if last and last not in files else None


def _pieces(file: Source, text: str, entries: Sequence[TensorEntry]) -> list[Piece]:
    try:
        table = json.loads(text)
        # A tool that rewrites a file may keep its metadata. Without an offset, a tensor is whole.
        corners = [table.get(it.name, {}).get("saved_offsets", ()) for it in entries]
    except (ValueError, AttributeError, RecursionError):
        raise FormatError(f"{file.name} has a {KEY} that is not valid; {_ALL_FILES}") from None
    pieces = []
    for corner, entry in zip(corners, entries, strict=True):
        if not is_shape(corner) or (any(corner) and len(corner) != len(entry.shape)):
            raise FormatError(f"{file.name} misplaces {quote(entry.name)}; {_ALL_FILES}")
        pieces.append(Piece(tuple(corner) if any(corner) else (0,) * len(entry.shape), entry))
    return pieces
