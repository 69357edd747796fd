"""The publisher's one copy of the model, and the patches that bring it up to each new version."""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from streamer.dtypes import DType
from streamer.errors import quote
from streamer.formats.channel.manifest import Stored
from streamer.formats.channel.patches import Buffer, Bytes, Kind, advance, digest
from streamer.runtime.claims import Claim
from streamer.units import MiB

BLOCK_BYTES = MiB  # One block fits a core's own cache.
PART_BYTES = 32 * MiB
_MOST_THREADS = 8  # More would only wait for the GIL.

Spill = Callable[[int, list[Buffer]], None]
"""Writes a part of a delta, given its number."""
_Patch = tuple[Kind, int, bytes]


@dataclass
class Snapshot:
    """Bytes that belong to no tensor are zeros, and a block that holds no tensor is left out."""

    block_bytes: int = field(default_factory=lambda: BLOCK_BYTES)
    blocks: dict[int, Bytes] = field(default_factory=dict)
    digests: dict[int, bytes] = field(default_factory=dict)
    layout: dict[str, Stored] = field(default_factory=dict)
    end: int = 0
    padding: int = 0

    @property
    def block_count(self) -> int:
        return -(-self.end // self.block_bytes)

    @property
    def nbytes(self) -> int:
        return sum(it.nbytes for name, it in self.layout.items() if name == it.name)

    def all_digests(self) -> bytes:
        of_zeros = digest(bytes(self.block_bytes))
        return b"".join(self.digests.get(number, of_zeros) for number in range(self.block_count))

    def spans(self, offset: int, nbytes: int) -> Iterator[tuple[int, slice]]:
        """Each block that these bytes touch, and their place in it."""
        while nbytes:
            number, start = divmod(offset, self.block_bytes)
            count = min(nbytes, self.block_bytes - start)
            yield number, slice(start, start + count)
            offset, nbytes = offset + count, nbytes - count

    def place(self, nbytes: int, itemsize: int) -> int:
        """A new offset. A large tensor starts a block, so that readers can build it in place."""
        pad = -self.end % self.block_bytes
        if nbytes < 2 * self.block_bytes or self.padding + pad > (self.end + nbytes) // 50:
            pad = -self.end % itemsize
        self.padding += pad
        self.end += pad + nbytes
        return self.end - nbytes

    def chunks(self, tensor: Stored) -> Iterator[tuple[memoryview, None]]:
        spans = self.spans(tensor.offset, tensor.nbytes)
        return ((self.blocks[number][span].data, None) for number, span in spans)


@dataclass
class Delta:
    """Patches in the manifest's terms. Those of the last part are still in `unsent`."""

    patches: list[tuple[int, ...]] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)
    unsent: list[Buffer] = field(default_factory=list)
    unsent_bytes: int = 0

    def add(self, block: int, kind: Kind, width: int, data: Buffer) -> None:
        self.patches.append((block, kind, width, len(self.parts), self.unsent_bytes, len(data)))
        self.unsent.append(data)
        self.unsent_bytes += len(data)

    def add_whole(self, snapshot: Snapshot, blocks: Collection[int]) -> "Delta":
        """They take no memory, since they are views of the snapshot."""
        self.patches = [patch for patch in self.patches if patch[0] not in blocks]
        for number in sorted(blocks):
            self.add(number, Kind.WHOLE, 1, snapshot.blocks[number].data)
        return self

    def end_part(self, spill: Spill) -> None:
        if self.unsent:
            spill(len(self.parts), self.unsent)
            self.parts.append(self.unsent_bytes)
            self.unsent, self.unsent_bytes = [], 0


class Update:
    """Brings a snapshot up to one version, a tensor at a time. Close it however it ends.

    A snapshot that was empty gets no delta. Without `spill`, the whole delta stays in memory.
    """

    def __init__(self, snapshot: Snapshot, version: int, spill: Spill | None) -> None:
        self._snapshot, self._version, self._spill = snapshot, version, spill
        self._delta = Delta() if snapshot.layout else None
        self._before = {name: it for name, it in snapshot.layout.items() if name == it.name}
        snapshot.layout = {}
        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(threads, "streamer-publish")
        self._most_running = 4 * threads
        self._most_unsent = max(PART_BYTES, snapshot.end // 8)
        self._running: deque[tuple[int, Future[_Patch | None]]] = deque()
        self._staged: tuple[int, Bytes, int] | None = None
        """A block that small tensors are being gathered into, and the width of its elements."""
        self._whole: set[int] = set()
        self._cleared: set[int] = set()

    def expect(self, names: Collection[str]) -> None:
        """Free the tensors that are not among these now, so that their successors find room."""
        for name in [name for name in self._before if name not in names]:
            self._clear(self._before.pop(name))

    def add(
        self, name: str, dtype: DType, shape: tuple[int, ...], chunks: Iterable[memoryview]
    ) -> None:
        """Each chunk is used only until the next is asked for."""
        snapshot, it = self._snapshot, self._before.pop(name, None)
        if it is None or it[1:3] != (dtype, shape):
            if it is not None:
                self._clear(it)
            offset = snapshot.place(math.prod(shape) * dtype.itemsize, dtype.itemsize)
            it = Stored(name, dtype, shape, offset, self._version)
            self._grow(it)
        snapshot.layout[name], offset, width = it, it.offset, min(dtype.itemsize, 8)
        for chunk in chunks:
            data, borrowed = np.frombuffer(chunk, np.uint8), False
            for number, span in snapshot.spans(offset, len(chunk)):
                piece, data = data[: span.stop - span.start], data[span.stop - span.start :]
                if len(piece) == snapshot.block_bytes:
                    self._submit_staged()
                    self._submit(number, piece, width)
                    borrowed = True
                else:
                    self._stage(number, width)[span] = piece
            offset += len(chunk)
            if borrowed:
                self._collect(0)

    def tie(self, name: str, first: str) -> None:
        self._snapshot.layout[name] = self._snapshot.layout[first]

    def finish(self) -> Delta | None:
        snapshot = self._snapshot
        self.expect(())
        self._settle()
        if self._cleared:
            spans = (snapshot.spans(it.offset, it.nbytes) for it in snapshot.layout.values())
            live = {number for each in spans for number, _ in each}
            for number in snapshot.blocks.keys() - live:
                self._drop(number)
            for number in self._cleared & live:
                snapshot.digests[number] = digest(snapshot.blocks[number])
        return self._delta and self._delta.add_whole(snapshot, self._whole & snapshot.blocks.keys())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _grow(self, tensor: Stored) -> None:
        snapshot = self._snapshot
        spans = snapshot.spans(tensor.offset, tensor.nbytes)
        if new := [number for number, _ in spans if number not in snapshot.blocks]:
            claim = Claim()
            claim.add(f"the copy of {quote(tensor.name)}", len(new) * snapshot.block_bytes)
            claim.release()  # It is filled at once, and then shows as memory in use.
            for number in new:
                snapshot.blocks[number] = np.zeros(snapshot.block_bytes, np.uint8)

    def _clear(self, tensor: Stored) -> None:
        """A tensor that is gone needs no patch, since readers zero what lies between tensors."""
        self._settle()
        for number, span in self._snapshot.spans(tensor.offset, tensor.nbytes):
            self._cleared.add(number)
            if span.stop - span.start == self._snapshot.block_bytes:
                self._drop(number)
            else:
                self._snapshot.blocks[number][span] = 0

    def _drop(self, number: int) -> None:
        del self._snapshot.blocks[number]
        self._snapshot.digests.pop(number, None)

    def _stage(self, number: int, width: int) -> Bytes:
        if self._staged is None or self._staged[0] != number:
            self._submit_staged()
            if any(number == running for running, _ in self._running):
                self._collect(0)
            self._staged = number, self._snapshot.blocks[number].copy(), width
        return self._staged[1]

    def _submit_staged(self) -> None:
        staged, self._staged = self._staged, None
        if staged is not None:
            self._submit(*staged)

    def _settle(self) -> None:
        self._submit_staged()
        self._collect(0)

    def _submit(self, number: int, new: Bytes, width: int) -> None:
        self._running.append((number, self._pool.submit(self._advance, number, new, width)))
        if len(self._running) > self._most_running:
            self._collect(self._most_running // 2)

    def _advance(self, number: int, new: Bytes, width: int) -> _Patch | None:
        block, patch = self._snapshot.blocks[number], None
        if self._delta is None:
            block[:] = new
        elif (patch := advance(block, new, width)) is None:
            return None
        self._snapshot.digests[number] = digest(block)
        return patch and (patch[0], width, patch[1])

    def _collect(self, leave: int) -> None:
        delta = self._delta
        while len(self._running) > leave:
            number, future = self._running.popleft()
            if (patch := future.result()) is None or delta is None:
                continue
            if (
                len(patch[2]) >= self._snapshot.block_bytes
                or delta.unsent_bytes > self._most_unsent
            ):
                self._whole.add(number)
                continue
            delta.add(number, *patch)
            if self._spill is not None and delta.unsent_bytes >= PART_BYTES:
                delta.end_part(self._spill)
