"""The deltas that slime and ModelExpress write: a zstd frame for each tensor that changed."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import zstandard

from streamer.errors import FormatError, IntegrityError, quote
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import MiB

from .channel.patches import Bytes
from .decoded import DecodedSource, Frame
from .index import Checksum, Hasher, Index, TensorEntry
from .parsing import take
from .safetensors import checksums

_STEP_BYTES = MiB
_PAGE_BYTES, _PAGES = MiB, 64
_LARGEST_WINDOW = 8 * MiB  # The most that zstd uses up to its level 19.

_ReadPage = Callable[[Source, int], bytes]


class Change(NamedTuple):
    """What one delta does to one tensor."""

    frame: TensorEntry
    encoding: str
    algorithm: str
    checksum: str
    """Of the tensor afterwards, in hex."""


class _Adler32:
    value = 1

    def update(self, data: memoryview, /) -> None:
        self.value = zlib.adler32(data, self.value)

    def digest(self) -> bytes:
        return self.value.to_bytes(4, "big")


def _blake3() -> Hasher:
    try:
        from blake3 import blake3
    except ImportError:
        raise FormatError("these deltas have BLAKE3 checksums; pip install blake3") from None
    hasher: Hasher = blake3()
    return hasher


_HASHERS: dict[str, Callable[[], Hasher]] = {
    "adler32": _Adler32,
    "xxh3-128": checksums.hasher,
    "blake3": _blake3,
}
SUPPORTED = {
    "delta_encoding": ("xor", "overwrite"),
    "compression_format": ("zstd",),
    "checksum_format": tuple(_HASHERS),
}


def with_changes(job: Job, base: Index, changes: Sequence[Change]) -> Index:
    """The base after these changes, oldest first. Each tensor that changes has its checksum."""
    entries = {entry.name: entry for entry in base.entries}
    by_name: defaultdict[str, list[Change]] = defaultdict(list)
    for change in changes:
        it = entries.get(name := change.frame.name)
        if it is None or it.view is not None or it.pieces or not it.nbytes:
            raise IntegrityError(
                f"{change.frame.source.name} changes {quote(name)}, which {base.files[0].name} "
                "does not hold as a plain tensor; name the checkpoint that the deltas are against"
            )
        by_name[name].append(change)
    # Neighbouring frames share a request, within a bound on memory.
    read_page = lru_cache(_PAGES)(_read_page)
    job.add_cleanup(read_page.cache_clear)
    # A frame decodes only from its start, so a large tensor is a source that is read in one pass.
    groups: defaultdict[tuple[Source, str | None], list[TensorEntry]] = defaultdict(list)
    places = set()
    for it in sorted(map(entries.__getitem__, by_name), key=lambda it: it.offset):
        alone = it.nbytes > _STEP_BYTES or (it.source, it.offset) in places
        groups[it.source, it.name if alone else None].append(it)
        places.add((it.source, it.offset))
    checks = list(base.checks)
    for (file, alone_name), group in groups.items():
        frames = []
        for it in group:
            decode = partial(_patched, read_page, it, by_name[it.name])
            frames.append(Frame(it.offset, it.nbytes, it.offset, it.nbytes, decode))
        source = DecodedSource(job, file, frames, file.size)
        source.sequential |= alone_name is not None
        for it in group:
            entries[it.name] = it._replace(source=source)
            checks.append(_checksum(entries[it.name], by_name[it.name][-1]))
    unchecked = [it for it in base.unchecked if it.name not in by_name]
    return replace(
        base,
        entries=list(entries.values()),
        checks=checks,
        unchecked=unchecked,
        checks_are_partial=not (base.checks or base.unchecked) and len(by_name) < len(entries),
    )


def _checksum(it: TensorEntry, last: Change) -> Checksum:
    try:
        expected = bytes.fromhex(last.checksum)
    except ValueError:
        expected = b""
    if not expected:
        raise FormatError(
            f"{last.frame.source.name} has no checksum for {quote(it.name)}; fetch it again"
        )
    subject = f"tensor {quote(it.name)}, with the deltas up to {last.frame.source.name} applied,"
    span, hasher = (it.offset, it.offset + it.nbytes), _HASHERS[last.algorithm]
    return Checksum(it.source, *span, last.algorithm, hasher, expected, subject)


def _read_page(source: Source, number: int) -> bytes:
    start = number * _PAGE_BYTES
    return source.read(start, min(_PAGE_BYTES, source.size - start))


def _patched(
    read_page: _ReadPage, tensor: TensorEntry, changes: Sequence[Change], base: Reader
) -> Iterator[bytearray]:
    kinds = {"xor": _Stream, "overwrite": _Overwrites}
    streams = [kinds[it.encoding](read_page, it.frame, tensor.nbytes) for it in changes]
    for start in range(0, tensor.nbytes, _STEP_BYTES):
        data = take(base, min(_STEP_BYTES, tensor.nbytes - start))
        for stream in streams:
            stream.patch(np.frombuffer(data, np.uint8), start)
        yield data


@dataclass
class _FrameFile:
    """A frame's bytes, as a file for zstd to read."""

    read_page: _ReadPage
    frame: TensorEntry
    done: int = 0

    def read(self, nbytes: int) -> bytes:
        number, lead = divmod(self.frame.offset + self.done, _PAGE_BYTES)
        nbytes = min(nbytes, self.frame.nbytes - self.done)
        data = self.read_page(self.frame.source, number)[lead : lead + nbytes] if nbytes else b""
        self.done += len(data)
        return bytes(data)


class _Stream:
    """New XOR old."""

    def __init__(self, read_page: _ReadPage, frame: TensorEntry, nbytes: int) -> None:
        self._frame = frame
        decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        self._plain = decompressor.stream_reader(_FrameFile(read_page, frame))  # type: ignore[arg-type]

    def patch(self, data: Bytes, start: int) -> None:
        data ^= self.take(len(data))

    def take(self, nbytes: int) -> Bytes:
        try:
            data = self._plain.read(nbytes) if nbytes else b""
        except zstandard.ZstdError as error:
            raise self.damaged(str(error)) from None
        if len(data) < nbytes:
            raise self.damaged("it ends early")
        return np.frombuffer(data, np.uint8)

    def damaged(self, cause: str) -> IntegrityError:
        return IntegrityError(
            f"{self._frame.source.name}: the delta of {quote(self._frame.name)} is damaged, or is "
            f"for another base ({cause}); check the base, or fetch the delta again",
            source=self._frame.source.name,
        )


class _Overwrites(_Stream):
    """A count, that many rising positions, and then a new byte for each."""

    def __init__(self, read_page: _ReadPage, frame: TensorEntry, nbytes: int) -> None:
        super().__init__(read_page, frame, nbytes)
        self._left = int(self.take(4).view("<u4")[0])
        if self._left > nbytes:
            raise self.damaged("it has more positions than the tensor")
        self._ahead = np.empty(0, np.int64)
        self._values = _Stream(read_page, frame, nbytes)
        for done in range(0, skipped := 4 + 4 * self._left, _STEP_BYTES):
            self._values.take(min(_STEP_BYTES, skipped - done))

    def patch(self, data: Bytes, start: int) -> None:
        while self._left or len(self._ahead):
            if not len(self._ahead):
                self._left -= (count := min(self._left, _STEP_BYTES // 32))
                self._ahead = self.take(4 * count).view("<u4").astype(np.int64)
                if self._ahead[0] < start or (np.diff(self._ahead) <= 0).any():
                    raise self.damaged("its positions are out of order")
            count = int(self._ahead.searchsorted(start + len(data)))
            data[self._ahead[:count] - start] = self._values.take(count)
            self._ahead = self._ahead[count:]
            if len(self._ahead):
                return
