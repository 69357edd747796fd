"""Which blocks are complete, and how far a transfer may run ahead of its consumer."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from streamer.planning.blocks import Block
from streamer.planning.plan import Plan
from streamer.planning.reads import Chunk, RangeRead
from streamer.runtime.claims import Claim
from streamer.runtime.job import Job

from .destination import Destination


class BlockTracker:
    """A block is needed once a chunk that fills it may start, and complete when no byte is due."""

    def __init__(self, job: Job, plan: Plan, destination: Destination, claim: Claim) -> None:
        sizing, reads = plan.reads
        self._job, self._claim = job, claim
        self._blocks = blocks = plan.blocks
        self.to_fill = sum(block.mapping is None for block in blocks)
        """How many blocks are not mapped. They are the first ones."""
        self.counted = destination.counted
        self._bounded = destination.bounded
        self._read_ahead = sizing.read_ahead
        self._due = [block.stored_bytes for block in blocks]
        self._sizes = [block.fresh_bytes for block in blocks] if self._bounded else []
        self._bytes_before = [0, *accumulate(self._sizes)]
        self._opened_by = _opened_by(len(blocks), reads) if self._bounded else []
        self._on_host = any(block.device.is_host for block in blocks[: self.to_fill])
        self._completed_bytes = self._released_bytes = 0
        self._lock = threading.Lock()
        self._released = threading.Condition()
        self._complete: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        if self.counted:
            job.meter.total_bytes += sum(self._due)
            job.meter.total_tensors += sum(len(block.slots) for block in blocks)
        self.advance([{n: 0 for n in range(self.to_fill) if not self._due[n]}])

    def admit(self, chunk: Chunk) -> None:
        """Wait until a chunk may start.

        Only the bytes before its first block count, so the earliest unfinished chunk always may,
        whatever the size of its tensor.
        """
        if self._bounded and chunk.filled:
            self._wait(lambda: self._in_window(min(chunk.filled)))
        if self._on_host:
            self.make_room(chunk.filled)
        self._job.raise_if_cancelled()

    def make_room(self, filled: Mapping[int, int]) -> None:
        """Wait until there is host memory for these bytes, which `advance` must then count."""
        if nbytes := self._host_bytes(filled):
            name = self._blocks[min(filled)].source.name
            self._claim.before_taking(name, nbytes, self._job.sleep)

    def is_needed(self, number: int) -> bool:
        return not self._bounded or self._in_window(self._opened_by[number])

    def wait_until_needed(self, number: int) -> None:
        self._wait(lambda: self.is_needed(number))

    def wait_for_consumer(self, limit: int) -> None:
        """Wait until fewer than `limit` bytes are complete but not released."""
        self._wait(lambda: self._completed_bytes - self._released_bytes < limit)

    def advance(self, arrivals: Sequence[Mapping[int, int]]) -> None:
        """Count bytes that have reached their blocks, given by the blocks' numbers."""
        due, total = self._due, 0
        if self._on_host:
            self._claim.taken(sum(map(self._host_bytes, arrivals)))
        with self._lock:
            for filled in arrivals:
                for number, nbytes in filled.items():
                    total += nbytes
                    due[number] -= nbytes
                    if not due[number]:
                        self._completed_bytes += self._sizes[number] if self._bounded else 0
                        self._complete.put(number)
        if self.counted:
            self._job.meter.completed.add(total)

    def require_complete(self) -> None:
        assert not any(self._due[: self.to_fill]), "the plan did not fill every block exactly"

    def completed(self, count: int | None = None) -> Iterator[int]:
        """The numbers of the blocks as they complete. By default, of all that are not mapped."""
        for _ in range(self.to_fill if count is None else count):
            number = self._complete.get()
            self._job.raise_if_cancelled()
            assert number is not None
            yield number

    def mapped(self) -> Iterator[int]:
        """The numbers of the mapped blocks, each once the consumer has released all before it."""
        self._job.meter.path = "mmap"
        for number in range(self.to_fill, len(self._blocks)):
            self.wait_for_consumer(1)
            self.advance([{number: self._due[number]}])
            yield from self.completed(1)

    def delivered(self, block: Block) -> None:
        if self.counted:
            self._job.meter.tensors.add(len(block.slots))

    def release(self, number: int) -> None:
        """The consumer is done with a block, so the transfer may go on."""
        if self._bounded:
            with self._released:
                self._released_bytes += self._sizes[number]
                self._released.notify_all()

    def wake(self) -> None:
        self._complete.put(None)
        with self._released:
            self._released.notify_all()

    def _host_bytes(self, filled: Mapping[int, int]) -> int:
        """The host memory that these stored bytes fill. A cast changes their size.

        The caller's own tensors count too, since those from `torch.empty` have no pages yet.
        """
        pairs = ((self._blocks[number], nbytes) for number, nbytes in filled.items() if nbytes)
        return sum(
            nbytes * block.nbytes // block.stored_bytes
            for block, nbytes in pairs
            if block.device.is_host and block.mapping is None
        )

    def _in_window(self, number: int) -> bool:
        return self._bytes_before[number] - self._released_bytes < self._read_ahead

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        with self._released:
            self._released.wait_for(lambda: self._job.stopped or is_ready())
        self._job.raise_if_cancelled()


def _opened_by(count: int, reads: Sequence[RangeRead]) -> list[int]:
    """For each block: the first block of the earliest chunk that fills it, or a later one."""
    firsts = list(range(count))
    for filled in (chunk.filled for read in reads for chunk in read.chunks if chunk.filled):
        first = min(filled)
        for number in filled:
            firsts[number] = min(firsts[number], first)
    return list(accumulate(reversed(firsts), min))[::-1]
