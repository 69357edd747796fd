"""tensorizer: an index, then each tensor behind a header that holds its hashes."""

import hashlib
import json
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from streamer.errors import OptionError, StreamerWarning, quote, quote_all
from streamer.formats.hashers import Crc32, primed
from streamer.formats.limits import MAX_TABLE_BYTES

from .encryption import Cipher, fresh_nonce
from .layout import Layout, pour, require_loadable, unsupported
from .records import Record
from .store import Draft

_FILE_HEADER = struct.Struct("<5sI32sQ8xQQ")
_TENSOR_START = struct.Struct("<QH")
_LOCATION = struct.Struct("<QQQ")
_END = bytes(8)
_STATE_DICT_ENTRY = 2
_ENCRYPTED, _VERSIONED_ENTRIES = 1, 2
_PLAIN_VERSION, _OPAQUE_VERSION, _ENCRYPTED_VERSION, _LONG_VERSION = 1, 2, 3, 5
_LONGEST_NAME = 0xFFFF
_NUMPY_HAS = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_OPAQUE = ("bfloat16", "complex32", "float8", "bits")


class TensorizerLayout(Layout):
    def __init__(self, records: Sequence[Record], key: str | bytes | None) -> None:
        if not records:
            raise OptionError("tensorizer cannot read a file of no tensors; save another format")
        self.records = records
        self._descriptions = [_describe(record) for record in records]
        _warn_if_unreadable(records)
        self._cipher = None if key is None else Cipher(key)
        self._versioned = any(map(_is_long, records))
        hashes = len(self._hash_block(0, bytes(32)))
        self._header_sizes = [
            _TENSOR_START.size + len(description) + hashes + self._crypt_length(record) + 8
            for record, description in zip(records, self._descriptions, strict=True)
        ]
        entry = _LOCATION.size + 4 * self._versioned
        index = sum(map(len, self._descriptions)) + entry * len(records)
        require_loadable("the index's size", index, MAX_TABLE_BYTES)
        spans = [size + r.nbytes for size, r in zip(self._header_sizes, records, strict=True)]
        self._offsets = list(accumulate(spans, initial=_FILE_HEADER.size + index))
        self.size = self._offsets[-1] + len(_END)

    def write_record(self, number: int, draft: Draft) -> None:
        record, size = self.records[number], self._header_sizes[number]
        start = _TENSOR_START.pack(size, 0) + self._descriptions[number]
        length = record.nbytes.to_bytes(8, "little")
        # The hashes cover the header too, with themselves zeroed and without its crypt block.
        hashed = start + self._hash_block(0, bytes(32)) + length
        crc, sha256, crypt_block = primed(Crc32, hashed), hashlib.sha256(hashed), b""
        offset = self._offsets[number] + size
        if self._cipher is None:
            pour(record, draft, offset, crc.update, sha256.update)
        else:
            nonce, macs = fresh_nonce(), []
            for mac, data in self._cipher.encrypt(nonce, _hashing(record, sha256.update)):
                draft.write(offset, data)
                offset += len(data)
                macs.append(mac)
            crypt_block = self._cipher.block(nonce, macs)
        hashes = self._hash_block(int.from_bytes(crc.digest()), sha256.digest())
        header = start + hashes + crypt_block + length
        draft.write(self._offsets[number], memoryview(header))

    def write_framing(self, draft: Draft) -> None:
        index = b"".join(map(self._index_entry, range(len(self.records))))
        flags = _VERSIONED_ENTRIES + _ENCRYPTED * bool(self._cipher) if self._versioned else 0
        total = sum(record.nbytes for record in self.records)
        header = _FILE_HEADER.pack(
            b"|TZR|", self._version(), bytes([flags]), total, len(self.records), len(index)
        )
        draft.write(0, memoryview(header + index))
        draft.write(self._offsets[-1], memoryview(_END))

    def _version(self) -> int:
        """The lowest that will do, which the most releases of tensorizer can read."""
        if self._versioned:
            return _LONG_VERSION
        if self._cipher:
            return _ENCRYPTED_VERSION
        plain = all(record.dtype.name in _NUMPY_HAS for record in self.records)
        return _PLAIN_VERSION if plain else _OPAQUE_VERSION

    def _index_entry(self, number: int) -> bytes:
        record, offset = self.records[number], self._offsets[number]
        version = _LONG_VERSION if _is_long(record) else _PLAIN_VERSION
        description = self._descriptions[number]
        named = 3 + int.from_bytes(description[1:3], "little")
        return (
            (version.to_bytes(4, "little") if self._versioned else b"")
            # The index has the type after the name, and a tensor's header has it before.
            + description[1:named]
            + description[:1]
            + description[named:]
            + _LOCATION.pack(offset, offset + self._header_sizes[number], record.nbytes)
        )

    def _hash_block(self, crc: int, sha256: bytes) -> bytes:
        # No CRC of encrypted data, since it would give away bits of the plaintext.
        hashes = [] if self._cipher else [struct.pack("<BBI", 0, 4, crc)]
        hashes.append(struct.pack("<BB", 1, len(sha256)) + sha256)
        body = bytes([len(hashes)]) + b"".join(hashes)
        return len(body).to_bytes(2, "little") + body

    def _crypt_length(self, record: Record) -> int:
        return self._cipher.block_length(record.nbytes) if self._cipher else 0


def _warn_if_unreadable(records: Sequence[Record]) -> None:
    empty = [record for record in records if not record.nbytes]
    if names := [r.members[0].name for r in empty if r.dtype.name not in _NUMPY_HAS]:
        warnings.warn(
            "streamer will load this file, but tensorizer 2.12 fails on empty tensors of a dtype "
            f"that numpy lacks, even in its own files; for its sake, cast {quote_all(names, 3)}",
            StreamerWarning,
            stacklevel=1,
        )


def _hashing(record: Record, update: Callable[[memoryview], object]) -> Iterator[memoryview]:
    for chunk in record.chunks():
        update(chunk.data)
        yield chunk.data


def _is_long(record: Record) -> bool:
    return any(size >= 1 << 32 for size in record.members[0].shape)


def _describe(record: Record) -> bytes:
    """A tensor's type, name, dtype and shape."""
    name, shape, _ = record.members[0]
    # A name that is empty, or starts like a nested path, has to be written as a path.
    text = (name if name[:1] not in ("", "\x1e") else "\x1e" + json.dumps([name])).encode()
    if len(text) > _LONGEST_NAME:
        raise OptionError(
            f"the name {quote(name)} has {len(text)} bytes, above tensorizer's {_LONGEST_NAME}; "
            "shorten it"
        )
    dtype = _dtype_code(record).encode()
    fields = f"<BH{len(text)}sB{len(dtype)}sB{len(shape)}{'Q' if _is_long(record) else 'I'}"
    return struct.pack(
        fields, _STATE_DICT_ENTRY, len(text), text, len(dtype), dtype, len(shape), *shape
    )


def _dtype_code(record: Record) -> str:
    name = record.dtype.name
    if name in _NUMPY_HAS:
        return np.dtype(name).str
    if not name.startswith(_OPAQUE):
        raise unsupported(record.members[0].name, record.dtype, "tensorizer", "view it as uint8")
    return f"{'|' if record.dtype.itemsize == 1 else '<'}V{record.dtype.itemsize}\0torch.{name}"
