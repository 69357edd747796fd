"""safetensors: an 8-byte length, that much JSON, then the tensors end to end."""

import json
import math
import re
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

from streamer.dtypes import DTYPES
from streamer.errors import FormatError, quote
from streamer.formats.columns import Columns, column
from streamer.formats.distributed import rank_files
from streamer.formats.index import Index, TensorEntry
from streamer.formats.parsing import MAX_TENSORS, Context, is_shape, require_limit, truncated
from streamer.sources.base import Source

from . import checksums
from .header import MAX_HEADER_BYTES, TORCH_NAMES

SUFFIXES = (".safetensors",)

_MAX_CONTAINERS = 3 * MAX_TENSORS  # Each tensor's JSON has two lists and an object.
_START = re.compile(rb"\0\0\s*\{")  # The length's high bytes are zero, which tells it from text.
_NUMBER = "(0|[1-9][0-9]{0,18})"
# A tensor's name, its object up to its offsets (which experts repeat), its start and its stop.
_TENSOR = re.compile(
    r'"([^"\\\x00-\x1f]*+)":(\{"dtype":"\w++","shape":\[[0-9,]{0,1280}+\]),'
    rf'"data_offsets":\[{_NUMBER},{_NUMBER}\]\}}'
)
_DTYPES = {code: DTYPES[name] for code, name in TORCH_NAMES.items()}

# JSON objects are parsed as tuples of pairs: duplicate keys stay visible, at no cost per tensor.
_JSON = json.JSONDecoder(object_pairs_hook=tuple)
_Contents = tuple[dict[str, str], Sequence[TensorEntry]]


def matches(head: bytes) -> bool:
    return _START.match(head, 6) is not None


def read_index(source: Source, context: Context) -> Index:
    length = int.from_bytes(source.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise _invalid(source, f"its header claims {length} bytes, above {MAX_HEADER_BYTES}")
    if 8 + length > source.size:
        raise truncated(source, 8 + length)
    context.job.claim_memory(source.name, 12 * length)  # Parsing takes about 10 times its size.
    header = source.read(8, length)
    if length > 2 * _MAX_CONTAINERS:  # An empty list takes 3 bytes here, and 64 once parsed.
        count = header.count(b"[") + header.count(b"{")
        require_limit(source, "its header's count of lists and objects", count, _MAX_CONTAINERS)
    metadata, entries = _compact(source, header) or _any_json(source, header)
    # Take them out of the metadata, or `convert` would save them again beside other tensors.
    value = metadata.pop(checksums.KEY, "")
    checks = checksums.checks_for(source, value, entries) if context.verify else ()
    index = Index(entries, [source], "safetensors", metadata, checks)
    return rank_files.with_pieces(index) if rank_files.KEY in metadata else index


def _any_json(source: Source, header: bytes) -> _Contents:
    position = 8 + len(header)
    metadata, fields = _top_level(source, header)
    entries = [_entry(source, name, pairs, position) for name, pairs in fields.items()]
    entries.sort(key=attrgetter("offset", "nbytes"))
    for entry in entries:
        if entry.offset != position:
            problem = "overlaps its neighbour by" if entry.offset < position else "follows a gap of"
            distance = quote(abs(entry.offset - position))
            raise _invalid(source, f"tensor {quote(entry.name)} {problem} {distance} bytes")
        position += entry.nbytes
    if position > source.size:
        raise truncated(source, position)
    if position < source.size:
        raise _invalid(source, f"{source.size - position} extra bytes follow its last tensor")
    return metadata, entries


def _compact(source: Source, header: bytes) -> _Contents | None:
    """A fast path for headers that are spelt exactly as the safetensors library spells them.

    Parsing 46,000 tensors as JSON takes longer than reading their bytes, so this splits the text
    into columns. It gives what `_any_json` would, or else `None`, and leaves all errors to that.
    """
    try:
        parts = _TENSOR.split(header.decode(), MAX_TENSORS)
        first, *between = parts[::5]
        # The header must end in one unbroken run of tensors, at its top level.
        if not between or between.pop().rstrip(" ") != "}" or set(between) - {","}:
            return None
        if first != "{" and not (first.startswith('{"') and first.endswith(",")):
            return None
        metadata, fields = _top_level(source, first.removesuffix(",").encode() + b"}")
        names, kinds, starts, stops = (parts[at::5] for at in range(1, 5))
        samples = {}
        for kind, row in dict(zip(kinds, range(len(kinds)), strict=True)).items():
            text = f'{kind},"data_offsets":[{starts[row]},{stops[row]}]}}'
            samples[kind] = _entry(source, "", _parse(source, text.encode()), 0)
    except (UnicodeDecodeError, FormatError):
        return None
    alike = list(map(samples.__getitem__, kinds))
    dtypes, shapes, sizes = (column(alike, field) for field in ("dtype", "shape", "nbytes"))
    offsets = list(accumulate(sizes, initial=8 + len(header)))
    if (
        fields
        or len({*names, "__metadata__"}) <= len(names)
        or not all(sample.nbytes for sample in samples.values())  # Empty ones must be sorted.
        or starts != ["0", *stops[:-1]]  # A number has only one spelling.
        or list(map(int, stops)) != list(accumulate(sizes))
        or offsets.pop() != source.size
    ):
        return None
    sources, views, pieces = ([same] * len(names) for same in (source, None, ()))
    rows = Columns(TensorEntry, names, dtypes, shapes, sources, offsets, sizes, views, pieces)
    return metadata, rows


def _top_level(source: Source, header: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    """The metadata, and every other member."""
    fields = _unique(source, _parse(source, header), "its header")
    pairs = fields.pop("__metadata__", None)
    metadata = {} if pairs is None else _unique(source, pairs, "__metadata__")
    for key, value in metadata.items():
        if not isinstance(value, str):
            raise _invalid(source, f"its metadata {quote(key)} is not a string")
    return metadata, fields


def _parse(source: Source, header: bytes) -> object:
    try:
        return _JSON.decode(header.decode())
    except (ValueError, RecursionError) as error:
        raise _invalid(source, f"its header is not JSON ({error})") from None


def _unique(source: Source, pairs: object, subject: str) -> dict[str, Any]:
    if type(pairs) is not tuple:
        raise _invalid(source, f"{subject} is not a JSON object")
    fields = dict(pairs)
    if len(fields) != len(pairs):
        twice = next(key for key, value in pairs if fields.pop(key, fields) is fields)
        raise _invalid(source, f"{subject} has the key {quote(twice)} twice")
    return fields


def _entry(source: Source, name: str, pairs: Any, base: int) -> TensorEntry:
    try:
        fields = dict(pairs)
        code, shape, (start, stop) = fields["dtype"], fields["shape"], fields["data_offsets"]
        dtype = _DTYPES.get(code)
        valid = (
            type(pairs) is tuple
            and len(fields) == len(pairs)
            and type(start) is type(stop) is int
            and 0 <= start <= stop
            and type(shape) is list
            and is_shape(shape)
            and (name.isascii() or bool(name.encode()))  # A lone surrogate cannot be encoded.
        )
    except (KeyError, TypeError, ValueError):
        valid = False
    if not valid:
        raise _invalid(source, f"tensor {quote(name)} lacks a valid name, dtype, shape or offsets")
    if dtype is None:
        raise FormatError(
            f"{source.name}: tensor {quote(name)} has the dtype {quote(code)}, "
            "which this torch does not have; convert it with the tool that wrote it"
        )
    if code == "F4":  # torch packs two values into each element.
        if not shape or shape[-1] % 2:
            raise _invalid(source, f"the F4 tensor {quote(name)} has no even last dimension")
        shape[-1] //= 2
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes != stop - start:
        raise _invalid(
            source,
            f"tensor {quote(name)} needs {nbytes} bytes for {code} {quote(shape)}, "
            f"but its offsets span {quote(stop - start)}",
        )
    return TensorEntry(name, dtype, tuple(shape), source, base + start, nbytes)


def _invalid(source: Source, cause: str) -> FormatError:
    return FormatError(f"{source.name} is not valid safetensors: {cause}; fetch or save it again")
