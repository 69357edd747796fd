"""tensorizer's encryption: libsodium's secretbox on each 2 MiB of a tensor."""

import secrets
import struct
from collections.abc import Iterable, Iterator

from streamer.errors import OptionError
from streamer.formats.tensorizer.records import MAC_BYTES, NONCE_BYTES
from streamer.units import MiB

_BOX_BYTES = 2 * MiB
_KEY_BYTES = 32
_SALT_BYTES = 16
# Argon2id, at the costs that tensorizer uses.
_ARGON2ID, _PASSES, _MEMORY = 2, 3, 256 * MiB
_DERIVATION, _BOXES = 1, 2


def check_key(key: object) -> None:
    if not isinstance(key, str | bytes) or not key:
        raise OptionError("key must be a passphrase (str) or a raw key (bytes), and not empty")
    if isinstance(key, bytes) and len(key) != _KEY_BYTES:
        raise OptionError(
            f"a raw key has {_KEY_BYTES} bytes, not {len(key)}; pass a passphrase as a str"
        )
    if isinstance(key, str) and any("\ud800" <= letter <= "\udfff" for letter in key):
        raise OptionError("the passphrase is not valid Unicode; check its encoding")


class Cipher:
    """One file's key."""

    def __init__(self, key: str | bytes) -> None:
        try:
            from nacl import bindings
        except ImportError:
            raise OptionError(
                "encrypting needs PyNaCl; install tensor-streamer's `crypto` extra"
            ) from None
        self._box = bindings.crypto_secretbox
        self._derivation: list[bytes] = []
        if isinstance(key, str):
            salt = secrets.token_bytes(_SALT_BYTES)
            costs = (_PASSES, _MEMORY, _ARGON2ID)
            key = bindings.crypto_pwhash_alg(_KEY_BYTES, key.encode(), salt, *costs)
            self._derivation = [struct.pack("<HHQQiH", _DERIVATION, 1, *costs, len(salt)) + salt]
        self._key = key

    def block_length(self, nbytes: int) -> int:
        return len(self.block(bytes(NONCE_BYTES), [bytes(MAC_BYTES)] * -(-nbytes // _BOX_BYTES)))

    def block(self, nonce: bytes, macs: list[bytes]) -> bytes:
        """What a tensor's header says of its encryption. An empty tensor has none."""
        boxes = struct.pack("<HQ24sQ", _BOXES, _BOX_BYTES, nonce, len(macs)) + b"".join(macs)
        fields = [*self._derivation, boxes] if macs else []
        return _sized(struct.pack("<H", len(fields)) + b"".join(map(_sized, fields)))

    def encrypt(
        self, nonce: bytes, plain: Iterable[memoryview]
    ) -> Iterator[tuple[bytes, memoryview]]:
        """Each box's MAC and ciphertext."""
        for number, data in enumerate(_boxes(plain)):
            counted = (int.from_bytes(nonce, "little") + number) % (1 << 8 * NONCE_BYTES)
            box = self._box(data, counted.to_bytes(NONCE_BYTES, "little"), self._key)
            yield box[:MAC_BYTES], memoryview(box)[MAC_BYTES:]


def fresh_nonce() -> bytes:
    return secrets.token_bytes(NONCE_BYTES)


def _boxes(plain: Iterable[memoryview]) -> Iterator[bytes]:
    pending: list[bytes] = []
    room = _BOX_BYTES
    for data in plain:
        while data:
            pending.append(bytes(data[:room]))
            data, room = data[room:], room - len(pending[-1])
            if not room:
                yield b"".join(pending)
                pending, room = [], _BOX_BYTES
    if pending:
        yield b"".join(pending)


def _sized(field: bytes) -> bytes:
    return len(field).to_bytes(8, "little") + field
