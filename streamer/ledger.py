"""Which blocks are allocated, which are complete, and how far reading may run ahead."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch

from .blocks import Block
from .job import Job
from .plan import Read, Step

Allocate = Callable[[int, Block], torch.Tensor]


def allocate_fresh(number: int, block: Block) -> torch.Tensor:
    if block.into is None:
        return block.device.allocate(block.nbytes)
    return block.into.detach().view(-1).view(torch.uint8)


def fresh_bytes(block: Block) -> int:
    return block.nbytes if block.into is None else 0


class Ledger:
    """A block is allocated when its first step starts, and complete when its last has landed."""

    def __init__(
        self,
        job: Job,
        blocks: Sequence[Block],
        reads: Sequence[Read],
        allocate: Allocate,
        read_ahead: int | None,
    ) -> None:
        self._job = job
        self._blocks = blocks
        self._allocate = allocate
        self._read_ahead = read_ahead
        self._bytes_before = [0, *accumulate(map(fresh_bytes, blocks))]
        self._released = 0
        self._memory: dict[int, torch.Tensor] = {}
        self._due = Counter(n for read in reads for step in read.steps for n in step.blocks)
        self._lock = threading.Lock()
        self._room = threading.Condition()
        self._complete: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        for number in range(len(blocks)):
            if number not in self._due:
                self._complete.put(number)

    def map_host_blocks(self) -> None:
        """Ahead of the reads, since a new mapping has to wait for every page fault in progress."""
        for number, block in enumerate(self._blocks):
            if block.device.is_host:
                self._memory_of(number)

    def admit(self, step: Step) -> dict[int, torch.Tensor]:
        """Wait until a step may start, and give it its blocks' memory.

        Only the bytes before its first block count, so the earliest unfinished step always may,
        whatever the size of its tensor.
        """
        if self._read_ahead is not None and step.blocks:
            with self._room:
                while self._bytes_before[step.blocks[0]] - self._released >= self._read_ahead:
                    self._job.check()
                    self._room.wait()
        self._job.check()
        return {number: self._memory_of(number) for number in step.blocks}

    def fills_callers_memory(self, step: Step) -> bool:
        return any(self._blocks[number].into is not None for number in step.blocks)

    def landed(self, step: Step) -> None:
        self._job.meter.landed.add(step.wanted_bytes)
        with self._lock:
            for number in step.blocks:
                self._due[number] -= 1
                if not self._due[number]:
                    self._complete.put(number)

    def completed(self) -> Iterator[int]:
        for _ in self._blocks:
            number = self._complete.get()
            self._job.check()
            assert number is not None
            yield number

    def take(self, number: int) -> torch.Tensor:
        self._memory_of(number)  # A block of empty tensors had no step to allocate it.
        return self._memory.pop(number)

    def release(self, number: int) -> None:
        """The consumer is done with a block, so reading may go on."""
        with self._room:
            self._released += fresh_bytes(self._blocks[number])
            self._room.notify_all()

    def wake(self) -> None:
        self._complete.put(None)
        with self._room:
            self._room.notify_all()

    def discard(self) -> None:
        self._memory.clear()

    def _memory_of(self, number: int) -> torch.Tensor:
        with self._lock:
            if number not in self._memory:
                self._memory[number] = self._allocate(number, self._blocks[number])
            return self._memory[number]
