"""tensorizer: an index, then each tensor behind a header that holds its hashes and its MACs."""

import hashlib
import json
import secrets
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from streamer.errors import OptionError, quote, quote_all
from streamer.formats.parsing import MAX_TABLE_BYTES, Crc32
from streamer.formats.tensorizer import headers
from streamer.formats.tensorizer.headers import KEY_BYTES, MAC_BYTES, NONCE_BYTES
from streamer.runtime.job import Job
from streamer.units import MiB

from .base import OutputStorage, PendingFile, require_loadable, unsupported, write_chunks

_STATE_DICT_ENTRY = b"\2"
_PLAIN_VERSION, _OPAQUE_VERSION, _ENCRYPTED_VERSION, _LONG_VERSION = 1, 2, 3, 5
_LONGEST_NAME = 0xFFFF
_NUMPY_CODES = {name: code for code, name in headers.NUMPY_NAMES.items()}
_OPAQUE = ("bfloat16", "complex32", "float8", "bits")
_BOX_BYTES = 2 * MiB
_KDF_COSTS = (3, 256 * MiB, 2)  # Passes, memory and the number of Argon2id, as in tensorizer.


class TensorizerEncoder:
    def __init__(self, job: Job, storages: Sequence[OutputStorage], key: str | bytes | None):
        if not storages:
            raise OptionError("tensorizer cannot read a file of no tensors; save another format")
        self.storages = storages
        self._descriptions = list(map(_describe, storages))
        opaque = [storage for storage in storages if storage.dtype.name not in _NUMPY_CODES]
        if empty := [storage.tensors[0].name for storage in opaque if not storage.nbytes]:
            job.warn(
                "streamer will load this file, but tensorizer 2.12 fails on empty tensors of a "
                "dtype that numpy lacks, even in its own files; for its sake, cast "
                + quote_all(empty, 3)
            )
        self._cipher = None if key is None else _Cipher(key)
        # The lowest version that will do, which the most releases of tensorizer can read.
        self._version = max(
            _LONG_VERSION if any(map(_is_long, storages)) else _PLAIN_VERSION,
            _ENCRYPTED_VERSION if self._cipher else _OPAQUE_VERSION if opaque else _PLAIN_VERSION,
        )
        hashes = len(self._hash_block(0, bytes(32)))
        # Besides its blocks, a header has two 8-byte lengths, a 2-byte module number and a type.
        self._header_sizes = [
            19 + len(name + rest) + hashes + (self._cipher.length(it.nbytes) if self._cipher else 0)
            for it, (name, rest) in zip(storages, self._descriptions, strict=True)
        ]
        index = sum(len(self._index_entry(number, 0)) for number in range(len(storages)))
        require_loadable("the index's size", index, MAX_TABLE_BYTES)
        spans = [size + it.nbytes for size, it in zip(self._header_sizes, storages, strict=True)]
        self._offsets = list(accumulate(spans, initial=headers.FILE_HEADER.size + index))
        self.size = self._offsets[-1] + headers.END_MARK_BYTES

    def write_storage(self, number: int, file: PendingFile) -> None:
        storage, size = self.storages[number], self._header_sizes[number]
        name, rest = self._descriptions[number]
        start = struct.pack("<QH", size, 0) + _STATE_DICT_ENTRY + name + rest
        length = storage.nbytes.to_bytes(8, "little")
        # The hashes cover the header too, with themselves zeroed and without its crypt block.
        hashed = start + self._hash_block(0, bytes(32)) + length
        crc, sha256, crypt_block = Crc32(hashed), hashlib.sha256(hashed), b""
        offset = self._offsets[number] + size
        if self._cipher is None:
            write_chunks(storage, file, offset, crc.update, sha256.update)
        else:
            crypt_block = self._cipher.write(_boxes(storage, sha256.update), file, offset)
        header = start + self._hash_block(crc.value, sha256.digest()) + crypt_block + length
        file.write(self._offsets[number], memoryview(header))

    def write_index(self, file: PendingFile) -> None:
        count, total = len(self.storages), sum(storage.nbytes for storage in self.storages)
        index = b"".join(map(self._index_entry, range(count), self._offsets))
        flags = headers.VERSIONED + headers.ENCRYPTED * bool(self._cipher)
        fields = (self._version, bytes([flags if self._version == _LONG_VERSION else 0]), total)
        header = headers.FILE_HEADER.pack(headers.MAGIC, *fields, count, len(index))
        file.write(0, memoryview(header + index))
        file.write(self._offsets[-1], memoryview(bytes(headers.END_MARK_BYTES)))

    def _index_entry(self, number: int, offset: int) -> bytes:
        storage, (name, rest) = self.storages[number], self._descriptions[number]
        place = struct.pack("<QQQ", offset, offset + self._header_sizes[number], storage.nbytes)
        entry = name + _STATE_DICT_ENTRY + rest + place
        if self._version != _LONG_VERSION:
            return entry
        return struct.pack("<I", _LONG_VERSION if _is_long(storage) else _PLAIN_VERSION) + entry

    def _hash_block(self, crc: int, sha256: bytes) -> bytes:
        # No CRC of encrypted data, since it would give away bits of the plaintext.
        hashes = [] if self._cipher else [struct.pack("<BBI", headers.CRC32, 4, crc)]
        hashes.append(bytes([headers.SHA256]) + _sized(sha256, 1))
        return _sized(bytes([len(hashes)]) + b"".join(hashes), 2)


class _Cipher:
    """libsodium's secretbox on each 2 MiB of a tensor, under one file's key."""

    def __init__(self, key: str | bytes) -> None:
        try:
            from nacl import bindings
        except ImportError:
            raise OptionError(
                "encrypting needs PyNaCl; install tensor-streamer's `crypto` extra"
            ) from None
        self._encrypt = bindings.crypto_secretbox
        self._derivation: list[bytes] = []
        if isinstance(key, str):
            salt = secrets.token_bytes(16)
            key = bindings.crypto_pwhash_alg(KEY_BYTES, key.encode(), salt, *_KDF_COSTS)
            costs = struct.pack("<HHQQi", headers.DERIVATION, 1, *_KDF_COSTS)
            self._derivation = [costs + _sized(salt, 2)]
        self._key = key

    def length(self, nbytes: int) -> int:
        """The length of a tensor's crypt block."""
        return len(self._block(bytes(NONCE_BYTES), [bytes(MAC_BYTES)] * -(-nbytes // _BOX_BYTES)))

    def write(self, boxes: Iterator[bytes], file: PendingFile, offset: int) -> bytes:
        """Write a tensor's ciphertext, and return the crypt block for its header."""
        nonce, macs = secrets.token_bytes(NONCE_BYTES), []
        for number, plain in enumerate(boxes):
            box = self._encrypt(plain, headers.chunk_nonce(nonce, number), self._key)
            macs.append(box[:MAC_BYTES])
            file.write(offset + number * _BOX_BYTES, memoryview(box)[MAC_BYTES:])
        return self._block(nonce, macs)

    def _block(self, nonce: bytes, macs: list[bytes]) -> bytes:
        boxes = struct.pack("<HQ24sQ", headers.CHUNKED, _BOX_BYTES, nonce, len(macs))
        fields = [*self._derivation, boxes + b"".join(macs)] if macs else []
        return _sized(struct.pack("<H", len(fields)) + b"".join(_sized(it, 8) for it in fields), 8)


def _boxes(storage: OutputStorage, update_hash: Callable[[memoryview], object]) -> Iterator[bytes]:
    """Hash the plaintext, and cut it into the parts that are encrypted one by one."""
    pending: list[bytes] = []
    room = _BOX_BYTES
    for data, _ in storage.chunks():
        update_hash(data)
        while data:
            pending.append(bytes(data[:room]))
            data, room = data[room:], room - len(pending[-1])
            if not room:
                yield b"".join(pending)
                pending, room = [], _BOX_BYTES
    if pending:
        yield b"".join(pending)


def _is_long(storage: OutputStorage) -> bool:
    return any(size >= 1 << 32 for size in storage.tensors[0].shape)


def _describe(storage: OutputStorage) -> tuple[bytes, bytes]:
    """A tensor's name, and its dtype and shape."""
    (name, shape, _), dtype = storage.tensors[0], storage.dtype
    # A name that is empty, or starts like a nested path, has to be written as a path.
    text = (name if name[:1] not in ("", "\x1e") else "\x1e" + json.dumps([name])).encode()
    if len(text) > _LONGEST_NAME:
        raise OptionError(
            f"the name {quote(name)} has {len(text)} bytes, above tensorizer's {_LONGEST_NAME}; "
            "shorten it"
        )
    if dtype.name not in _NUMPY_CODES and not dtype.name.startswith(_OPAQUE):
        raise unsupported(name, dtype, "tensorizer")
    order = "|" if dtype.itemsize == 1 else "<"
    code = order + _NUMPY_CODES.get(dtype.name, f"V{dtype.itemsize}\0torch.{dtype.name}")
    sizes = struct.pack(f"<B{len(shape)}{'Q' if _is_long(storage) else 'I'}", len(shape), *shape)
    return _sized(text, 2), _sized(code.encode(), 1) + sizes


def _sized(field: bytes, width: int) -> bytes:
    """A field behind its length."""
    return len(field).to_bytes(width, "little") + field
