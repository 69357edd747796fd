"""Reading a model that this daemon holds: as the base of a delta, or for its digest."""

import os
from functools import partial
from operator import attrgetter

from streamer.formats.index import Index, TensorEntry
from streamer.formats.safetensors import checksums
from streamer.protocol.table import decode_table
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.sources.local import FileSource
from streamer.units import MiB

from ..store.budget import Allocation
from ..store.model import ModelInfo


async def index_held(job: Job, info: ModelInfo, allocation: Allocation | None) -> Index | None:
    """It stays readable until the job ends. `None` if the model is no longer resident."""
    if allocation is None or (segment := allocation.segment) is None:
        return None
    job.add_cleanup(partial(os.close, fd := os.dup(segment.fd)))
    name = f"the resident model {info.id}"

    def index() -> Index:
        source: Source
        if segment.gpu is None:
            source = _Sealed(fd, name)
        else:
            from streamer.sources.resident.gpu import GpuResident

            job.add_cleanup((source := GpuResident(segment.gpu, fd, segment.size, name)).release)
        entries = [
            TensorEntry(tensor, dtype, shape, source, start, nbytes, view)
            for tensor, dtype, shape, start, nbytes, view in decode_table(allocation.table)
        ]
        return Index(entries, [source], "resident", channel_id=info.channel_id, writer=info.writer)

    return await job.run(index)


class _Sealed(FileSource):
    def require_unchanged(self) -> None:
        """Its bytes never change, though its times do when it is unloaded."""


def digest_of(job: Job, index: Index) -> str:
    """The same for the same tensors, wherever they lie. It blocks."""
    hasher, buffer = checksums.hasher(), memoryview(bytearray(MiB))
    for entry in sorted(index.entries, key=attrgetter("name")):
        hasher.update(memoryview(ascii((entry.name, entry.dtype.name, entry.shape)).encode()))
        for start in range(0, entry.nbytes, MiB):
            job.raise_if_cancelled()
            piece = buffer[: entry.nbytes - start]
            with entry.source.reader(entry.offset + start, len(piece)) as reader:
                reader.fill([piece])
            hasher.update(piece)
    return hasher.digest().hex()
