"""Which blocks are complete, and how far reading may run ahead."""

import queue
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter

from streamer.planning.blocks import Block
from streamer.planning.reads import Read, Step
from streamer.runtime.job import Job

_NBYTES = attrgetter("nbytes")


def fresh_bytes(block: Block) -> int:
    return block.nbytes - sum(map(_NBYTES, block.into.values())) if block.into else block.nbytes


class Ledger:
    """A block is needed once a step that fills it may start, and complete when all have landed."""

    def __init__(
        self, job: Job, blocks: Sequence[Block], reads: Sequence[Read], read_ahead: int | None
    ) -> None:
        self._job = job
        self._blocks = blocks
        self._read_ahead = read_ahead
        self._bytes_before = [0, *accumulate(map(fresh_bytes, blocks))]
        self._released = 0
        steps = [step for read in reads for step in read.steps]
        self._due = dict(Counter([number for step in steps for number in step.blocks]))
        self._opened_by = [] if read_ahead is None else _opened_by(len(blocks), steps)
        self._lock = threading.Lock()
        self._room = threading.Condition()
        self._complete: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        for number in range(len(blocks)):
            if number not in self._due:
                self._complete.put(number)

    def admit(self, step: Step) -> None:
        """Wait until a step may start.

        Only the bytes before its first block count, so the earliest unfinished step always may,
        whatever the size of its tensor.
        """
        if self._read_ahead is not None and step.blocks:
            self._wait_for_window(step.blocks[0])
        self._job.raise_if_cancelled()

    def is_needed(self, number: int) -> bool:
        return self._read_ahead is None or self._in_window(self._opened_by[number])

    def wait_until_needed(self, number: int) -> None:
        if self._read_ahead is not None:
            self._wait_for_window(self._opened_by[number])
        self._job.raise_if_cancelled()

    def fills_callers_memory(self, step: Step) -> bool:
        return any(self._blocks[number].into for number in step.blocks)

    def landed(self, steps: Sequence[Step]) -> None:
        self._job.meter.completed.add(sum([step.wanted_bytes for step in steps]))
        due = self._due
        with self._lock:
            for step in steps:
                for number in step.blocks:
                    due[number] -= 1
                    if not due[number]:
                        self._complete.put(number)

    def completed(self) -> Iterator[int]:
        for _ in self._blocks:
            number = self._complete.get()
            self._job.raise_if_cancelled()
            assert number is not None
            yield number

    def release(self, number: int) -> None:
        """The consumer is done with a block, so reading may go on."""
        if self._read_ahead is not None:
            with self._room:
                self._released += self._bytes_before[number + 1] - self._bytes_before[number]
                self._room.notify_all()

    def wake(self) -> None:
        self._complete.put(None)
        with self._room:
            self._room.notify_all()

    def _in_window(self, number: int) -> bool:
        assert self._read_ahead is not None
        return self._bytes_before[number] - self._released < self._read_ahead

    def _wait_for_window(self, number: int) -> None:
        with self._room:
            while not self._in_window(number):
                self._job.raise_if_cancelled()
                self._room.wait()


def _opened_by(count: int, steps: Sequence[Step]) -> list[int]:
    """For each block, the earliest block with which a step reaches it or any later one."""
    firsts = list(range(count))
    for step in steps:
        for number in step.blocks:
            firsts[number] = min(firsts[number], step.blocks[0])
    return list(accumulate(reversed(firsts), min))[::-1]
