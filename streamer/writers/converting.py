"""Rewriting a checkpoint in one pass and in bounded memory."""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from streamer.devices import HOST
from streamer.devices.memory import Bytes, Memory
from streamer.dtypes import DType, after_cast
from streamer.errors import BudgetError, quote, quote_all
from streamer.formats.index import Checksum, Index, TensorEntry
from streamer.formats.pieces import trimmed
from streamer.planning.blocks import Block, lay_out
from streamer.planning.plan import Plan, make_plan
from streamer.planning.selection import Target, select
from streamer.regions import to_row_major
from streamer.resolve.rereading import reread_check
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.spec import LoadSpec
from streamer.transfer.destination import Destination, Release
from streamer.transfer.executor import execute

from .base import Chunks, OutputStorage, OutputTensor
from .options import SaveOptions
from .saving import write


async def rewrite(
    job: Job, index: Index, spec: LoadSpec, options: SaveOptions
) -> tuple[list[str], list[OutputStorage]]:
    """Returns the paths of the new files, and what they hold."""
    reader, storages = CheckpointReader(job, index.checks, options.chunk_bytes), []
    for entry, tensors in _by_storage(select(index, spec), options.keeps_views):
        dtype = after_cast(entry.dtype, spec.dtype)
        nbytes = math.prod(entry.shape) * dtype.itemsize
        storages.append(OutputStorage(tensors, dtype, nbytes, reader.add(entry, dtype)))
    format, path = options.format, options.path
    if format == "safetensors":
        options = replace(options, metadata=index.metadata)
    elif lost := [key for key in index.metadata if key != "format"]:
        job.warn(f"{format} keeps no metadata, so {path} will lack {quote_all(lost)}")
    if index.encrypted and options.key is None:
        job.warn(f"{index.files[0].name} is encrypted, and {path} will not be")
    return await write(job, options, storages, read=reader.run), storages


def _by_storage(
    entries: Sequence[TensorEntry], keeps_views: bool
) -> list[tuple[TensorEntry, list[OutputTensor]]]:
    """For each storage to write, in file order: what to read, and the tensors that use it."""
    groups: defaultdict[object, list[TensorEntry]] = defaultdict(list)
    for entry in entries:
        storage = (entry.source, entry.offset, entry.nbytes, entry.dtype, entry.pieces)
        groups[storage if keeps_views and 0 not in entry.shape else entry.name].append(entry)
    found = []
    for group in groups.values():
        if len(group) == 1:
            group[0] = trimmed(group[0])
        read = group[0]
        if keeps_views and not read.pieces:
            read = read._replace(shape=(read.nbytes // read.dtype.itemsize,), view=None)
        tensors = [OutputTensor(e.name, e.shape, e.view if keeps_views else None) for e in group]
        found.append((read, tensors))
    order = {source: n for n, source in enumerate(dict.fromkeys(e.source for e in entries))}
    return sorted(found, key=lambda it: (order[it[0].source], it[0].offset, it[0].nbytes))


class CheckpointReader(Destination):
    """`add` every tensor in file order, then `run` the main pass while writers take the chunks.

    The main pass reads each byte once, and verifies the checksums. Tied tensors and tensors in
    pieces do not fit its order, so they are read apart and their hashes compared with its own. One
    gather route for all would hold a tensor's every copy, and every tensor that spans two files.
    """

    bounded = True

    def __init__(self, job: Job, checks: Sequence[Checksum], chunk_bytes: int) -> None:
        self._job, self._checks, self._chunk_bytes = job, checks, chunk_bytes
        self._loop = asyncio.get_running_loop()
        self._targets: list[Target] = []
        self._read_to: dict[Source, int] = {}
        self._rereads: dict[Source, list[Checksum]] = {}
        self._turns, self._turn = count(), 0
        self._changed = threading.Condition()
        self._arrived: dict[str, tuple[memoryview, Release | None]] = {}
        job.add_cleanup(self._arrived.clear)

    def add(self, entry: TensorEntry, dtype: DType) -> Callable[[], Chunks]:
        """Plan to read a tensor, and return what gives its values, row-major and as `dtype`."""
        if entry.pieces:
            checks = [check for _, piece in entry.pieces for check in self._reread(piece)]
            chunks = partial(self._gathered, entry, dtype, checks)
        elif entry.view:
            chunks = partial(self._reordered, entry, dtype, self._add_bytes(entry, entry.dtype))
        else:
            return self._add_bytes(entry, dtype)
        if entry.nbytes <= self._chunk_bytes:
            return chunks
        return partial(self._in_turn, next(self._turns), entry, chunks)

    async def run(self) -> None:
        """The main pass. It also runs the checksums of the bytes that are only read apart."""
        spans = {
            source: (min(it.start for it in rereads), max(it.stop for it in rereads))
            for source, rereads in self._rereads.items()
        }
        checks = [check for rereads in self._rereads.values() for check in rereads]
        for check in self._checks:
            start, stop = spans.get(check.source, (0, 0))
            touched = check.start < stop and start < check.stop
            checks.append(check._replace(always=True) if touched else check)
        blocks = await self._job.run(lay_out, self._targets)
        await execute(self._job, Plan(self._job.config, blocks, checks), self)

    def receive(self, block: Block, memory: list[Memory], release: Release) -> None:
        data = HOST.bytes_of(memory[0]).data
        with self._changed:
            for number, slot in enumerate(block.slots, 1):
                done = release if number == len(block.slots) else None
                self._arrived[slot.entry.name] = data[slot.start : slot.start + slot.nbytes], done
            self._changed.notify_all()

    def _add_bytes(self, entry: TensorEntry, dtype: DType) -> Callable[[], Chunks]:
        if entry.nbytes and entry.offset < self._read_to.get(entry.source, 0):
            return partial(self._read_again, entry, dtype, self._reread(entry))
        first, stop = len(self._targets), entry.offset + entry.nbytes
        for offset in range(entry.offset, stop, self._chunk_bytes):
            nbytes = min(self._chunk_bytes, stop - offset)
            name, shape = str(len(self._targets)), (nbytes // entry.dtype.itemsize,)
            part = TensorEntry(name, entry.dtype, shape, entry.source, offset, nbytes)
            self._targets.append(Target(part, dtype, HOST))
            self._read_to[entry.source] = stop
        return partial(self._take, *map(str, range(first, len(self._targets))))

    def _reread(self, entry: TensorEntry) -> list[Checksum]:
        """The check, if the conversion verifies, that ties a second reading to the main pass."""
        if not self._checks:
            return []
        subject = f"tensor {quote(entry.name)}" if entry.name else "a piece of a tensor"
        check = reread_check(entry.source, entry.offset, entry.offset + entry.nbytes, subject)
        self._rereads.setdefault(entry.source, []).append(check)
        return [check]

    def _take(self, *names: str) -> Chunks:
        for name in names:
            self._wait_until(partial(self._arrived.__contains__, name))
            data, release = self._arrived.pop(name)
            yield data, None
            if release:
                release()

    def _read_again(self, entry: TensorEntry, dtype: DType, checks: list[Checksum]) -> Chunks:
        hashers = [check.hasher() for check in checks]
        with entry.source.reader(entry.offset, entry.nbytes) as reader:
            for start in range(0, entry.nbytes, self._chunk_bytes):
                memory = HOST.allocate(min(self._chunk_bytes, entry.nbytes - start))
                reader.fill([memory.data])
                for hasher in hashers:
                    hasher.update(memory.data)
                yield _cast(memory, entry.dtype, dtype), None
        for hasher in hashers:
            hasher.digest()

    def _gathered(self, entry: TensorEntry, dtype: DType, checks: list[Checksum]) -> Chunks:
        """A tensor in pieces is loaded whole, by a plan of its own."""
        target = Target(entry._replace(name=f"whole {entry.name}"), dtype, HOST)
        transfer = execute(self._job, make_plan([target], checks, self._job.config), self)
        asyncio.run_coroutine_threadsafe(transfer, self._loop).result()
        yield from self._take(target.entry.name)

    def _reordered(self, entry: TensorEntry, dtype: DType, raw: Callable[[], Chunks]) -> Chunks:
        """A strided view's first row may end at its last byte, so its storage is held whole."""
        assert entry.view is not None
        memory = HOST.allocate(entry.nbytes)
        rest = memory.data
        for data, _ in raw():
            rest[: len(data)] = data
            rest = rest[len(data) :]
        region = to_row_major(0, entry.shape, entry.view, entry.dtype.itemsize)
        whole = range(region.nbytes)
        for start in whole[:: self._chunk_bytes]:
            rows = HOST.read_strided(memory, region, whole[start : start + self._chunk_bytes])
            yield _cast(rows, entry.dtype, dtype), None

    def _in_turn(self, turn: int, entry: TensorEntry, chunks: Callable[[], Chunks]) -> Chunks:
        """Hold one large tensor at a time. Out of order, it could wait on the main pass forever."""
        self._wait_until(lambda: self._turn == turn)
        if entry.view and entry.nbytes > (available := HOST.available()):
            raise BudgetError(
                f"{entry.source.name}: reordering the strided tensor {quote(entry.name)} takes "
                f"{entry.nbytes} bytes, and {available} are available; free memory, or "
                "convert to .pt"
            )
        yield from chunks()
        self._turn += 1
        self._wake()

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        with self._job.on_cancel(self._wake), self._changed:
            self._changed.wait_for(lambda: self._job.stopped or is_ready())
        self._job.raise_if_cancelled()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _cast(memory: Bytes, stored: DType, final: DType) -> memoryview:
    if stored is final:
        return memory.data
    result = HOST.allocate(len(memory) // stored.itemsize * final.itemsize)
    HOST.scatter([(memory, [(0, len(memory), (stored, final), [result])])])
    return result.data
