"""What the formats share: the caller's wishes, and ways to read headers."""

import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from streamer.errors import FormatError
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import KiB, MiB

Span = tuple[int, int]
"""An offset and a length."""

_CONCURRENCY = 64
_LONGEST_GAP = 32 * KiB
_LONGEST_RUN = MiB


@dataclass(frozen=True)
class Reading:
    job: Job
    verify: bool = False
    key: str | bytes | None = field(default=None, repr=False)
    headers_only: bool = False
    """No tensor will be read, so an encrypted file needs no key."""


class Fields:
    """Takes little-endian fields from a record in turn. Raises `struct.error` past its end."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    def take(self, nbytes: int) -> bytes:
        start, self.position = self.position, self.position + nbytes
        if self.position > len(self.data):
            raise struct.error("the record ends early")
        return self.data[start : self.position]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def sized(self, width: int) -> bytes:
        """Bytes that follow their length."""
        return self.take(self.number(width))

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))


def gather(job: Job, source: Source, spans: Sequence[Span]) -> list[bytes]:
    """Read many small parts, which are in order and lie apart within the file.

    Neighbours share a request, and the requests run at once.
    """
    runs: list[list[Span]] = []
    for span in spans:
        if runs and (source.sequential or _continues(runs[-1], span)):
            runs[-1].append(span)
        else:
            runs.append([span])
    if len(runs) <= 1:
        return [part for run in runs for part in _read_run(job, source, run)]
    pool = job.shared(gather, lambda: _open_pool(job))
    return [part for parts in pool.map(lambda r: _read_run(job, source, r), runs) for part in parts]


def take(reader: Reader, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    if nbytes:
        reader.fill([memoryview(data)])
    return data


def skip(job: Job, reader: Reader, nbytes: int) -> None:
    for done in range(0, nbytes, MiB):
        job.raise_if_cancelled()
        take(reader, min(MiB, nbytes - done))


def truncated(source: Source, expected: int) -> FormatError:
    return FormatError(
        f"{source.name} is truncated: its header calls for {expected} bytes, "
        f"but it has {source.size}; fetch it again"
    )


def _continues(run: list[Span], span: Span) -> bool:
    return span[0] - sum(run[-1]) <= _LONGEST_GAP and sum(span) - run[0][0] <= _LONGEST_RUN


def _read_run(job: Job, source: Source, run: list[Span]) -> list[bytes]:
    job.raise_if_cancelled()
    start, stop = run[0][0], sum(run[-1])
    if len(run) == 1 or stop - start <= _LONGEST_RUN:
        data = source.read(start, stop - start)
        return [data[offset - start : offset - start + nbytes] for offset, nbytes in run]
    parts = []
    with source.reader(start, stop - start) as reader:
        for offset, nbytes in run:
            skip(job, reader, offset - start)
            parts.append(bytes(take(reader, nbytes)))
            start = offset + nbytes
    return parts


def _open_pool(job: Job) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(_CONCURRENCY, "streamer-headers")
    job.add_cleanup(lambda: pool.shutdown(cancel_futures=True))
    return pool
