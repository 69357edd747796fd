"""Rewriting a checkpoint in one pass, without ever holding it."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from streamer.dtypes import after_cast
from streamer.errors import StreamerWarning, quote_all
from streamer.formats.index import Index, TensorEntry
from streamer.loading.options import Options
from streamer.planning.selection import select
from streamer.resolve.resolver import resolve
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job

from .records import Member, Record, chunk_limit, extent, row_major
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


def convert(sources: Sequence[str], options: Options, request: Request) -> Converted:
    return run_blocking(_convert(sources, options, request))


async def _convert(sources: Sequence[str], options: Options, request: Request) -> Converted:
    async with open_job(request.config) as job:
        index = await resolve(job, sources, options)
        limit = chunk_limit(request.config)
        supply = Supply(job, index.checks, limit)
        records: list[Record] = []
        for run, members in _runs(select(index, options), request.keeps_views):
            dtype = after_cast(run.dtype, options.dtype)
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
        verified=bool(index.checks) and not index.unchecked,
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
            run = _trimmed(first)
            members = [Member(run.name, run.shape, run.view if keeps_views else None)]
        if keeps_views:
            run = run._replace(shape=(run.nbytes // run.dtype.itemsize,), view=None)
        runs.append((run, members))
    rank = {source: n for n, source in enumerate(dict.fromkeys(e.source for e in entries))}
    return sorted(runs, key=lambda run: (rank[run[0].source], run[0].offset, run[0].nbytes))


def _trimmed(entry: TensorEntry) -> TensorEntry:
    """Only the bytes that the tensor reaches, and a view only if they are out of order."""
    if entry.view is None:
        return entry
    start, stride = entry.view
    steps = zip(entry.shape, stride, row_major(entry.shape), strict=True)
    ordered = 0 in entry.shape or all(size == 1 or step == usual for size, step, usual in steps)
    return entry._replace(
        offset=entry.offset + (0 if 0 in entry.shape else start * entry.dtype.itemsize),
        nbytes=extent(entry.shape, stride) * entry.dtype.itemsize,
        view=None if ordered else entry.view._replace(offset=0),
    )


def _with_metadata(request: Request, index: Index) -> Request:
    if request.format == "safetensors":
        return replace(request, metadata=index.metadata)
    if lost := [key for key in index.metadata if key != "format"]:
        _warn(f"{request.format} keeps no metadata, so {request.path} will lack {quote_all(lost)}")
    return request


def _warn(message: str) -> None:
    warnings.warn(message, StreamerWarning, stacklevel=1)
