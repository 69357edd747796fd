"""Loading a model into a segment that other processes can map."""

import hashlib
import json
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from streamer.formats.index import Checksum, Index
from streamer.loading.delivery import placed
from streamer.loading.options import Options
from streamer.planning.blocks import Block, lay_out
from streamer.planning.selection import targets_for
from streamer.runtime.collector import collector_paused
from streamer.runtime.job import Job
from streamer.transfer.executor import transfer, watch_cards
from streamer.transfer.fetch import Prefault
from streamer.units import MiB, align

from .segments import GpuSegment, Segment
from .table import encode_table

_ALIGNMENT = 256
_COPY_BYTES = 64 * MiB

HeadStart = Callable[[torch.Tensor, Prefault], Awaitable[Sequence[int] | None]]
"""Fills what it can of a segment from elsewhere, and gives the blocks left. `None` is all."""


@dataclass(frozen=True)
class Layout:
    """A model's blocks, end to end in one segment."""

    blocks: Sequence[Block]
    starts: Sequence[int]
    size: int
    tensor_bytes: int
    tensors: int


def model_id(index: Index, options: Options, device: str) -> str:
    """The same only for the same versions of the same files, loaded the same way."""
    # A file without a version can never be told from its successor, so it matches nothing.
    # Its first bytes count too: nginx's ETag misses a change of equal size within one second.
    files = [
        (file.name, file.version or secrets.token_hex(), hashlib.sha256(file.head).hexdigest())
        for file in index.files
    ]
    include = None if options.include is None else sorted(set(options.include))
    how = (device, str(options.dtype), include, sorted(set(options.exclude)), options.verify)
    digest = hashlib.sha256(json.dumps([files, how]).encode()).digest()
    if options.key is not None:
        # Ids are public, so a slow hash: one must not help to guess a passphrase.
        key = options.key.encode(errors="replace") if isinstance(options.key, str) else options.key
        digest = hashlib.scrypt(key, salt=digest, n=1 << 14, r=8, p=1)
    return digest[:12].hex()


def layout_for(index: Index, options: Options) -> Layout:
    with collector_paused():
        blocks = lay_out(targets_for(index, options), gpu_slabs=True)
        *starts, size = accumulate((align(b.nbytes, _ALIGNMENT) for b in blocks), initial=0)
        return Layout(
            blocks,
            starts,
            size,
            tensor_bytes=sum(n for b in blocks for _, n in {slot[2:] for slot in b.slots}),
            tensors=sum(len(block.slots) for block in blocks),
        )


def table_of(layout: Layout) -> bytes:
    with collector_paused():
        pairs = zip(layout.blocks, layout.starts, strict=True)
        return encode_table(row for pair in pairs for row in placed(*pair))


async def fill_resident(
    job: Job,
    layout: Layout,
    checks: Sequence[Checksum],
    make_segment: Callable[[], Segment],
    head_start: HeadStart | None = None,
) -> bytes:
    """Fill and seal a segment, and return its table. The caller made room, and closes it."""
    mapping: list[torch.Tensor] = []
    due: Sequence[int] = range(len(layout.blocks))

    def open_segment() -> Segment:
        watch_cards(job, layout.blocks)
        segment = make_segment()
        mapping.append(segment.writable())
        return segment

    def supply(number: int, block: Block) -> torch.Tensor:
        start = layout.starts[due[number]]
        return mapping[0][start : start + block.nbytes]

    def finish() -> bytes:
        table = table_of(layout)
        segment.seal(table)
        return table

    try:
        segment = await job.run(open_segment)
        if head_start and (left := await head_start(mapping[0], segment.prefault)) is not None:
            due, checks = left, checks if left else ()
        await transfer(
            job,
            [layout.blocks[number] for number in due],
            lambda *_: None,
            checks=checks,
            supply=supply,
            prefault=segment.prefault,
        )
        job.meter.hold_host_figure()
    finally:
        await job.run(mapping.clear)
    return await job.run(finish)


def copy_to_host(job: Job, old: Segment, table: bytes, make_segment: Callable[[], Segment]) -> None:
    """Blocks. Fill and seal a host segment with a card's, byte for byte, so the table holds."""
    assert isinstance(old, GpuSegment)
    new = make_segment()
    source, destination = old.readable(), new.writable()
    for start in range(0, new.size, _COPY_BYTES):
        job.raise_if_cancelled()
        stop = min(start + _COPY_BYTES, new.size)
        new.prefault(destination.data_ptr() + start, stop - start)
        destination[start:stop].copy_(source[start:stop])
    del destination
    new.seal(table)
