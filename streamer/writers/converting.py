"""Rewriting a checkpoint in one pass, without ever holding it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from streamer.dtypes import after_cast
from streamer.errors import quote_all
from streamer.formats.index import Index, TensorEntry
from streamer.formats.pieces import trimmed
from streamer.planning.selection import select
from streamer.runtime.job import Job
from streamer.spec import LoadSpec

from .base import OutputStorage, OutputTensor
from .options import SaveOptions
from .reader import CheckpointReader
from .saving import write


async def rewrite(
    job: Job, index: Index, spec: LoadSpec, options: SaveOptions
) -> tuple[list[str], list[OutputStorage]]:
    """Returns the paths of the new files, and what they hold."""
    reader, storages = CheckpointReader(job, index.checks, options.chunk_bytes), []
    for entry, tensors in _by_storage(select(index, spec), options.keeps_views):
        dtype = after_cast(entry.dtype, spec.dtype)
        nbytes = math.prod(entry.shape) * dtype.itemsize
        storages.append(OutputStorage(tensors, dtype, nbytes, reader.add(entry, dtype)))
    format, path = options.format, options.path
    if format == "safetensors":
        options = replace(options, metadata=index.metadata)
    elif lost := [key for key in index.metadata if key != "format"]:
        job.warn(f"{format} keeps no metadata, so {path} will lack {quote_all(lost)}")
    if index.encrypted and options.key is None:
        job.warn(f"{index.files[0].name} is encrypted, and {path} will not be")
    return await write(job, options, storages, read=reader.run), storages


def _by_storage(
    entries: Sequence[TensorEntry], keeps_views: bool
) -> list[tuple[TensorEntry, list[OutputTensor]]]:
    """For each storage to write, in file order: what to read, and the tensors that use it."""
    groups: defaultdict[object, list[TensorEntry]] = defaultdict(list)
    for entry in entries:
        storage = (entry.source, entry.offset, entry.nbytes, entry.dtype, entry.pieces)
        groups[storage if keeps_views and 0 not in entry.shape else entry.name].append(entry)
    found = []
    for group in groups.values():
        if len(group) == 1:
            group[0] = trimmed(group[0])
        read = group[0]
        if keeps_views and not read.pieces:
            read = read._replace(shape=(read.nbytes // read.dtype.itemsize,), view=None)
        tensors = [OutputTensor(e.name, e.shape, e.view if keeps_views else None) for e in group]
        found.append((read, tensors))
    order = {source: n for n, source in enumerate(dict.fromkeys(e.source for e in entries))}
    return sorted(found, key=lambda it: (order[it[0].source], it[0].offset, it[0].nbytes))
