"""Loading a model into a segment that other processes can map."""

import hashlib
import json
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from streamer.config import Config
from streamer.devices import Device
from streamer.devices.memory import Memory
from streamer.formats.index import Index
from streamer.planning.blocks import Block
from streamer.planning.plan import Plan, make_plan
from streamer.planning.selection import targets_for
from streamer.protocol.arrivals import covers, with_range
from streamer.protocol.table import encode_table
from streamer.runtime.job import Job
from streamer.spec import LoadSpec
from streamer.transfer.allocation import watch_gpus
from streamer.transfer.destination import Destination, Release
from streamer.transfer.executor import execute
from streamer.units import align

from .announcing import cut_slabs, is_final_on_arrival
from .segments import MemfdSegment, Segment

_ALIGNMENT = 256

Fill = Callable[[Job, "SegmentDestination"], Awaitable[None]]
"""Fills every block of a segment with the help of other daemons."""


@dataclass(frozen=True)
class Layout:
    """A plan whose blocks lie end to end in one segment."""

    plan: Plan
    size: int
    tensor_bytes: int
    tensors: int
    stored_bytes: int
    """Its weights as the source stores them, before any cast."""
    weak_version: bool
    """A peer's copy with the same id may hold other bytes than the source does now."""


def model_id(index: Index, spec: LoadSpec, device: str) -> str:
    """The same only for the same versions of the same files, loaded the same way."""
    # A file without a version can never be told from its successor, so it matches nothing.
    # Its first bytes count too: nginx's ETag misses a change of equal size within one second.
    files = [
        (file.name, file.version or secrets.token_hex(), hashlib.sha256(file.head).hexdigest())
        for file in index.files
    ]
    include = None if spec.include is None else sorted(set(spec.include))
    how = (device, str(spec.dtype), include, sorted(set(spec.exclude)), spec.verify)
    # A held model is one file, whichever of its stand-in's shards were asked for.
    part = [sorted(it.name for it in index.entries)] if "resident" in index.format else []
    digest = hashlib.sha256(json.dumps([files, how, *part]).encode()).digest()
    if spec.key is not None:
        # Use a slow hash, since ids are public and must not help to guess a passphrase.
        key = spec.key.encode(errors="replace") if isinstance(spec.key, str) else spec.key
        digest = hashlib.scrypt(key, salt=digest, n=1 << 14, r=8, p=1)
    return digest[:12].hex()


def layout_for(index: Index, spec: LoadSpec, device: Device, config: Config) -> Layout:
    plan = make_plan(targets_for(index, spec, device), index.checks, config, gpu_slabs=True)
    size = 0
    for block in plan.blocks:
        block.start, size = size, size + align(block.nbytes, _ALIGNMENT)
    return Layout(
        plan,
        size,
        tensor_bytes=sum(n for b in plan.blocks for _, n in {slot[2:] for slot in b.slots}),
        tensors=sum(len(block.slots) for block in plan.blocks),
        stored_bytes=sum(block.stored_bytes for block in plan.blocks),
        weak_version=any(file.weak_version for file in index.files),
    )


def table_of(layout: Layout) -> bytes:
    return encode_table(row for block in layout.plan.blocks for row in block.placed())


def new_segment(device: Device, nbytes: int) -> Segment:
    if device.index is None:
        return MemfdSegment(nbytes)
    from .gpu import GpuSegment

    return GpuSegment(device.index, nbytes)


def copy_to_host(job: Job, old: Segment, table: bytes, make_segment: Callable[[], Segment]) -> None:
    """Fill and seal a host segment with the bytes of one on a GPU. It blocks."""
    from .gpu import GpuSegment

    assert isinstance(old, GpuSegment)
    old.copy_to(job, new := make_segment())
    new.seal(table)


async def fill_resident(
    job: Job, layout: Layout, make_segment: Callable[[], Segment], with_peers: Fill | None
) -> bytes:
    """Fill and seal a segment, and return its table. The caller made room, and closes it."""
    await job.run(watch_gpus, job, layout.plan.blocks)
    segment = await job.run(make_segment)
    destination = await job.run(SegmentDestination, segment, layout)
    make_table = cache(partial(table_of, layout))
    if destination.announces:
        segment.early_table = make_table
    try:
        if with_peers and not segment.arrived:
            await with_peers(job, destination)
        else:
            await execute(job, await job.run(destination.left_of, job, layout.plan), destination)
        job.meter.hold_host_figure()
    finally:
        await job.run(destination.mapping.clear)
    table = await job.run(make_table)
    await job.run(segment.seal, table)
    return table


class SegmentDestination(Destination):
    has_memory = True

    def __init__(self, segment: Segment, layout: Layout) -> None:
        self.mapping = [segment.writable()]
        """Clear it before sealing."""
        self._segment, self.prefault = segment, segment.prefault
        self.announces = segment.gpu is None and is_final_on_arrival(layout.plan)
        self._padded = {
            it.start + it.nbytes: it.start + align(it.nbytes, _ALIGNMENT)
            for it in layout.plan.blocks
            if it.nbytes
        }

    def left_of(self, job: Job, plan: Plan) -> Plan:
        """Leave out what an earlier attempt announced, which readers would use as scratch."""
        if not self.announces:
            return plan
        left, arrived = [], self._segment.arrived
        for block in cut_slabs(plan).blocks:
            if not (block.nbytes and covers(arrived, block.start, block.start + block.nbytes)):
                left.append(block)
                continue
            job.meter.total_bytes += block.stored_bytes
            job.meter.total_tensors += len(block.slots)
            job.meter.completed.add(block.stored_bytes)
            job.meter.tensors.add(len(block.slots))
        return replace(plan, blocks=left)

    def memory_for(self, block: Block) -> Memory:
        return self.mapping[0][block.start : block.start + block.nbytes]

    def receive(self, block: Block, memory: list[Memory], release: Release) -> None:
        self.announce(range(block.start, block.start + block.nbytes))

    def announce(self, span: range) -> None:
        """Tell the clients that have attached early that these bytes are final."""
        if self.announces and span:
            stop = self._padded.get(span.stop, span.stop)
            self._segment.arrived = with_range(self._segment.arrived, span.start, stop)
