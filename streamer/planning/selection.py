"""Which tensors a load wants, and as what."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

import torch

from streamer.devices import Device
from streamer.dtypes import after_cast
from streamer.errors import OptionError, quote, quote_all
from streamer.formats.index import Index, TensorEntry
from streamer.loading.options import Options
from streamer.runtime.collector import collector_paused
from streamer.runtime.records import records
from streamer.spec import chunk

from .pieces import narrow


class Target(NamedTuple):
    entry: TensorEntry
    dtype: torch.dtype
    device: Device
    into: torch.Tensor | None = None
    """Memory to fill in place: contiguous, of this dtype and device, for an entry with no view."""


def select(index: Index, options: Options) -> Sequence[TensorEntry]:
    entries = index.entries
    if options.include is not None:
        wanted = glob_matcher(options.include)
        entries = [entry for entry in entries if wanted.match(entry.name)]
        if index.entries and not entries:
            raise OptionError(
                f"include=[{quote_all(list(options.include))}] matches no tensor of "
                f"{index.files[0].name}, which has "
                f"{quote_all([entry.name for entry in index.entries], 3)}; check the patterns"
            )
    if options.exclude:
        unwanted = glob_matcher(options.exclude)
        entries = [entry for entry in entries if not unwanted.match(entry.name)]
    return entries


def targets_for(index: Index, options: Options) -> list[Target]:
    with collector_paused():
        entries = select(index, options)
        dtypes = [entry.dtype for entry in entries]
        if options.dtype is not None:
            dtypes = [after_cast(dtype, options.dtype) for dtype in dtypes]
        return records(Target, entries, dtypes, repeat(options.device), repeat(None))


def sharded(index: Index, options: Options, warn: Callable[[str], object]) -> Index:
    """The index, with this rank's piece in place of each tensor that `shard` cuts."""
    shard = options.shard
    if shard is None or not shard.dims:
        return index
    rules = [(glob_matcher([glob]), dim) for glob, dim in shard.dims.items()]
    names = [entry.name for entry in index.entries]
    if names and not any(map(glob_matcher(list(shard.dims)).match, names)):
        message = (
            f"the shard's dims, {quote_all(list(shard.dims))}, match no tensor of "
            f"{index.files[0].name}, which has {quote_all(names, 3)}; check the patterns"
        )
        # What the daemon holds has been through include and exclude, which may leave no match.
        if options.via is None or (options.include is None and not options.exclude):
            raise OptionError(message)
        warn(message)
    pieces = {}
    for entry in select(index, options):
        dim = next((dim for glob, dim in rules if glob.match(entry.name)), None)
        if dim is None:
            continue
        if not -len(entry.shape) <= dim < len(entry.shape):
            raise OptionError(
                f"{quote(entry.name)} in {entry.source.name} has the shape {entry.shape}, so no "
                f"dimension {dim} to cut; put {{{quote(entry.name)}: None}} first in the shard's "
                "dims to load it whole"
            )
        box = [range(size) for size in entry.shape]
        box[dim] = chunk(box[dim], shard.rank, shard.world_size)
        pieces[entry.name] = narrow(entry, box)
    return replace(index, entries=[pieces.get(entry.name, entry) for entry in index.entries])


def glob_matcher(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
