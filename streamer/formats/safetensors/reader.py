"""safetensors: an 8-byte length, that much JSON, then the tensors end to end."""

import json
import math
from itertools import accumulate, repeat
from operator import attrgetter
from typing import Any

from streamer.dtypes import DTYPES
from streamer.errors import FormatError, quote
from streamer.formats.index import Index, TensorEntry
from streamer.formats.limits import MAX_TENSORS, is_shape, past_limit
from streamer.formats.reading import Reading, truncated
from streamer.runtime.collector import collector_paused, named_tuples
from streamer.sources.base import Source

from . import checksums
from .compact import columns_of

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_MOST_OPENED = 3 * MAX_TENSORS
_SURELY_SMALL = 2 * _MOST_OPENED

TORCH_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
_DTYPES = {code: DTYPES[name] for code, name in TORCH_NAMES.items()}

# JSON objects are parsed as tuples of pairs: duplicate keys stay visible, at no cost per tensor.
_Pairs = tuple[tuple[str, Any], ...]
_Contents = tuple[dict[str, str], list[TensorEntry]]
_JSON = json.JSONDecoder(object_pairs_hook=tuple)


def matches(head: bytes) -> bool:
    # A length's high bytes are zero, which no text's are.
    return head[8:].lstrip()[:1] == b"{" and b"\0" in head[:8]


def read_index(source: Source, reading: Reading) -> Index:
    length = int.from_bytes(source.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise _bad(source, f"its header claims {length} bytes, above {MAX_HEADER_BYTES}")
    if 8 + length > source.size:
        raise truncated(source, 8 + length)
    reading.job.guard.check_memory(source.name, 12 * length)  # About 10 times, once parsed.
    header = source.read(8, length)
    # An empty list takes 3 bytes here and 64 once parsed. A tensor has two lists and an object.
    if (
        length > _SURELY_SMALL
        and (opened := header.count(b"[") + header.count(b"{")) > _MOST_OPENED
    ):
        raise past_limit(source, "its header's count of lists and objects", opened, _MOST_OPENED)
    with collector_paused():
        metadata, entries = _compact(source, header) or _any_json(source, header)
    # Out of the metadata, or they would be saved again beside other tensors.
    summed = metadata.pop(checksums.KEY, "")
    if not reading.verify:
        return Index(entries, [source], "safetensors", metadata)
    checks = checksums.checks_for(source, summed, entries)
    return Index(entries, [source], "safetensors", metadata, checks, () if checks else entries)


def _any_json(source: Source, header: bytes) -> _Contents:
    base = 8 + len(header)
    metadata, fields = _top_level(source, header)
    entries = [_entry(source, name, pairs, base) for name, pairs in fields.items()]
    entries.sort(key=attrgetter("offset", "nbytes"))
    _require_exact_cover(source, entries, base)
    return metadata, entries


def _compact(source: Source, header: bytes) -> _Contents | None:
    """What `_any_json` would give, or `None`. That alone says what is wrong with a header."""
    try:
        if (columns := columns_of(header.decode(), MAX_TENSORS)) is None:
            return None
        before, names, kinds, starts, stops = columns
        metadata, fields = _top_level(source, before.encode())
        models = {}
        for kind, row in dict(zip(kinds, range(len(kinds)), strict=True)).items():
            text = f'{kind},"data_offsets":[{starts[row]},{stops[row]}]}}'
            models[kind] = _entry(source, "", _parse(source, text.encode()), 0)
    except (UnicodeDecodeError, FormatError):
        return None
    alike = list(map(models.__getitem__, kinds))
    dtypes, shapes = map(attrgetter("dtype"), alike), map(attrgetter("shape"), alike)
    sizes = list(map(attrgetter("nbytes"), alike))
    ends, base = list(accumulate(sizes)), 8 + len(header)
    if (
        fields
        or len({*names, "__metadata__"}) <= len(names)
        or not all(model.nbytes for model in models.values())  # Empty ones must be sorted.
        or (starts, stops, source.size) != ([0, *ends[:-1]], ends, base + ends[-1])
    ):
        return None
    offsets = map(base.__add__, starts)
    rows = (names, dtypes, shapes, repeat(source), offsets, sizes, repeat(None), repeat(()))
    return metadata, named_tuples(TensorEntry, *rows)


def _top_level(source: Source, header: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    """The metadata, and every other member."""
    fields = _unique(source, _parse(source, header), "its header")
    return _metadata(source, fields.pop("__metadata__", None)), fields


def _parse(source: Source, header: bytes) -> object:
    try:
        return _JSON.decode(header.decode())
    except (ValueError, RecursionError) as error:
        raise _bad(source, f"its header is not JSON ({error})") from None


def _unique(source: Source, pairs: object, subject: str) -> dict[str, Any]:
    if type(pairs) is not tuple:
        raise _bad(source, f"{subject} is not a JSON object")
    fields = dict(pairs)
    if len(fields) != len(pairs):
        twice = next(key for key, value in pairs if fields.pop(key, fields) is fields)
        raise _bad(source, f"{subject} has the key {quote(twice)} twice")
    return fields


def _metadata(source: Source, pairs: _Pairs | None) -> dict[str, str]:
    metadata = {} if pairs is None else _unique(source, pairs, "__metadata__")
    for key, value in metadata.items():
        if not isinstance(value, str):
            raise _bad(source, f"its metadata {quote(key)} is not a string")
    return metadata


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
        raise _bad(source, f"tensor {quote(name)} lacks a valid name, dtype, shape or offsets")
    if dtype is None:
        raise FormatError(
            f"{source.name}: tensor {quote(name)} has the dtype {quote(code)}, "
            "which this torch does not have; convert it with the tool that wrote it"
        )
    if code == "F4":  # torch packs two values into each element.
        if not shape or shape[-1] % 2:
            raise _bad(source, f"the F4 tensor {quote(name)} has no even last dimension")
        shape[-1] //= 2
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes != stop - start:
        raise _bad(
            source,
            f"tensor {quote(name)} needs {nbytes} bytes for {code} {quote(shape)}, "
            f"but its offsets span {quote(stop - start)}",
        )
    return TensorEntry(name, dtype, tuple(shape), source, base + start, nbytes)


def _require_exact_cover(source: Source, entries: list[TensorEntry], position: int) -> None:
    for entry in entries:
        if entry.offset != position:
            problem = "overlaps its neighbour by" if entry.offset < position else "follows a gap of"
            distance = quote(abs(entry.offset - position))
            raise _bad(source, f"tensor {quote(entry.name)} {problem} {distance} bytes")
        position += entry.nbytes
    if position > source.size:
        raise truncated(source, position)
    if position < source.size:
        raise _bad(source, f"{source.size - position} extra bytes follow its last tensor")


def _bad(source: Source, cause: str) -> FormatError:
    return FormatError(f"{source.name} is not valid safetensors: {cause}; fetch or save it again")
