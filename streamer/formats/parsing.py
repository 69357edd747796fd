"""What the formats share: the context of a load, limits, and ways to read headers."""

import re
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any, TypeVar

from streamer.errors import FormatError
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import KiB, MiB

T = TypeVar("T")
R = TypeVar("R")
Span = tuple[int, int]  # An offset and a length.

# What a file may ask of its reader. Each limit is far above what real models need.
MAX_TENSORS = 2_000_000
PARSED_TENSOR_BYTES = 3000  # An upper estimate for a tensorizer index.
MAX_RANK = 64
MAX_TABLE_BYTES = 256 * MiB  # For a pickle, a zip directory, or tensorizer's index.
MAX_NESTING = 100

_CONCURRENCY = 64
_LONGEST_GAP = 32 * KiB
_LONGEST_RUN = MiB
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


@dataclass(frozen=True)
class Context:
    """What a format may know of the load that it indexes a file for."""

    job: Job
    open_siblings: Callable[[Sequence[str]], list[Source]]
    """Opens more files, by their paths in this file's folder, and adds them to `Index.files`."""
    verify: bool = False
    key: str | bytes | None = field(default=None, repr=False)
    headers_only: bool = False
    """No tensor will be read, so an encrypted file needs no key."""
    find_siblings: Callable[[Sequence[str]], list[str]] = lambda _: []
    """Which of these names the file's folder has. Each may cost a request."""
    wants: Callable[[str], bool] = lambda _: True
    """Whether the load may read the tensor of this name. Others still need their entries."""


class Crc32:
    """A `Hasher`. Its digest is big-endian, so that it prints as other tools print it."""

    def __init__(self, data: bytes = b"") -> None:
        self.value = zlib.crc32(data)

    def update(self, data: memoryview, /) -> None:
        self.value = zlib.crc32(data, self.value)

    def digest(self) -> bytes:
        return self.value.to_bytes(4, "big")


@dataclass(slots=True)
class Cursor:
    """Takes little-endian fields from bytes in turn. Raises `struct.error` past their end."""

    data: bytes
    position: int = 0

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


def read_spans(job: Job, source: Source, spans: Sequence[Span]) -> list[bytes]:
    """Read many small parts, in file order and apart. Neighbours share a request."""
    return read_spans_of(job, {source: spans})[source]


def read_spans_of(job: Job, spans: Mapping[Source, Sequence[Span]]) -> dict[Source, list[bytes]]:
    """`read_spans` for several files at once."""
    runs = [(source, run) for source, own in spans.items() for run in _runs(source, own)]

    def read(run: tuple[Source, list[Span]]) -> list[bytes]:
        return _read_run(job, *run)

    # Reading from the page cache takes less time than passing the work to a thread.
    in_memory = all(source.cached for source in spans)
    parts: dict[Source, list[bytes]] = {source: [] for source in spans}
    for run, own in zip(
        runs, map(read, runs) if in_memory else map_io(job, read, runs), strict=True
    ):
        parts[run[0]] += own
    return parts


def _runs(source: Source, spans: Sequence[Span]) -> list[list[Span]]:
    runs: list[list[Span]] = []
    for span in spans:
        near = runs and span[0] - sum(runs[-1][-1]) <= _LONGEST_GAP
        if runs and (source.sequential or (near and sum(span) - runs[-1][0][0] <= _LONGEST_RUN)):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def map_io(job: Job, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`Job.map` for a worker thread: the calls run at once, and the first failure stops the job."""
    if len(items) <= 1:
        return list(map(function, items))
    pool = job.shared(map_io, lambda: ThreadPoolExecutor(_CONCURRENCY, "streamer-headers"))
    job.add_cleanup(pool.shutdown)
    futures = [pool.submit(function, item) for item in items]
    for future in as_completed(futures):
        if error := future.exception():
            job.abort(error)
    job.raise_if_cancelled()
    return [future.result() for future in futures]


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


def require_limit(source: Source, what: str, found: int, limit: int) -> None:
    if found > limit:
        raise past_limit(source, what, limit, f"is {found},")


def past_limit(source: Source, what: str, limit: int, amount: str = "is") -> FormatError:
    return FormatError(
        f"{source.name}: {what} {amount} above the limit of {limit}; "
        "fetch it again, or save it in smaller or plainer parts"
    )


def is_shape(shape: object) -> bool:
    if not isinstance(shape, (list, tuple)) or len(shape) > MAX_RANK:
        return False
    extent = 1
    for size in shape:
        if type(size) is not int or not 0 <= size < 1 << 59:
            return False
        extent *= size or 1  # torch's strides overflow even if a size of zero makes it empty.
    return extent < 1 << 59


def stays_inside(path: object) -> bool:
    if not isinstance(path, str) or _UNSAFE.search(path):
        return False
    return not {"", ".."} & set(path.replace("\\", "/").split("/"))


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
