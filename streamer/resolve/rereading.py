"""Making bytes that are read apart from the checked pass agree with that pass.

A checksum vouches only for the reading that it hashed. A header, or the second copy of a tied
tensor, comes from another reading, which could be damaged on its own.
"""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from streamer.errors import IntegrityError
from streamer.formats.index import Checksum, Hasher
from streamer.sources.base import Source

SECOND_READING = "second reading"
"""Stands for the algorithm in these checks, which are none of the file's own."""


class Rereading:
    """One range that is read twice. Whichever reading ends last compares the two."""

    def __init__(self, source: Source, start: int, stop: int, subject: str) -> None:
        self._digest: bytes | None = None
        self._lock = threading.Lock()
        witness = partial(_Witness, self)
        self.check = Checksum(
            source, start, stop, SECOND_READING, witness, b"", subject, always=True
        )
        """For the checked pass. The other reading feeds a hasher from it too, up to its digest."""

    def compare(self, digest: bytes) -> None:
        with self._lock:
            self._digest = self._digest or digest
        if digest != self._digest:
            raise IntegrityError(
                f"{self.check.source.name}: {self.check.subject} was read twice and came out "
                "differently; try again, and check its disk or its network",
                source=self.check.source.name,
            )


class _Witness:
    def __init__(self, rereading: Rereading) -> None:
        self._rereading = rereading
        self._hasher = hashlib.sha256()

    def update(self, data: memoryview, /) -> None:
        self._hasher.update(data)

    def digest(self) -> bytes:
        self._rereading.compare(self._hasher.digest())
        return b""


@contextmanager
def header_checks(source: Source) -> Iterator[list[Checksum]]:
    """Yields a list that gains a check for each small read of the source, and for its head."""
    checks: list[Checksum] = []

    def note(offset: int, data: bytes) -> None:
        check = Rereading(source, offset, offset + len(data), "its header").check
        hasher: Hasher = check.hasher()
        hasher.update(memoryview(data))
        hasher.digest()
        checks.append(check)

    note(0, source.head)
    source.on_read = note
    try:
        yield checks
    finally:
        source.on_read = None
        checks.sort(key=lambda check: (check.start, check.stop))  # Ranks must agree on the order.
