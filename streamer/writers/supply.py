"""Where each record of a conversion gets its bytes."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from streamer.devices import HOST
from streamer.devices.memory import Bytes
from streamer.dtypes import DType
from streamer.errors import BudgetError, quote
from streamer.formats.index import Checksum, TensorEntry
from streamer.regions import to_row_major
from streamer.resolve.rereading import Rereading
from streamer.runtime.job import Job
from streamer.sources.base import Source

from .feed import Feed
from .records import Chunk

Chunks = Callable[[], Iterator[Chunk]]


class Supply:
    """Runs are booked in file order. The feed reads each byte once; overlaps are read again."""

    def __init__(self, job: Job, checks: Sequence[Checksum], limit: int) -> None:
        self._job = job
        self._checks = checks
        self._limit = limit
        self._feed = Feed(job, limit)
        self._fed_to: dict[Source, int] = {}
        self._rereadings: list[Checksum] = []
        self._last_turn = threading.Event()
        self._last_turn.set()

    def book(self, run: TensorEntry, dtype: DType) -> Chunks:
        if run.view is None:
            return self._bytes_of(run, dtype)
        raw = self._bytes_of(run, run.dtype)
        if run.nbytes <= self._limit:
            return partial(self._reordered, run, dtype, raw)
        # Large ones take turns, and in their order, or a later one would wait on the feed for good.
        previous, self._last_turn = self._last_turn, threading.Event()
        return partial(self._in_turn, run, dtype, raw, previous, self._last_turn)

    async def run(self) -> None:
        await self._feed.run([*_covering(self._checks, self._rereadings), *self._rereadings])

    def _bytes_of(self, run: TensorEntry, dtype: DType) -> Chunks:
        stop = run.offset + run.nbytes
        if not run.nbytes:
            return lambda: iter(())
        if run.offset >= self._fed_to.get(run.source, 0):
            self._fed_to[run.source] = stop
            return self._feed.book(run, dtype)
        check = None
        if self._checks:
            check = Rereading(run.source, run.offset, stop, f"tensor {quote(run.name)}").check
            self._rereadings.append(check)
        return partial(_read_again, run, dtype, self._limit, check)

    def _in_turn(
        self,
        run: TensorEntry,
        dtype: DType,
        raw: Chunks,
        previous: threading.Event,
        own: threading.Event,
    ) -> Iterator[Chunk]:
        with self._job.on_cancel(previous.set):
            previous.wait()
        self._job.raise_if_cancelled()
        if run.nbytes > (available := HOST.available()):
            raise BudgetError(
                f"{run.source.name}: reordering the strided tensor {quote(run.name)} takes "
                f"{run.nbytes} bytes, and {available} are available; free memory, or convert to .pt"
            )
        yield from self._reordered(run, dtype, raw)
        own.set()

    def _reordered(self, run: TensorEntry, dtype: DType, raw: Chunks) -> Iterator[Chunk]:
        """A strided view's first row may end at its last byte, so it is held whole."""
        assert run.view is not None
        memory = HOST.allocate(run.nbytes)
        rest = memory.data
        for chunk in raw():
            rest[: len(chunk.data)] = chunk.data
            rest = rest[len(chunk.data) :]
        region = to_row_major(0, run.shape, run.view, run.dtype.itemsize)
        whole = range(region.nbytes)
        for start in whole[:: self._limit]:
            rows = HOST.read_strided(memory, region, whole[start : start + self._limit])
            yield _cast(rows, run.dtype, dtype)


def _cast(memory: Bytes, stored: DType, final: DType) -> Chunk:
    if stored is final:
        return Chunk(memory.data)
    result = HOST.allocate(len(memory) // stored.itemsize * final.itemsize)
    HOST.scatter([(memory, [(0, len(memory), (stored, final), [result])])])
    return Chunk(result.data)


def _read_again(
    run: TensorEntry, dtype: DType, limit: int, check: Checksum | None
) -> Iterator[Chunk]:
    """Bytes that an earlier record holds too, as for a tied tensor."""
    witness = check.hasher() if check else None
    with run.source.reader(run.offset, run.nbytes) as reader:
        for start in range(0, run.nbytes, limit):
            memory = HOST.allocate(min(limit, run.nbytes - start))
            reader.fill([memory.data])
            if witness:
                witness.update(memory.data)
                if start + limit >= run.nbytes:
                    witness.digest()
            yield _cast(memory, run.dtype, dtype)


def _covering(checks: Sequence[Checksum], rereadings: Sequence[Checksum]) -> list[Checksum]:
    """The pipeline runs the checks of what it reads itself. Have it run those of the rest too."""
    spans: dict[Source, tuple[int, int]] = {}
    for again in rereadings:
        start, stop = spans.get(again.source, (again.start, 0))
        spans[again.source] = start, max(stop, again.stop)

    def touched(check: Checksum) -> bool:
        start, stop = spans.get(check.source, (0, 0))
        return check.start < stop and start < check.stop

    return [check._replace(always=True) if touched(check) else check for check in checks]
