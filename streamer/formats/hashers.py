"""Hashers for the checksums that files carry."""

import zlib
from collections.abc import Callable

from .index import Hasher


class Crc32:
    """Its digest is big-endian, so that it prints as other tools print it."""

    def __init__(self) -> None:
        self._value = 0

    def update(self, data: memoryview, /) -> None:
        self._value = zlib.crc32(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(4, "big")


def primed(make: Callable[[], Hasher], prefix: bytes) -> Hasher:
    hasher = make()
    hasher.update(memoryview(prefix))
    return hasher
