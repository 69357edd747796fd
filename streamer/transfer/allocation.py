"""Giving blocks their memory: on a GPU ahead of the copies, on the host when it is first needed."""

import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, islice, pairwise
from operator import attrgetter

from streamer.devices import HOST
from streamer.devices.base import Device, Shaped
from streamer.devices.memory import Memory
from streamer.dtypes import UINT8
from streamer.planning.blocks import SLAB_BYTES, Block
from streamer.planning.plan import Plan
from streamer.planning.reads import CopyOp
from streamer.planning.sizing import most_read_ahead
from streamer.runtime.claims import Claim, shortage
from streamer.runtime.job import Job
from streamer.runtime.meter import Gauge
from streamer.units import MiB

from .destination import Destination
from .tracker import BlockTracker

# The most bytes that share a `cudaMalloc`, and the most tensors that the first copy waits for.
_BATCH_BYTES = 512 * MiB
_BATCH_TENSORS = 1024


def staging_device(blocks: Sequence[Block]) -> Device:
    """Whose pool a transfer uses. One serves all of its GPUs, so that it keeps to its budget."""
    staged = (block.device for block in blocks if block.mapping is None)
    return next((device for device in staged if not device.is_host), HOST)


def watch_gpus(job: Job, blocks: Sequence[Block]) -> None:
    """Start following the memory of the blocks' GPUs. Call it before any block is allocated."""
    gpus = {block.device.name: block.device for block in blocks if not block.device.is_host}
    if gpus and job.meter.gpu is None:
        job.meter.gpu = Gauge(lambda: sum(gpu.used() for gpu in gpus.values()))


def require_room(job: Job, plan: Plan, destination: Destination, claim: Claim) -> None:
    """Refuse up front what would otherwise end in the OOM killer, and claim the host's part."""
    job.scratch.release()
    if not plan.blocks:
        return
    name = plan.blocks[0].source.name
    blocks = [block for block in plan.blocks if block.mapping is None]
    watch_gpus(job, blocks)
    needed: dict[Device, int] = {HOST: 0}
    needed |= {
        device: _most_at_once(sizes, plan, destination)
        for device, sizes in _sizes_by_device(blocks).items()
    }
    on_host = needed.pop(HOST)
    claim.beyond = sum(block.nbytes for block in blocks if block.device.is_host) - on_host
    if destination.has_memory:
        claim.add_granted(on_host)
    else:
        for device, nbytes in needed.items():
            if nbytes > (available := device.available()):
                raise shortage(name, nbytes, device.name, available)
        claim.add(name, on_host)
    # Only now, since planning the reads of a hopeless load would take long.
    tensors = sum(len(block.slots) for block in plan.blocks)
    claim.add(f"besides its weights, {name}", tensors * destination.tensor_bytes)
    claim.add(f"for staging, {name}", _staging_bytes(plan))


def _most_at_once(sizes: Sequence[int], plan: Plan, destination: Destination) -> int:
    window = most_read_ahead(plan.config) + SLAB_BYTES + max(sizes)
    return min(sum(sizes), window) if destination.bounded else sum(sizes)


def _staging_bytes(plan: Plan) -> int:
    """The host memory that a transfer adds besides its blocks."""
    sizing, pool = plan.reads[0], staging_device(plan.blocks).pool
    unpinned = sizing.buffers * sizing.buffer_bytes - (pool.nbytes if pool else 0)
    return max(unpinned, plan.route.scratch_bytes(plan.config) if plan.route else 0)


def _sizes_by_device(blocks: Iterable[Block]) -> dict[Device, list[int]]:
    sizes: defaultdict[Device, list[int]] = defaultdict(list)
    for block in blocks:
        sizes[block.device].append(block.fresh_bytes)
    return sizes


def _allocate(blocks: Sequence[Block], kept: bool) -> list[list[Memory]]:
    """Each block's allocations: its very tensors if it `is_plain`, and otherwise flat bytes."""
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
            memories.append(memory if block.is_plain else list(map(device.bytes_of, memory)))
    return memories


def _fresh(block: Block) -> list[Shaped]:
    """What must be allocated for a block."""
    into = block.into
    if len(block.starts or ()) <= 1:
        return [] if into else [((block.nbytes,), UINT8)]
    if block.is_plain:
        return [(entry.shape, dtype) for entry, dtype, start, _ in block.slots if start not in into]
    bounds = pairwise([*(block.starts or ()), block.nbytes])
    return [((stop - start,), UINT8) for start, stop in bounds if start not in into]


def _covered(block: Block, memory: list[Memory], start: int, nbytes: int) -> list[Memory]:
    """A range of a block, as the allocations that it covers and parts of those at its ends."""
    assert block.starts is not None
    starts, stop = block.starts, start + nbytes
    first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop) - 1
    found = memory[first : last + 1]
    if starts[last] + found[-1].nbytes > stop:
        found[-1] = block.device.bytes_of(found[-1])[: stop - starts[last]]
    if skipped := start - starts[first]:
        found[0] = block.device.bytes_of(found[0])[skipped:]
    return found


class Allocator:
    """The memory of one transfer's blocks. Readers of staged chunks never wait for it."""

    def __init__(
        self, job: Job, blocks: Sequence[Block], tracker: BlockTracker, destination: Destination
    ) -> None:
        self._job = job
        self._blocks = blocks
        self._tracker = tracker
        self._destination = destination
        self._memory: dict[int, list[Memory]] = {}
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self.ahead = [n for n, block in enumerate(blocks) if self._is_ahead(block)]
        """The blocks that `run` allocates."""
        if not destination.bounded:
            # Map host memory now, since a new mapping waits for every page fault in progress.
            for number, block in enumerate(blocks):
                if block.device.is_host:
                    self.memory_of(number)

    def run(self) -> None:
        """Allocate the GPUs' blocks in batches, as far ahead as reading may go."""
        blocks = [self._blocks[number] for number in self.ahead]
        for device in {block.device for block in blocks if block.into}:
            device.follow_caller()  # Memory that is filled in place may still be in use.
        # Share allocations only with room for the model twice. The caller can then replace any
        # tensors, even if their memory stays allocated along with their neighbours'.
        sizes = _sizes_by_device(blocks).items()
        kept = self._destination.kept and all(2 * sum(n) <= it.available() for it, n in sizes)
        done = 0
        while done < len(self.ahead):
            self._tracker.wait_until_needed(self.ahead[done])
            self.allocate(batch := self._batch_from(done), kept)
            done += len(batch)

    def allocate(self, numbers: Iterable[int], kept: bool = False) -> None:
        """Allocate those of these blocks that have no memory yet, in as few calls as can be."""
        if self._destination.has_memory:
            return
        new = [number for number in numbers if number not in self._memory]
        memories = _allocate([self._blocks[number] for number in new], kept)
        with self._changed:
            self._memory.update(zip(new, memories, strict=True))
            del memories  # The caller may drop a tensor as soon as the others are woken.
            self._changed.notify_all()

    def is_ready(self, number: int) -> bool:
        """Whether `memory_of` would not wait for `run`."""
        return number in self._memory or not self._is_ahead(self._blocks[number])

    def memory_of(self, number: int) -> list[Memory]:
        if memory := self._memory.get(number):
            return memory
        block = self._blocks[number]
        with self._lock:
            while number not in self._memory:
                if block.mapping is not None:
                    self._memory[number] = [block.mapping]
                elif self._destination.has_memory:
                    self._memory[number] = [self._destination.memory_for(block)]
                elif self._is_ahead(block):
                    self._job.raise_if_cancelled()
                    self._changed.wait()
                elif block.into:
                    self._memory[number] = [block.device.bytes_of(block.into[0])]
                else:
                    self._memory[number] = [block.device.allocate(block.nbytes)]
            return self._memory[number]

    def destinations(self, op: CopyOp) -> list[Memory]:
        """The contiguous stretches of memory that an op fills in turn."""
        _, _, number, start, _ = op
        block, nbytes = self._blocks[number], op.size
        memory = self.memory_of(number)
        if nbytes == block.nbytes:
            return memory
        if len(memory) == 1:
            return [memory[0][start : start + nbytes]]
        return _covered(block, memory, start, nbytes)

    def take(self, number: int) -> list[Memory]:
        self.memory_of(number)  # A block of empty tensors had no chunk to ask for it.
        return self._memory.pop(number)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def discard(self) -> None:
        self._memory.clear()

    def _is_ahead(self, block: Block) -> bool:
        on_gpu = block.is_read and block.nbytes > 0 and not block.device.is_host
        return on_gpu and not self._destination.has_memory

    def _batch_from(self, first: int) -> list[int]:
        batch: list[int] = []
        nbytes = tensors = 0
        for place in range(first, len(self.ahead)):
            number = self.ahead[place]
            nbytes += self._blocks[number].nbytes
            full = nbytes > _BATCH_BYTES or tensors >= _BATCH_TENSORS
            if batch and (full or not self._tracker.is_needed(number)):
                break
            batch.append(number)
            tensors += len(self._blocks[number].slots)
        return batch
