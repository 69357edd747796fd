"""A torch distributed checkpoint: `.metadata`, and the pieces that it places in `.distcp` files."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import count, zip_longest

from streamer.dtypes import DType
from streamer.errors import FormatError, quote, quote_all
from streamer.formats.index import Checksum, Index, Piece, TensorEntry
from streamer.formats.parsing import Context, past_limit
from streamer.formats.pieces import assemble, tiling_fault
from streamer.sources.base import Reader, Source
from streamer.units import MiB

from . import compression, names, rank_files
from .locating import Located, Wanted, locate
from .metadata import MAX_PIECES, Box, Described, Extent, Metadata, read_metadata

SUFFIXES = ()  # Its folder is known by the names in `names`.

MAX_RANKS = 65_536
_ONE_SAVE = "fetch every file of the checkpoint from one finished save"
_LARGE_VALUE = MiB
_MESSAGE_BYTES = 600


def matches(head: bytes) -> bool:
    start = rb"(?s)\x80[\x02-\x05].{0,12}torch\.distributed\.[\w.]*\.metadata.{1,4}Metadata"
    return head.startswith(b"\x80") and re.match(start, head) is not None


def read_index(source: Source, context: Context) -> Index:
    job = context.job
    parts = [read_metadata(job, file) for file in _metadata_files(source, context)]
    tensors, faults = _merged(source, parts)
    job.claim_memory(source.name, len(tensors) * (_MESSAGE_BYTES + len(source.name)))
    for name, tensor in tensors.items():
        job.raise_if_cancelled()
        if fault := faults.get(name) or _fault(tensor):
            faults[name] = f"{source.name}: {quote(name)} {fault}"
    pieces = [
        Wanted(box.extent, name, box, tensor.dtype)
        for name, tensor in tensors.items()
        if name not in faults and context.wants(name) and isinstance(tensor.dtype, DType)
        for box in tensor.boxes
        if box.extent
    ]
    paths = sorted({piece.extent.path for piece in pieces})
    files = dict(zip(paths, context.open_siblings(paths), strict=True))
    _require_whole_files(source, files, parts)
    if len({piece.extent for piece in pieces}) < len(pieces):
        raise FormatError(f"{source.name} has two pieces in one place; {_ONE_SAVE}")
    located = {} if context.headers_only else locate(job, files, pieces, context.verify)
    _warn_of_values(source, context, parts)
    return _index_of(source, files, tensors, faults, located)


def unfinished(folder: str, sign: str) -> FormatError:
    return FormatError(
        f"{folder} is a torch distributed checkpoint whose save never finished: {sign}; wait for "
        "the save or the copy to end, or load an earlier checkpoint"
    )


def _metadata_files(source: Source, context: Context) -> list[Source]:
    """The file itself, or every rank's if each rank wrote one."""
    folder, _, name = source.name.rpartition("/")
    if name.endswith(names.METADATA + names.UNFINISHED_SUFFIX):
        raise unfinished(folder, f"{quote(name)} was never renamed")
    paths = _ranks_metadata(source, context) if names.rank_of_metadata(name) is not None else [name]
    # A later save has replaced the pieces by the time that it writes this.
    if left := context.find_siblings([path + names.UNFINISHED_SUFFIX for path in paths]):
        raise unfinished(folder, f"{quote(left[0])} was never renamed")
    others = [path for path in paths if path != name]
    files = dict(zip(others, context.open_siblings(others), strict=True))
    return [files.get(path, source) for path in paths]


def _ranks_metadata(source: Source, context: Context) -> list[str]:
    """Nothing records the number of ranks, so go on until eight in a row have no metadata."""
    folder, _, name = source.name.rpartition("/")
    found = {name}
    for first in count(0, 8):
        if first >= MAX_RANKS + 8:
            raise past_limit(source, "its count of ranks", MAX_RANKS)
        if not (
            more := context.find_siblings([*map(names.rank_metadata, range(first, first + 8))])
        ):
            break
        found.update(more)
    paths = [names.rank_metadata(rank) for rank in range(len(found))]
    if missing := [path for path in paths if path not in found]:
        raise unfinished(folder, f"it lacks {quote(missing[0])}")
    if data := context.find_siblings([names.first_data(len(paths) + n) for n in range(8)]):
        raise unfinished(folder, f"it has {quote(data[0])}, but not that rank's metadata")
    return paths


def _merged(source: Source, parts: list[Metadata]) -> tuple[dict[str, Described], dict[str, str]]:
    """The tensors of all the ranks, and what is wrong with those that the ranks disagree on."""
    if sum(len(it.boxes) for part in parts for it in part.tensors.values()) > MAX_PIECES:
        raise past_limit(source, "its count of pieces", MAX_PIECES)
    tensors, faults = parts[0].tensors, {}
    for part in parts[1:]:
        for name, tensor in part.tensors.items():
            if (first := tensors.setdefault(name, tensor))[:2] != tensor[:2]:
                faults[name] = f"has another shape or dtype on some ranks; {_ONE_SAVE}"
            elif first is not tensor:
                first.boxes.extend(tensor.boxes)
    return tensors, faults


def _distinct(boxes: Sequence[Box]) -> list[Box]:
    """Ranks that each write their own metadata also each write what they replicate."""
    return list({box[:2]: box for box in reversed(boxes)}.values())[::-1]


def _fault(tensor: Described) -> str | None:
    if not isinstance(tensor.dtype, DType):
        return f"has the unknown dtype {quote(tensor.dtype)}; cast it"
    for corner, _, extent in tensor.boxes:
        if extent is None:
            return f"lacks its piece at {list(corner)}; {_ONE_SAVE}"
        if extent.extensions and not compression.is_zstd(extent.extensions):
            return (
                f"is stored with the extension {quote_all(list(extent.extensions))}, and only "
                "'stream.zstd/1' on its own is known; load it with torch, and save it without"
            )
    fault = tiling_fault(tensor.shape, [box[:2] for box in _distinct(tensor.boxes)])
    return fault and f"{fault}; {_ONE_SAVE}"


def _require_whole_files(
    source: Source, files: Mapping[str, Source], parts: list[Metadata]
) -> None:
    """Each file must end with its last item, and no two items may share a byte."""
    for file in files.values():
        if file.head[8:10] == b'{"' and rank_files.KEY.encode() in file.head:
            raise FormatError(
                f"{file.name} was written with SerializationFormat.SAFETENSORS, for which the "
                "metadata does not say where tensors lie; save it with HuggingFaceStorageWriter"
            )
    extents = sorted(it for part in parts for it in part.extents if it.path in files)
    for extent, following in zip_longest(extents, extents[1:]):
        file, end = files[extent.path], extent.offset + extent.length
        if following is not None and following.path == extent.path:
            if following.offset < end:
                raise FormatError(
                    f"{source.name} has two items in the same bytes of {quote(extent.path)}; "
                    f"{_ONE_SAVE}"
                )
        elif end != file.size:
            cause = "is truncated or unfinished" if file.size < end else "is of another save"
            raise FormatError(
                f"{file.name} {cause}: it has {file.size} bytes, and {source.name} calls for "
                f"{end}; {_ONE_SAVE}"
            )


def _warn_of_values(source: Source, context: Context, parts: list[Metadata]) -> None:
    sizes = {name: extent.length for part in parts for name, extent in part.values.items()}
    if large := [name for name, n in sizes.items() if n >= _LARGE_VALUE and context.wants(name)]:
        context.job.warn(
            f"{source.name} has large pickled values, which are left out with any tensors in them: "
            f"{quote_all(large, 3)}; save tensors in dicts or lists, or pass exclude="
        )


def _index_of(
    source: Source,
    files: Mapping[str, Source],
    tensors: Mapping[str, Described],
    faults: dict[str, str],
    located: Mapping[Extent, Located | str],
) -> Index:
    entries, checks, unchecked = list[TensorEntry](), list[Checksum](), list[TensorEntry]()
    for name, (dtype, shape, boxes) in tensors.items():
        if name in faults or not isinstance(dtype, DType):
            continue
        found = [located.get(box.extent) for box in boxes if box.extent]
        if not boxes:
            entries.append(TensorEntry(name, dtype, shape, source, 0, 0))
        elif found[0] is None:
            holder = files.get(boxes[0].extent.path if boxes[0].extent else "", source)
            nbytes = math.prod(shape) * dtype.itemsize
            entries.append(TensorEntry(name, dtype, shape, _NotLocated(holder, nbytes), 0, nbytes))
        elif isinstance(pieces := _one_of_each(source, name, boxes, found), str):
            faults[name] = pieces
        else:
            entries.append(assemble(name, shape, [Piece(at, it.entry) for at, it in pieces]))
            own = [it.check for _, it in pieces if it.check]
            checks += own
            unchecked += entries[-1:] if len(own) < len(pieces) else ()
    return Index(
        entries, [source], "torch-distributed", {}, checks, unchecked=unchecked, unreadable=faults
    )


def _one_of_each(
    source: Source, name: str, boxes: Sequence[Box], found: Sequence[Located | str | None]
) -> list[tuple[tuple[int, ...], Located]] | str:
    """A tensor's pieces by their corners, without their replicas, or why it cannot be read."""
    firsts: dict[tuple[int, ...], Located] = {}
    for box, piece in zip(boxes, found, strict=True):
        if not isinstance(piece, Located):
            return str(piece)
        if (first := firsts.setdefault(box.corner, piece)).fingerprint != piece.fingerprint:
            return (
                f"{source.name}: {quote(name)} has different values at {list(box.corner)} in "
                f"{first.entry.source.name} and {piece.entry.source.name}; save it as a DTensor, "
                "or under a name for each rank"
            )
    return list(firsts.items())


class _NotLocated(Source):
    """Stands for a tensor that the load does not read, and whose pieces it has not looked at."""

    def __init__(self, file: Source, nbytes: int) -> None:
        self.name, self.size, self.version = file.name, nbytes, None

    def reader(self, offset: int, nbytes: int) -> Reader:
        raise AssertionError(f"a tensor of {self.name} is read, though it was not selected")
