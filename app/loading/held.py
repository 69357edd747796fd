"""Reading a model that this daemon holds: as the base of a delta, or for its digest."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter

from streamer.config import Config
from streamer.errors import StreamerError
from streamer.formats.index import Index, TensorEntry
from streamer.formats.safetensors import checksums
from streamer.protocol.table import decode_table
from streamer.runtime.job import Job, open_job
from streamer.sources.base import Source
from streamer.sources.local import FileSource
from streamer.units import MiB

from ..store.budget import Allocation
from ..store.model import Model, ModelInfo
from ..store.registry import Registry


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


async def note_digest(
    registry: Registry, config: Config, model: Model, names: Sequence[str]
) -> None:
    """A weak version does not prove that a source is unchanged, so a rollback checks this."""
    with suppress(StreamerError, OSError):
        async with open_job(config) as job:
            model.digest = await digest_held(job, model.info, model.allocation)
    for name in {*names, *(it.name for it in registry.aliases.of(model))}:
        registry.history.amend(name, model.id, digest=model.digest)
    registry.save()


async def digest_held(job: Job, info: ModelInfo, allocation: Allocation | None) -> str | None:
    index = await index_held(job, info, allocation)
    return await job.run(_digest_of, job, index) if index else None


def _digest_of(job: Job, index: Index) -> str:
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
