"""Pieces of another checkpoint, read ahead by the loading pipeline and taken in their order."""

import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from streamer.devices import HOST
from streamer.devices.host import host_bytes
from streamer.formats.index import Checksum, TensorEntry
from streamer.planning.blocks import Block, lay_out
from streamer.planning.selection import Target
from streamer.runtime.job import Job
from streamer.transfer.allocation import Memory
from streamer.transfer.executor import transfer

from .records import Chunk


class Feed:
    """Runs of bytes are booked in file order and must not overlap, or the read-ahead would jam."""

    def __init__(self, job: Job, limit: int) -> None:
        self._job = job
        self._limit = limit
        self._targets: list[Target] = []
        self._changed = threading.Condition()
        self._arrived: dict[str, tuple[memoryview, Callable[[], None]]] = {}
        job.add_cleanup(self._arrived.clear)

    def book(self, run: TensorEntry, dtype: torch.dtype) -> Callable[[], Iterator[Chunk]]:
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
        if blocks or checks:
            await transfer(self._job, blocks, self._receive, checks=checks, bounded=True)

    def _receive(self, block: Block, memory: Memory, release: Callable[[], None]) -> None:
        data, untaken = host_bytes(memory[0]), len(block.slots)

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
