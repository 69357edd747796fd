"""Rewriting a checkpoint in one pass, without ever holding it."""

import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..bridge import run_blocking
from ..devices import HOST
from ..devices.host import host_bytes
from ..dtypes import after_cast
from ..errors import BudgetError, StreamerWarning, quote, quote_all
from ..index import Check, Entry, Index
from ..job import open_job
from ..options import Options
from ..resolve import resolve
from ..selection import select
from ..sources.base import Source
from .feed import Feed
from .records import Chunk, Member, Record, chunk_limit, extent, row_major
from .request import Request
from .saving import write
from .tensors import chunks_of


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
        feed = Feed(job, limit)
        records: list[Record] = []
        apart: list[Entry] = []
        fed_to: dict[Source, int] = {}
        reordering = threading.Lock()
        for run, members in _runs(select(index, options), request.keeps_views):
            dtype = after_cast(run.dtype, options.dtype)
            chunks: Callable[[], Iterator[Chunk]]
            if run.view is not None:
                chunks = partial(_reorder, run, dtype, limit, reordering)
                apart.append(run)
            elif run.offset < fed_to.get(run.source, 0):
                chunks = partial(_read_again, run, dtype, limit)
                apart.append(run)
            else:
                chunks = feed.book(run, dtype)
                fed_to[run.source] = run.offset + run.nbytes
            records.append(Record(members, dtype, math.prod(run.shape) * dtype.itemsize, chunks))
        checks = _covering(index.checks, apart)
        request = _with_metadata(request, index)
        if index.encrypted and request.key is None:
            _warn(f"{index.files[0].name} is encrypted, and {request.path} will not be")
        files = await write(job, request, records, supply=partial(feed.run, checks))
    return Converted(
        format=request.format,
        files=files,
        tensors=sum(len(record.members) for record in records),
        bytes=sum(record.nbytes for record in records),
        verified=bool(checks) and not index.unchecked,
    )


def _runs(entries: Sequence[Entry], keeps_views: bool) -> list[tuple[Entry, list[Member]]]:
    """What each record is read from, in file order, and the tensors that it makes."""
    groups: defaultdict[object, list[Entry]] = defaultdict(list)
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


def _trimmed(entry: Entry) -> Entry:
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


def _read_again(run: Entry, dtype: torch.dtype, limit: int) -> Iterator[Chunk]:
    """Bytes that an earlier record holds too, as for a tied tensor."""
    if run.nbytes:
        with run.source.reader(run.offset, run.nbytes) as reader:
            for start in range(0, run.nbytes, limit):
                memory = HOST.allocate(min(limit, run.nbytes - start))
                reader.fill([host_bytes(memory)])
                yield Chunk(host_bytes(memory.view(run.dtype).to(dtype)))


def _reorder(run: Entry, dtype: torch.dtype, limit: int, turn: threading.Lock) -> Iterator[Chunk]:
    """A strided view's first row may end at its last byte, so it is held whole: one at a time."""
    assert run.view is not None
    with turn:
        if run.nbytes > limit and run.nbytes > (available := HOST.available()):
            raise BudgetError(
                f"{run.source.name}: reordering the strided tensor {quote(run.name)} takes "
                f"{run.nbytes} bytes, and {available} are available; free memory, or convert to .pt"
            )
        memory = HOST.allocate(run.nbytes)
        with run.source.reader(run.offset, run.nbytes) as reader:
            reader.fill([host_bytes(memory)])
        values = memory.view(run.dtype).as_strided(run.shape, run.view.stride)
        yield from chunks_of(values, limit, dtype)


def _covering(checks: Sequence[Check], apart: Sequence[Entry]) -> list[Check]:
    """The pipeline runs the checks of what it reads itself. Have it run those of the rest too."""
    spans: dict[Source, tuple[int, int]] = {}
    for run in apart:
        start, stop = spans.get(run.source, (run.offset, 0))
        spans[run.source] = start, max(stop, run.offset + run.nbytes)

    def touched(check: Check) -> bool:
        start, stop = spans.get(check.source, (0, 0))
        return check.start < stop and start < check.stop

    return [check._replace(always=True) if touched(check) else check for check in checks]


def _with_metadata(request: Request, index: Index) -> Request:
    if request.format == "safetensors":
        return replace(request, metadata=index.metadata)
    if lost := [key for key in index.metadata if key != "format"]:
        _warn(f"{request.format} keeps no metadata, so {request.path} will lack {quote_all(lost)}")
    return request


def _warn(message: str) -> None:
    warnings.warn(message, StreamerWarning, stacklevel=1)
