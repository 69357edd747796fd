"""Checking that bytes which are read apart from the verified pass agree with that pass.

A checksum covers only the read that it hashed. A header, or the second copy of a tied tensor,
comes from another read, which could be damaged on its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256

from streamer.errors import IntegrityError
from streamer.formats.index import Checksum
from streamer.sources.base import Source

REREAD = "second reading"
"""The `algorithm` of these checks, which are none of the file's own."""


def reread_check(source: Source, start: int, stop: int, subject: str, *digests: bytes) -> Checksum:
    """A check to run on each read of a range, whose `digest` compares it with the first read.

    `digests` may give the SHA-256 of a read that has already happened.
    """
    hasher = partial(_Comparer, source.name, subject, list(digests))
    return Checksum(source, start, stop, REREAD, hasher, b"", subject, always=True)


@contextmanager
def digest_checks(file: Source, checks: list[Checksum]) -> Iterator[Source]:
    """Add the store's digest of a file to `checks`, and a check of each header read meanwhile."""
    assert file.sha256 is not None
    reads = [(0, len(file.head), sha256(file.head).digest())]
    file.on_read = lambda at, data: reads.append((at, at + len(data), sha256(data).digest()))
    yield file
    file.on_read = None
    # Say that it is cached, since loading again would only read the same damaged copy.
    what = "the whole file" if file.remote else "the whole file, as cached on this machine,"
    checks.append(Checksum(file, 0, file.size, "SHA-256", sha256, file.sha256, what, always=True))
    # Sorted, since several threads read headers, and ranks must agree on the order of checks.
    checks += [reread_check(file, at, stop, "its header", sha) for at, stop, sha in sorted(reads)]


class _Comparer:
    def __init__(self, name: str, subject: str, digests: list[bytes]) -> None:
        self._name, self._subject, self._digests = name, subject, digests
        self._hasher = sha256()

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
