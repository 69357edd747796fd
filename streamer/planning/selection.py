"""Which tensors a load wants, and as what."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

from streamer.devices import Device
from streamer.dtypes import DType, after_cast
from streamer.errors import OptionError, quote, quote_all
from streamer.formats.index import Index, TensorEntry
from streamer.formats.pieces import narrow
from streamer.runtime.collector import collector_paused, named_tuples
from streamer.spec import LoadSpec, chunk

if TYPE_CHECKING:
    import torch


class Target(NamedTuple):
    """A stored tensor, with the dtype and the device that it is to have."""

    entry: TensorEntry
    dtype: DType
    device: Device
    into: "torch.Tensor | None" = None
    """Memory to fill in place: contiguous, of this dtype and device, for an entry with no view."""


def select(index: Index, spec: LoadSpec) -> Sequence[TensorEntry]:
    """The entries that `include` and `exclude` leave."""
    entries = index.entries
    if spec.include is not None:
        wanted = _glob_matcher(spec.include)
        entries = [entry for entry in entries if wanted.match(entry.name)]
        if index.entries and not entries:
            raise OptionError(
                f"include=[{quote_all(list(spec.include))}] matches no tensor of "
                f"{index.files[0].name}, which has "
                f"{quote_all([entry.name for entry in index.entries], 3)}; check the patterns"
            )
    if spec.exclude:
        unwanted = _glob_matcher(spec.exclude)
        entries = [entry for entry in entries if not unwanted.match(entry.name)]
    return entries


def targets_for(index: Index, spec: LoadSpec, device: Device) -> list[Target]:
    with collector_paused():
        entries = select(index, spec)
        dtypes = [entry.dtype for entry in entries]
        if spec.dtype is not None:
            dtypes = [after_cast(dtype, spec.dtype) for dtype in dtypes]
        return named_tuples(Target, entries, dtypes, repeat(device), repeat(None))


def sharded(index: Index, spec: LoadSpec, warn: Callable[[str], object]) -> Index:
    """The index, with this rank's piece in place of each tensor that `shard` cuts."""
    shard = spec.shard
    if shard is None or not shard.dims:
        return index
    rules = [(_glob_matcher([glob]), dim) for glob, dim in shard.dims.items()]
    names = [entry.name for entry in index.entries]
    if names and not any(map(_glob_matcher(list(shard.dims)).match, names)):
        message = (
            f"the shard's dims, {quote_all(list(shard.dims))}, match no tensor of "
            f"{index.files[0].name}, which has {quote_all(names, 3)}; check the patterns"
        )
        # Only warn if a daemon has applied include or exclude, which may have left no match.
        if index.format != "resident" or (spec.include is None and not spec.exclude):
            raise OptionError(message)
        warn(message)
    pieces = {}
    for entry in select(index, spec):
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


def _glob_matcher(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
