"""Rewriting a checkpoint in one pass, without ever holding it."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from streamer.dtypes import after_cast
from streamer.errors import StreamerWarning, quote_all
from streamer.formats.index import Index, TensorEntry
from streamer.formats.pieces import trimmed
from streamer.planning.selection import select
from streamer.runtime.job import Job
from streamer.spec import LoadSpec

from .records import Member, Record, chunk_limit
from .request import Request
from .saving import write
from .supply import Supply


@dataclass(frozen=True, kw_only=True)
class Converted:
    format: str
    files: list[str]
    tensors: int
    bytes: int
    verified: bool


async def rewrite(job: Job, index: Index, spec: LoadSpec, request: Request) -> Converted:
    supply = Supply(job, index.checks, chunk_limit(request.config))
    records: list[Record] = []
    for run, members in _runs(select(index, spec), request.keeps_views):
        dtype = after_cast(run.dtype, spec.dtype)
        nbytes = math.prod(run.shape) * dtype.itemsize
        records.append(Record(members, dtype, nbytes, supply.book(run, dtype)))
    request = _with_metadata(request, index)
    if index.encrypted and request.key is None:
        _warn(f"{index.files[0].name} is encrypted, and {request.path} will not be")
    files = await write(job, request, records, supply=supply.run)
    return Converted(
        format=request.format,
        files=files,
        tensors=sum(len(record.members) for record in records),
        bytes=sum(record.nbytes for record in records),
        verified=index.verified,
    )


def _runs(
    entries: Sequence[TensorEntry], keeps_views: bool
) -> list[tuple[TensorEntry, list[Member]]]:
    """What each record is read from, in file order, and the tensors that it makes."""
    groups: defaultdict[object, list[TensorEntry]] = defaultdict(list)
    for entry in entries:
        shareable = keeps_views and 0 not in entry.shape
        storage = (entry.source, entry.offset, entry.nbytes, entry.dtype)
        groups[storage if shareable else entry.name].append(entry)
    runs = []
    for first, *others in groups.values():
        if others:
            run, members = first, [Member(e.name, e.shape, e.view) for e in (first, *others)]
        else:
            run = trimmed(first)
            members = [Member(run.name, run.shape, run.view if keeps_views else None)]
        if keeps_views:
            run = run._replace(shape=(run.nbytes // run.dtype.itemsize,), view=None)
        runs.append((run, members))
    rank = {source: n for n, source in enumerate(dict.fromkeys(e.source for e in entries))}
    return sorted(runs, key=lambda run: (rank[run[0].source], run[0].offset, run[0].nbytes))


def _with_metadata(request: Request, index: Index) -> Request:
    if request.format == "safetensors":
        return replace(request, metadata=index.metadata)
    if lost := [key for key in index.metadata if key != "format"]:
        _warn(f"{request.format} keeps no metadata, so {request.path} will lack {quote_all(lost)}")
    return request


def _warn(message: str) -> None:
    warnings.warn(message, StreamerWarning, stacklevel=1)
