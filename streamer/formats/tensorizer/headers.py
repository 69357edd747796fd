"""Pure: a file's index and tensor headers. Bad bytes raise `ValueError` or `struct.error`."""

import json
import struct
from functools import lru_cache
from typing import NamedTuple

from streamer.dtypes import DType, dtype_named
from streamer.errors import quote
from streamer.formats.parsing import MAX_NESTING, MAX_RANK, Cursor, is_shape

MAGIC = b"|TZR|"
FILE_HEADER = struct.Struct("<5sI32sQ8xQQ")  # Magic, version, flags, bytes, tensors, index size.
ENCRYPTED, VERSIONED = 1, 2
END_MARK_BYTES = 8
CRC32, SHA256 = 0, 1
DERIVATION, CHUNKED, WHOLE = 1, 2, 3
KEY_BYTES, MAC_BYTES, NONCE_BYTES = 32, 16, 24
NUMPY_NAMES = {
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


Derivation = tuple[int, int, bytes]  # Argon2id's passes, memory and salt.


class Encryption(NamedTuple):
    derivation: Derivation | None
    chunk_bytes: int
    nonce: bytes
    macs: bytes


class TensorHeader(NamedTuple):
    digests: dict[int, bytes]
    hashed: bytes
    """What the digests cover before the tensor's plain bytes."""
    encryption: Encryption | None


def chunk_nonce(first: bytes, number: int) -> bytes:
    counted: int = (int.from_bytes(first, "little") + number) % 256**NONCE_BYTES
    return counted.to_bytes(NONCE_BYTES, "little")


def parse_row(fields: Cursor, versioned: bool) -> Row:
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
    data, stop = fields.data, fields.position - 24
    description = data[middle : middle + 1] + data[start:middle] + data[middle + 1 : stop]
    return Row(name, dtype, tuple(shape), code[:1] == b">", header, offset, nbytes, description)


def parse_header(data: bytes, row: Row, encrypted: bool) -> TensorHeader:
    fields = Cursor(data)
    size, _ = fields.unpack("<QH")
    if size != len(data) or fields.take(len(row.description)) != row.description:
        raise ValueError("it disagrees with the index")
    block = Cursor(fields.sized(2))
    hashed = bytearray(data[: fields.position])
    digests = {}
    for _ in range(block.number(1)):
        kind, digest = block.number(1), block.sized(1)
        if {CRC32: 4, SHA256: 32}.get(kind) != len(digest) or kind in digests:
            raise ValueError(f"it has an unknown hash of kind {kind} and {len(digest)} bytes")
        digests[kind] = digest[::-1] if kind == CRC32 else digest
        end = fields.position - len(block.data) + block.position
        hashed[end - len(digest) : end] = bytes(len(digest))
    encryption = _encryption(Cursor(fields.sized(8)), row.nbytes) if encrypted else None
    if block.position != len(block.data) or fields.number(8) != row.nbytes:
        raise ValueError("its lengths disagree with the index")
    if fields.position != size:
        raise ValueError(f"it has {size - fields.position} bytes to spare")
    return TensorHeader(digests, bytes(hashed) + data[-8:], encryption)


def _encryption(block: Cursor, nbytes: int) -> Encryption | None:
    if not nbytes:
        return None
    fields = [Cursor(block.sized(8)) for _ in range(block.number(2))]
    by_kind = {field.number(2): field for field in fields}
    derivation = _derivation(by_kind.pop(DERIVATION)) if DERIVATION in by_kind else None
    if list(by_kind) == [WHOLE]:
        field = by_kind[WHOLE]
        return Encryption(derivation, nbytes, field.take(NONCE_BYTES), field.take(MAC_BYTES))
    if list(by_kind) != [CHUNKED]:
        raise ValueError("it names no known cipher")
    chunk_bytes, nonce, count = by_kind[CHUNKED].unpack(f"<Q{NONCE_BYTES}sQ")
    if count == 1:
        chunk_bytes = nbytes
    elif chunk_bytes < 1024 or count != -(-nbytes // chunk_bytes):
        raise ValueError(f"{count} chunks of {chunk_bytes} bytes do not make {nbytes}")
    return Encryption(derivation, chunk_bytes, nonce, by_kind[CHUNKED].take(count * MAC_BYTES))


def _derivation(field: Cursor) -> Derivation:
    method, passes, memory, algorithm = field.unpack("<HQQi")
    salt = field.sized(2)
    if (method, algorithm, len(salt)) != (1, 2, 16) or not passes or memory < 8192:
        raise ValueError("its key derivation is not Argon2id")
    return passes, memory, salt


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
    """The code is numpy's. For a type that numpy lacks, torch's name follows it."""
    numpy, _, opaque = code.decode(errors="replace").partition("\0")
    if numpy[:1] not in ("<", ">", "|"):
        return None
    if not opaque:
        return dtype_named(NUMPY_NAMES.get(numpy[1:], ""))
    dtype = dtype_named(opaque)
    return dtype if dtype and numpy[1:] == f"V{dtype.itemsize}" else None
