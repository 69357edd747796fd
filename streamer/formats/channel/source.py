"""A version as a `Source`: each block is copied from a base, patched and checked in one go."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from streamer.errors import IntegrityError, quote
from streamer.formats.index import Checksum, Index, TensorEntry
from streamer.formats.safetensors.checksums import ALGORITHM, hasher
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import MiB

from .manifest import DIGEST_BYTES, Layout, Manifest, Stored
from .patches import Bytes, Kind, apply, digest

_LOOKAHEAD_BYTES = 4 * MiB  # Of patches, for each reader.


class Delta(NamedTuple):
    patches: npt.NDArray[Any]
    parts: Sequence[tuple[Source, int]]
    """The file that holds each part, and where the part starts in it."""


class Base(NamedTuple):
    """The version that a chain of deltas starts from."""

    version: int
    entries: Mapping[str, TensorEntry]

    def supplies(self, tensor: Stored) -> bool:
        """Whether it has what this tensor needs of it, which for a newer one is nothing."""
        if tensor.since > self.version or 0 in tensor.shape:
            return True
        it = self.entries.get(tensor.name)
        return it is not None and it[1:3] == tensor[1:3] and it.view is None and not it.pieces


class _Extent(NamedTuple):
    """Live bytes of the version, and where the base has them. Without a source, they were zeros."""

    start: int
    stop: int
    source: Source | None
    offset: int


class VersionSource(Source):
    """Its name, size and version are the same whichever base and deltas give its bytes."""

    def __init__(
        self,
        job: Job,
        name: str,
        manifest: Manifest,
        contents: tuple[Layout, bytes],
        base: Base,
        deltas: Sequence[Delta],
    ) -> None:
        self.job, self.name, self.header, self.deltas = job, name, manifest.header, deltas
        self.version, self.base_version = manifest.digest.hex(), base.version
        self.size = self.header.blocks * self.header.block_bytes
        self.layout, self.digests = contents
        self.extents = self._extents(base)
        self.starts = [extent.start for extent in self.extents]
        bases = {extent.source for extent in self.extents if extent.source}
        parts = {source for delta in deltas for source, _ in delta.parts}
        self.sequential = any(source.sequential for source in bases)
        patched = sum(int(delta.patches["size"].sum()) for delta in deltas)
        # Small deltas take more patching than fetching, and many readers would only get in the way.
        carriers = bases | parts if 10 * patched > self.size else bases
        self.remote = any(source.remote for source in carriers)
        self.cached = None if self.remote or any(it.cached is False for it in bases) else True
        self.computed = bool(deltas) and not any(source.remote for source in bases | parts)

    def reader(self, offset: int, nbytes: int) -> Reader:
        return _VersionReader(self, offset, offset + nbytes)

    def index(self, *, verify: bool = False) -> Index:
        entries = [
            TensorEntry(name, it.dtype, it.shape, self, it.offset, it.nbytes)
            for name, it in self.layout.items()
        ]
        # Every read is checked anyway. These make `verify` read each block, and count it.
        size, checks = self.header.block_bytes, []
        for n in range(self.header.blocks if verify else 0):
            span = n * size, n * size + size
            checks.append(Checksum(self, *span, ALGORITHM, hasher, self.digest_of(n), f"block {n}"))
        version, channel = self.header.version, self.header.channel
        return Index(entries, [self], "channel", {}, checks, version=version, channel_id=channel)

    def digest_of(self, block: int) -> bytes:
        return self.digests[block * DIGEST_BYTES : (block + 1) * DIGEST_BYTES]

    def extents_in(self, start: int, stop: int) -> Iterable[_Extent]:
        first = max(bisect_right(self.starts, start) - 1, 0)
        for it in self.extents[first : bisect_left(self.starts, stop)]:
            if it.stop > start:
                lead = max(start - it.start, 0)
                yield _Extent(it.start + lead, min(it.stop, stop), it.source, it.offset + lead)

    def mismatch(self, block: int, cause: str) -> IntegrityError:
        start = block * self.header.block_bytes
        later = [it for it in self.layout.values() if it.offset + it.nbytes > start]
        name = min(later, key=lambda it: it.offset).name if later else ""
        # No one file is named as the source, so the disk cache drops them all.
        return IntegrityError(
            f"{self.name}: block {block}, at tensor {quote(name)}, {cause}; either a delta is "
            f"damaged, or its base, version {self.base_version}, is not as it was published; "
            "load another version, or publish again"
        )

    def _extents(self, base: Base) -> list[_Extent]:
        extents: list[_Extent] = []
        for it in sorted(set(self.layout.values()), key=lambda it: it.offset):
            if not base.supplies(it):
                raise IntegrityError(
                    f"{self.name} needs {quote(it.name)} from version {base.version}, which has no "
                    "such tensor of that dtype and shape; restore it, or publish again"
                )
            if not (nbytes := it.nbytes):
                continue
            entry = base.entries[it.name] if it.since <= base.version else None
            start, source, offset = it.offset, entry and entry.source, entry.offset if entry else 0
            last = extents[-1] if extents else None
            touches = last is not None and last.stop == start and last.source is source
            if last and touches and (not source or last.offset + start - last.start == offset):
                start, _, _, offset = extents.pop()
            extents.append(_Extent(start, it.offset + nbytes, source or None, offset))
        return extents


@dataclass(eq=False, slots=True)
class _Run:
    """Bytes that lie end to end in a file and are wanted in order, so one request serves them."""

    source: Source
    offset: int
    left: int = 0
    reader: Reader | None = None
    fetched: memoryview | None = None

    def fill(self, buffers: list[memoryview]) -> None:
        self.reader = self.reader or self.source.reader(self.offset, self.left)
        self.reader.fill(buffers)
        self.left -= sum(map(len, buffers))
        if not self.left:
            self.close()

    def take(self, nbytes: int) -> memoryview:
        """Fetch all at once, or a long chain would hold a connection for each delta."""
        if self.fetched is None:
            self.fetched = memoryview(self.source.read(self.offset, self.left))
        data, rest = self.fetched[:nbytes], self.fetched[nbytes:]
        self.fetched = rest or None
        return data

    def close(self) -> None:
        reader, self.reader = self.reader, None
        if reader is not None:
            reader.close()


class _Runs:
    def __init__(self, longest: int) -> None:
        self._longest = longest
        self.by_end: dict[tuple[Source, int], _Run] = {}
        self.all: list[_Run] = []

    def add(self, source: Source, offset: int, nbytes: int) -> _Run:
        run = self.by_end.pop((source, offset), None)
        if run is None or run.left + nbytes > self._longest:
            self.all.append(run := _Run(source, offset))
        run.left += nbytes
        self.by_end[source, offset + nbytes] = run
        return run


class _VersionReader(Reader):
    def __init__(self, source: VersionSource, start: int, stop: int) -> None:
        self._source, self._position = source, start
        self._size = size = source.header.block_bytes
        self._scratch = np.empty(size, np.uint8)
        self._in_scratch = -1
        blocks = range(start // size, -(-stop // size))
        found: defaultdict[int, list[tuple[Delta, Any]]] = defaultdict(list)
        for delta in source.deltas:
            first, last = delta.patches["block"].searchsorted([blocks.start, blocks.stop])
            for row in delta.patches[first:last].tolist():
                if row[1] == Kind.WHOLE:
                    found[row[0]].clear()
                found[row[0]].append((delta, row))
        patch_runs = _Runs(_LOOKAHEAD_BYTES // max(len(source.deltas), 1))
        self._base_runs = _Runs(source.size)
        self._plans: dict[int, tuple[list[tuple[int, int, _Run | None]], list[Any]]] = {}
        for block in blocks:
            patches, copies = [], []
            for delta, (_, kind, width, part, offset, nbytes) in found[block]:
                file, lead = delta.parts[part]
                held = patch_runs.add(file, lead + offset, nbytes)
                patches.append((kind, width, nbytes, held))
            needs_base, at = not patches or patches[0][0] != Kind.WHOLE, block * size
            for first, last, base, offset in source.extents_in(at, at + size):
                run = base and needs_base and self._base_runs.add(base, offset, last - first)
                copies.append((first - at, last - at, run or None))
            self._plans[block] = copies, patches

    def fill(self, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            target = np.frombuffer(buffer, np.uint8)
            while len(target):
                block, lead = divmod(self._position, self._size)
                count = min(len(target), self._size - lead)
                if count == self._size:
                    self._build(block, target[:count])
                else:
                    if self._in_scratch != block:
                        self._build(block, self._scratch)
                        self._in_scratch = block
                    target[:count] = self._scratch[lead : lead + count]
                target, self._position = target[count:], self._position + count

    def close(self) -> None:
        with ExitStack() as closing:
            for run in self._base_runs.all:
                if run.reader is not None:
                    closing.callback(run.close)

    def _build(self, block: int, out: Bytes) -> None:
        """Do all the work on one block while it is in the CPU's cache."""
        self._source.job.raise_if_cancelled()
        copies, patches = self._plans.pop(block)
        wanted: defaultdict[_Run, list[memoryview]] = defaultdict(list)
        holes, end, view = [], 0, out.data
        for start, stop, run in [*copies, (len(out), len(out), None)]:
            if start > end:
                holes.append(out[end:start])
            if run is not None:
                wanted[run].append(view[start:stop])
            elif start < stop:
                out[start:stop] = 0
            end = stop
        for run, views in wanted.items():
            run.fill(views)
        for kind, width, nbytes, part in patches:
            patch = part.take(nbytes)
            try:
                apply(out, kind, width, patch)
            except ValueError as error:
                raise self._source.mismatch(block, f"has a malformed patch ({error})") from None
        for hole in holes:  # Last, since older patches may touch tensors that are gone by now.
            hole[:] = 0
        if (copies or patches) and digest(out) != self._source.digest_of(block):
            raise self._source.mismatch(block, f"fails its {ALGORITHM} check")
