"""Per-tensor checksums, kept as one value in a safetensors file's `__metadata__`.

Version 1 is `1:` and the base64 of 16-byte XXH3-128 digests: first one of the names, dtypes and
shapes, then one of each tensor's bytes, in the order of the names' code points.
"""

import base64
import json
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from streamer.dtypes import DType
from streamer.errors import IntegrityError, quote
from streamer.formats.index import Checksum, Hasher, TensorEntry
from streamer.sources.base import Source

KEY = "streamer.checksums"
ALGORITHM = "XXH3-128"
PREFIX = "1:"
DIGEST_BYTES = 16


class Summed(NamedTuple):
    """A tensor as torch sees it, with the digest of its bytes in the file."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    digest: bytes


def hasher() -> Hasher:
    import xxhash

    return xxhash.xxh3_128()


def encoded_length(count: int) -> int:
    """The length of the value for `count` tensors. JSON escapes none of its characters."""
    return len(PREFIX) + -(-(count + 1) * DIGEST_BYTES // 3) * 4


def encode(tensors: Iterable[Summed]) -> str:
    ordered = sorted(tensors, key=attrgetter("name"))
    digests = b"".join([_table_digest(ordered), *(tensor.digest for tensor in ordered)])
    return PREFIX + base64.b64encode(digests).decode()


def checks_for(source: Source, value: str, entries: Sequence[TensorEntry]) -> list[Checksum]:
    """None if there is no value, or only one of a later version."""
    if not value.startswith(PREFIX):
        return []
    ordered = sorted(entries, key=attrgetter("name"))
    try:
        digests = base64.b64decode(value.removeprefix(PREFIX), validate=True)
    except ValueError:
        digests = b""
    each = [digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES)]
    if len(each) != len(ordered) + 1 or each[0] != _table_digest(ordered):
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


def _table_digest(ordered: Iterable[Summed | TensorEntry]) -> bytes:
    table = hasher()
    rows = [[tensor.name, tensor.dtype.name, tensor.shape] for tensor in ordered]
    table.update(memoryview(json.dumps(rows, separators=(",", ":")).encode()))
    return table.digest()
