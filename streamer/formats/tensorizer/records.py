"""Pure: the records of a `.tensors` file. Bad bytes raise `ValueError` or `struct.error`."""

import json
from functools import lru_cache
from typing import NamedTuple

from streamer.dtypes import DType, dtype_named
from streamer.errors import quote
from streamer.formats.limits import MAX_NESTING, MAX_RANK, is_shape
from streamer.formats.reading import Fields

CRC32, SHA256 = 0, 1
MAC_BYTES = 16
NONCE_BYTES = 24

_DIGEST_BYTES = {CRC32: 4, SHA256: 32}
_DERIVATION, _CHUNKED, _WHOLE = 1, 2, 3
_NUMPY_NAMES = {
    "b1": "bool",
    **{f"i{n}": f"int{8 * n}" for n in (1, 2, 4, 8)},
    **{f"u{n}": f"uint{8 * n}" for n in (1, 2, 4, 8)},
    **{f"f{n}": f"float{8 * n}" for n in (2, 4, 8)},
    **{f"c{n}": f"complex{8 * n}" for n in (8, 16)},
}


class Row(NamedTuple):
    """A tensor as the index lists it."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    big_endian: bool
    header: int
    offset: int
    nbytes: int
    """Zero for a meta tensor, whatever its shape."""
    description: bytes
    """Its type, name, dtype and shape, as its own header must repeat them."""


class Derivation(NamedTuple):
    """Argon2id's inputs, but for the passphrase."""

    passes: int
    memory: int
    salt: bytes


class Cipher(NamedTuple):
    derivation: Derivation | None
    chunk_bytes: int
    nonce: bytes
    macs: bytes


class Header(NamedTuple):
    digests: dict[int, bytes]
    hashed: bytes
    """What the digests cover before the tensor's plain bytes."""
    cipher: Cipher | None


def parse_row(fields: Fields, versioned: bool) -> Row:
    version = fields.number(4) if versioned else 1
    if not 1 <= version <= 5:
        raise ValueError(f"an index entry has the unknown version {version}")
    start = fields.position
    name = _name(fields.sized(2))
    middle = fields.position
    _, length = fields.take(2)
    code = fields.take(length + 1)
    *shape, header, offset, nbytes = fields.unpack(f"<{code[-1]}{'Q' if version == 5 else 'I'}3Q")
    if not is_shape(shape):
        raise ValueError(f"tensor {quote(name)} is too large or has over {MAX_RANK} dimensions")
    dtype = _dtype(code[:-1])
    if dtype is None:
        shown = quote(code[:-1].decode(errors="replace"))
        raise ValueError(f"tensor {quote(name)} has the dtype {shown}, which this torch lacks")
    data = fields.data
    description = (
        data[middle : middle + 1] + data[start:middle] + data[middle + 1 : fields.position - 24]
    )
    return Row(name, dtype, tuple(shape), code[:1] == b">", header, offset, nbytes, description)


def parse_header(data: bytes, row: Row, encrypted: bool) -> Header:
    fields = Fields(data)
    size, _ = fields.unpack("<QH")
    if size != len(data) or fields.take(len(row.description)) != row.description:
        raise ValueError("it disagrees with the index")
    block = Fields(fields.sized(2))
    hashed = bytearray(data[: fields.position])
    digests = {}
    for _ in range(block.number(1)):
        kind, digest = block.number(1), block.sized(1)
        if _DIGEST_BYTES.get(kind) != len(digest) or kind in digests:
            raise ValueError(f"it has an unknown hash of kind {kind} and {len(digest)} bytes")
        digests[kind] = digest[::-1] if kind == CRC32 else digest
        end = fields.position - len(block.data) + block.position
        hashed[end - len(digest) : end] = bytes(len(digest))
    cipher = _cipher(Fields(fields.sized(8)), row.nbytes) if encrypted else None
    if block.position != len(block.data) or fields.number(8) != row.nbytes:
        raise ValueError("its lengths disagree with the index")
    if fields.position != size:
        raise ValueError(f"it has {size - fields.position} bytes to spare")
    return Header(digests, bytes(hashed) + data[-8:], cipher)


def _cipher(block: Fields, nbytes: int) -> Cipher | None:
    if not nbytes:
        return None
    records = [Fields(block.sized(8)) for _ in range(block.number(2))]
    by_kind = {record.number(2): record for record in records}
    derivation = _derivation(by_kind.pop(_DERIVATION)) if _DERIVATION in by_kind else None
    if list(by_kind) == [_WHOLE]:
        record = by_kind[_WHOLE]
        return Cipher(derivation, nbytes, record.take(NONCE_BYTES), record.take(MAC_BYTES))
    if list(by_kind) != [_CHUNKED]:
        raise ValueError("it names no known cipher")
    chunk_bytes, nonce, count = by_kind[_CHUNKED].unpack(f"<Q{NONCE_BYTES}sQ")
    if count == 1:
        chunk_bytes = nbytes
    elif chunk_bytes < 1024 or count != -(-nbytes // chunk_bytes):
        raise ValueError(f"{count} chunks of {chunk_bytes} bytes do not make {nbytes}")
    return Cipher(derivation, chunk_bytes, nonce, by_kind[_CHUNKED].take(count * MAC_BYTES))


def _derivation(record: Fields) -> Derivation:
    method, passes, memory, algorithm = record.unpack("<HQQi")
    salt = record.sized(2)
    if (method, algorithm, len(salt)) != (1, 2, 16) or not passes or memory < 8192:
        raise ValueError("its key derivation is not Argon2id")
    return Derivation(passes, memory, salt)


def _name(raw: bytes) -> str:
    if raw[:1] != b"\x1e":
        return raw.decode()
    # A nested path: a flat JSON array.
    path = json.loads(raw[1:].decode()) if raw.count(b"[") + raw.count(b"{") < MAX_NESTING else None
    if type(path) is not list or not path or any(type(part) not in (str, int) for part in path):
        raise ValueError(f"{quote(raw)} is not a tensor's path")
    return ".".join(map(str, path)).encode().decode()  # Refuses a lone surrogate.


@lru_cache(64)
def _dtype(code: bytes) -> DType | None:
    """From numpy's spelling, which torch's follows where numpy lacks the type."""
    numpy, _, opaque = code.decode(errors="replace").partition("\0")
    if numpy[:1] not in ("<", ">", "|"):
        return None
    if not opaque:
        return dtype_named(_NUMPY_NAMES.get(numpy[1:], ""))
    dtype = dtype_named(opaque)
    return dtype if dtype and numpy[1:] == f"V{dtype.itemsize}" else None
