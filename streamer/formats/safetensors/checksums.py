"""Per-tensor checksums, kept as one value in a safetensors file's `__metadata__`.

Version 1 is `1:` and the base64 of 16-byte XXH3-128 digests: first one of the names, dtypes and
shapes, then one of each tensor's bytes, in the order of the names' code points.
"""

import base64
import json
from collections.abc import Iterable, Sequence
from operator import attrgetter

from streamer.errors import IntegrityError, quote
from streamer.formats.index import Checksum, Hasher, TensorEntry
from streamer.sources.base import Source

from .header import Description

KEY = "streamer.checksums"
ALGORITHM = "XXH3-128"
PREFIX = "1:"
DIGEST_BYTES = 16


def hasher() -> Hasher:
    import xxhash

    return xxhash.xxh3_128()


def encoded_length(count: int) -> int:
    """The length of the value for `count` tensors. JSON escapes none of its characters."""
    return len(PREFIX) + -(-(count + 1) * DIGEST_BYTES // 3) * 4


def encode(tensors: Sequence[Description], digests: Sequence[bytes]) -> str:
    order = sorted(range(len(tensors)), key=lambda number: tensors[number][0])
    table = _table_digest(tensors[number] for number in order)
    return PREFIX + base64.b64encode(b"".join([table, *(digests[n] for n in order)])).decode()


def checks_for(source: Source, value: str, entries: Sequence[TensorEntry]) -> list[Checksum]:
    """Empty if there is no value, or one of a later version."""
    if not value.startswith(PREFIX):
        return []
    ordered = sorted(entries, key=attrgetter("name"))
    try:
        digests = base64.b64decode(value.removeprefix(PREFIX), validate=True)
    except ValueError:
        digests = b""
    each = [digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES)]
    if len(each) != len(ordered) + 1 or each[0] != _table_digest(e[:3] for e in ordered):
        raise IntegrityError(
            f"{source.name}: its checksums are not for the names, dtypes and shapes in its header, "
            "so it is damaged or another tool has edited it; fetch or save it again",
            source=source.name,
        )
    return [
        Checksum(
            source, e.offset, e.offset + e.nbytes, ALGORITHM, hasher, d, f"tensor {quote(e.name)}"
        )
        for e, d in zip(ordered, each[1:], strict=True)
    ]


def _table_digest(ordered: Iterable[Description]) -> bytes:
    table, rows = hasher(), [(name, dtype.name, shape) for name, dtype, shape in ordered]
    table.update(memoryview(json.dumps(rows, separators=(",", ":")).encode()))
    return table.digest()
