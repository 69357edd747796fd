"""Pure: how many readers and buffers a load gets, and how large its requests are."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from operator import is_not

from streamer.config import Config
from streamer.formats.columns import column
from streamer.formats.index import Checksum
from streamer.sources.base import Source
from streamer.units import PAGE, KiB, MiB, align, power_of_two_above, power_of_two_below

from .blocks import Block
from .reads import RangeRead, stays_on_gpu

_LOCAL_READERS = 16  # Cold disks and NFS need a deep queue.
_REMOTE_READERS = 32
_FEWEST_BUFFERS = 16
_FEW_ROUNDS = 4
_TINY_BYTES = 32 * KiB
_MOST_REMOTE_READERS = 128  # 100 Gb/s, at what S3 gives one connection.


@dataclass(frozen=True, kw_only=True)
class Sizing:
    readers: int
    most_readers: int
    read_bytes: int
    chunk_bytes: int
    read_ahead: int
    buffers: int = 0
    """Zero if nothing is staged."""
    buffer_bytes: int = 0


def size_for(
    blocks: Collection[Block], checks: Sequence[Checksum], config: Config, cores: int
) -> Sizing:
    sources = {block.source for block in blocks} | {c.source for c in checks}
    remote = any(source.remote for source in sources)
    readers = config.readers or (
        _REMOTE_READERS if remote else _local_readers(blocks, sources, cores)
    )
    most = config.readers or (_MOST_REMOTE_READERS if remote else readers)
    # A small model is spread over all the readers too.
    per_reader = sum(block.nbytes for block in blocks) // readers
    read_bytes = _whole_pages(min(config.chunk_bytes, max(per_reader, 2 * MiB)))
    if remote and read_bytes < per_reader <= _FEW_ROUNDS * read_bytes:
        # Make whole rounds of equal reads, so that the last round leaves no connection idle.
        read_bytes = align(math.ceil(per_reader / math.ceil(per_reader / read_bytes)), PAGE)
    unstaged = Sizing(
        readers=readers,
        most_readers=most,
        read_bytes=read_bytes,
        chunk_bytes=_whole_pages(min(read_bytes, config.staging_bytes // 4)),
        read_ahead=most_read_ahead(config),
    )
    if not any(map(_needs_staging, blocks)):
        return unstaged
    # On the host, the pool and the read-ahead come out of the same memory and the same budget.
    on_host = all(block.device.is_host for block in blocks)
    pool_bytes = max(config.staging_bytes // 4, PAGE) if on_host else config.staging_bytes
    # For a GPU, a reader of memory has a second buffer to fill while its first is being copied.
    # Any other read takes far longer than its copy, so one large buffer serves it better.
    has_two = not on_host and any(source.cached for source in sources)
    fewest = max(most, _FEWEST_BUFFERS, 2 * readers if has_two else 0)
    wanted = min(max(pool_bytes // fewest, min(MiB, pool_bytes // 4)), config.chunk_bytes)
    # Powers of two, so that pinned memory can be cut anew for the next load with none left over.
    buffer_bytes = _whole_pages(wanted if on_host else power_of_two_below(wanted))
    # A direct read rounds both its ends to a page.
    direct = any(source.cached is False for source in sources)
    # Use no more readers than buffers, or readers that wait for their checksum's turn could hold
    # them all and deadlock.
    buffers = pool_bytes // buffer_bytes
    return replace(
        unstaged,
        readers=min(readers, buffers),
        most_readers=min(most, buffers),
        chunk_bytes=_whole_pages(buffer_bytes - (2 * PAGE if direct else 0)),
        buffers=buffers,
        buffer_bytes=buffer_bytes,
    )


def fitted(sizing: Sizing, reads: Sequence[RangeRead]) -> Sizing:
    """With no more or larger buffers than these reads need, so that a small load pins little."""
    chunks = [
        chunk
        for read in reads
        for chunk in read.chunks
        if chunk.staged and not stays_on_gpu(read.source, chunk)
    ]
    if not chunks:
        return replace(sizing, buffers=0)
    longest = max([chunk.places[-1] + chunk.ops[-1].nbytes for chunk in chunks]) + 2 * PAGE
    return replace(
        sizing,
        buffers=min(sizing.buffers, len(chunks)),
        buffer_bytes=min(sizing.buffer_bytes, power_of_two_above(longest)),
    )


def most_read_ahead(config: Config) -> int:
    return config.staging_bytes // 2


def _needs_staging(block: Block) -> bool:
    return not block.device.is_host or any(
        map(is_not, column(block.slots, "entry.dtype"), column(block.slots, "dtype"))
    )


def _local_readers(blocks: Collection[Block], sources: set[Source], cores: int) -> int:
    if not all(source.cached for source in sources):
        return _LOCAL_READERS
    # Copying from the page cache waits for nothing, so a deep queue only gets in the way.
    # Making a tiny tensor takes longer than copying it, so the thread that does so needs a core.
    tiny = sum(b.nbytes for b in blocks) < _TINY_BYTES * sum(len(b.slots) for b in blocks)
    # A second reader on a core would only wait for the GIL, unless page faults take most of the
    # time. Pinned buffers take none.
    on_host = any(block.device.is_host for block in blocks)
    per_core = 2 if on_host and not any(source.computed for source in sources) else 1
    return min(_LOCAL_READERS, max(1, cores - 1) if tiny else per_core * cores)


def _whole_pages(nbytes: int) -> int:
    return max(PAGE, nbytes - nbytes % PAGE)
