"""Pieces of another checkpoint, read ahead by the loading pipeline and taken in their order."""

import threading
from collections.abc import Callable, Iterator, Sequence

from streamer.devices import HOST
from streamer.devices.memory import Memory
from streamer.dtypes import DType
from streamer.formats.index import Checksum, TensorEntry
from streamer.planning.blocks import Block, lay_out
from streamer.planning.plan import Plan
from streamer.planning.selection import Target
from streamer.runtime.job import Job
from streamer.transfer.destination import Destination
from streamer.transfer.executor import execute

from .records import Chunk


class Feed(Destination):
    """Runs of bytes are booked in file order and must not overlap, or the read-ahead would jam."""

    bounded = True

    def __init__(self, job: Job, limit: int) -> None:
        self._job = job
        self._limit = limit
        self._targets: list[Target] = []
        self._changed = threading.Condition()
        self._arrived: dict[str, tuple[memoryview, Callable[[], None]]] = {}
        job.add_cleanup(self._arrived.clear)

    def book(self, run: TensorEntry, dtype: DType) -> Callable[[], Iterator[Chunk]]:
        first = len(self._targets)
        for start in range(0, run.nbytes, self._limit):
            nbytes = min(self._limit, run.nbytes - start)
            piece = run._replace(
                name=str(len(self._targets)),
                shape=(nbytes // run.dtype.itemsize,),
                offset=run.offset + start,
                nbytes=nbytes,
                view=None,
            )
            self._targets.append(Target(piece, dtype, HOST))
        numbers = range(first, len(self._targets))
        return lambda: self._take(numbers)

    async def run(self, checks: Sequence[Checksum]) -> None:
        blocks = await self._job.run(lay_out, self._targets)
        await execute(self._job, Plan(self._job.config, blocks, checks), self)

    def receive(self, block: Block, memory: list[Memory], release: Callable[[], None]) -> None:
        data, untaken = HOST.bytes_of(memory[0]).data, len(block.slots)

        def taken() -> None:
            nonlocal untaken
            with self._changed:
                untaken -= 1
                if untaken:
                    return
            release()

        with self._changed:
            for slot in block.slots:
                self._arrived[slot.entry.name] = data[slot.start : slot.start + slot.nbytes], taken
            self._changed.notify_all()

    def _take(self, numbers: range) -> Iterator[Chunk]:
        for name in map(str, numbers):
            with self._job.on_cancel(self._wake), self._changed:
                while name not in self._arrived:
                    self._job.raise_if_cancelled()
                    self._changed.wait()
                data, taken = self._arrived.pop(name)
            yield Chunk(data)
            taken()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
