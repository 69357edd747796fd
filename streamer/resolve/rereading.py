"""Checking that bytes which are read apart from the verified pass agree with that pass.

A checksum covers only the read that it hashed. A header, or the second copy of a tied tensor,
comes from another read, which could be damaged on its own.
"""

import hashlib

from streamer.errors import IntegrityError
from streamer.formats.index import Checksum
from streamer.sources.base import Source

REREAD = "second reading"
"""The `algorithm` of these checks, which are none of the file's own."""


def reread_check(source: Source, start: int, stop: int, subject: str) -> Checksum:
    """A check to run on both reads of a range. The later one's `digest` compares the two."""
    digests: list[bytes] = []
    return Checksum(
        source, start, stop, REREAD, lambda: _Comparer(source, subject, digests), b"", subject, True
    )


class _Comparer:
    def __init__(self, source: Source, subject: str, digests: list[bytes]) -> None:
        self._name, self._subject, self._digests = source.name, subject, digests
        self._hasher = hashlib.sha256()

    def update(self, data: memoryview, /) -> None:
        self._hasher.update(data)

    def digest(self) -> bytes:
        self._digests.append(digest := self._hasher.digest())
        if digest != self._digests[0]:
            raise IntegrityError(
                f"{self._name}: {self._subject} was read twice and came out "
                "differently; try again, and check its disk or its network",
                source=self._name,
            )
        return b""
