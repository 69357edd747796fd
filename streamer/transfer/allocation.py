"""Giving blocks their memory: on a GPU ahead of the copies, on the host when it is first needed."""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby, islice, pairwise
from operator import attrgetter

import torch

from streamer.devices.base import Device, Shaped
from streamer.devices.copies import bytes_reached
from streamer.planning.blocks import Block
from streamer.planning.reads import Part
from streamer.runtime.job import Job
from streamer.units import MiB

from .tracker import Ledger

Memory = list[torch.Tensor]
"""A block's allocations: its very tensors if it `is_plain`, and otherwise flat bytes."""
Supply = Callable[[int, Block], torch.Tensor]
"""Given a block that is one allocation, and its number, gives memory that is ready for it."""

# The most that shares a `cudaMalloc`, and the most tensors that the first copy waits for.
_BATCH_BYTES = 512 * MiB
_BATCH_TENSORS = 1024


def allocate_blocks(blocks: Sequence[Block], kept: bool = False) -> list[Memory]:
    """Memory for each. `kept` says that the caller is likely to keep all their tensors."""
    memories = []
    for device, run in groupby(blocks, attrgetter("device")):
        neighbours = list(run)
        wanted = [_fresh(block) for block in neighbours]
        together = [shaped for each in wanted for shaped in each]
        fresh = iter(device.allocate_all(together, kept) if together else ())
        for block, each in zip(neighbours, wanted, strict=True):
            if not block.into:
                memories.append(list(islice(fresh, len(each))))
                continue
            given = map(block.into.get, block.starts or [0])
            memory = [next(fresh) if tensor is None else tensor for tensor in given]
            memories.append(memory if block.is_plain else list(map(bytes_reached, memory)))
    return memories


def _pieces(block: Block, memory: Memory, start: int, nbytes: int) -> list[torch.Tensor]:
    """A range of a block, as the allocations that it covers and parts of those at its ends."""
    assert block.starts is not None
    starts, stop = block.starts, start + nbytes
    first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop) - 1
    found = memory[first : last + 1]
    if starts[last] + found[-1].nbytes > stop:
        found[-1] = bytes_reached(found[-1])[: stop - starts[last]]
    if skipped := start - starts[first]:
        found[0] = bytes_reached(found[0])[skipped:]
    return found


def _fresh(block: Block) -> list[Shaped]:
    """What must be allocated for a block."""
    into = block.into
    if len(block.starts or ()) <= 1:
        return [] if into else [((block.nbytes,), torch.uint8)]
    if block.is_plain:
        return [(entry.shape, dtype) for entry, dtype, start, _ in block.slots if start not in into]
    bounds = pairwise([*(block.starts or ()), block.nbytes])
    return [((stop - start,), torch.uint8) for start, stop in bounds if start not in into]


class Allocator:
    """The memory of one transfer's blocks. Readers of staged steps never wait for it."""

    def __init__(
        self, job: Job, blocks: Sequence[Block], ledger: Ledger, supply: Supply | None, kept: bool
    ) -> None:
        self._kept = kept
        self._job = job
        self._blocks = blocks
        self._ledger = ledger
        self._supply = supply
        self._memory: dict[int, Memory] = {}
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self.ahead = [n for n, block in enumerate(blocks) if self._is_ahead(block)]
        """The blocks that `run` allocates."""

    def run(self) -> None:
        """Allocate the GPUs' blocks in batches, as far ahead as reading may go."""
        for device in {self._blocks[n].device for n in self.ahead if self._blocks[n].into}:
            device.follow_caller()  # Memory that is filled in place may still be in use.
        done, kept = 0, self._kept and self._has_room_twice()
        while done < len(self.ahead):
            self._ledger.wait_until_needed(self.ahead[done])
            batch = self._batch_from(done)
            memories = allocate_blocks([self._blocks[number] for number in batch], kept)
            with self._changed:
                self._memory.update(zip(batch, memories, strict=True))
                del memories  # The caller may drop a tensor while the next batch is awaited.
                self._changed.notify_all()
            done += len(batch)

    def map_host_blocks(self) -> None:
        """Ahead of the reads, since a new mapping has to wait for every page fault in progress."""
        for number, block in enumerate(self._blocks):
            if block.device.is_host:
                self.memory_of(number)

    def is_ready(self, number: int) -> bool:
        """Whether `memory_of` would not wait for `run`."""
        return number in self._memory or not self._is_ahead(self._blocks[number])

    def memory_of(self, number: int) -> Memory:
        if memory := self._memory.get(number):
            return memory
        block = self._blocks[number]
        with self._lock:
            while number not in self._memory:
                if self._supply is not None:
                    self._memory[number] = [self._supply(number, block)]
                elif self._is_ahead(block):
                    self._job.raise_if_cancelled()
                    self._changed.wait()
                elif block.into:
                    self._memory[number] = [bytes_reached(block.into[0])]
                else:
                    self._memory[number] = [block.device.allocate(block.nbytes)]
            return self._memory[number]

    def pieces(self, part: Part) -> list[torch.Tensor]:
        """The contiguous tensors that a part fills in turn."""
        _, _, number, start, _ = part
        block, nbytes = self._blocks[number], part.size
        memory = self.memory_of(number)
        if nbytes == block.nbytes:
            return memory
        if len(memory) == 1:
            return [memory[0][start : start + nbytes]]
        return _pieces(block, memory, start, nbytes)

    def take(self, number: int) -> Memory:
        self.memory_of(number)  # A block of empty tensors had no step to ask for it.
        return self._memory.pop(number)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def discard(self) -> None:
        self._memory.clear()

    def _is_ahead(self, block: Block) -> bool:
        return self._supply is None and block.nbytes > 0 and not block.device.is_host

    def _has_room_twice(self) -> bool:
        """Then the caller can replace any tensors, even if their memory stays with others'."""
        needed: Counter[Device] = Counter()
        for number in self.ahead:
            needed[self._blocks[number].device] += self._blocks[number].nbytes
        return all(2 * nbytes <= device.available() for device, nbytes in needed.items())

    def _batch_from(self, first: int) -> list[int]:
        batch: list[int] = []
        nbytes = tensors = 0
        for place in range(first, len(self.ahead)):
            number = self.ahead[place]
            nbytes += self._blocks[number].nbytes
            full = nbytes > _BATCH_BYTES or tensors >= _BATCH_TENSORS
            if batch and (full or not self._ledger.is_needed(number)):
                break
            batch.append(number)
            tensors += len(self._blocks[number].slots)
        return batch
