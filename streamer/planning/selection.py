"""Which tensors a load wants, and as what."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from streamer.devices import Device
from streamer.dtypes import DType, after_cast
from streamer.errors import FormatError, OptionError, quote, quote_all
from streamer.formats.columns import Columns, column
from streamer.formats.index import Index, TensorEntry, named
from streamer.formats.pieces import narrow
from streamer.globs import first_matcher, glob_matcher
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
    """The entries that `include` and `exclude` leave. Refuses if an unreadable tensor is left."""
    entries, unreadable = index.entries, list(index.unreadable)
    if spec.include is not None:
        wanted = glob_matcher(spec.include)
        entries = named(entries, wanted)
        unreadable = list(filter(wanted, unreadable))
        if index.entries and not (entries or unreadable):
            raise OptionError(
                f"include=[{quote_all(list(spec.include))}] matches no tensor of "
                f"{index.files[0].name}, which has "
                f"{quote_all([entry.name for entry in index.entries], 3)}; check the patterns"
            )
    if spec.exclude:
        unwanted = glob_matcher(spec.exclude)
        entries = named(entries, lambda name: not unwanted(name))
        unreadable = [name for name in unreadable if not unwanted(name)]
    if unreadable:
        raise FormatError(
            f"{index.unreadable[unreadable[0]]}, or load without {quote_all(unreadable)} by "
            "passing exclude="
        )
    return entries


def targets_for(index: Index, spec: LoadSpec, device: Device) -> Columns[Target]:
    entries = select(index, spec)
    dtypes = column(entries, "dtype")
    if spec.dtype is not None:
        dtypes = [after_cast(dtype, spec.dtype) for dtype in dtypes]
    return Columns(Target, entries, dtypes, [device] * len(entries), [None] * len(entries))


def sharded(index: Index, spec: LoadSpec, warn: Callable[[str], object]) -> Index:
    """The index, with this rank's piece in place of each tensor that `shard` cuts."""
    shard = spec.shard
    if shard is None or not shard.dims:
        return index
    first_rule, dims = first_matcher(list(shard.dims)), list(shard.dims.values())
    names = list(column(index.entries, "name"))
    if names and not any(map(glob_matcher(list(shard.dims)), names)):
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
        if (rule := first_rule(entry.name)) is None or (dim := dims[rule]) is None:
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
