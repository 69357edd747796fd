"""Pure: pairing a checkpoint's tensors with a module's, and saying how they differ."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from streamer.devices.tensors import to_torch
from streamer.dtypes import CASTABLE, DType, after_cast, from_torch
from streamer.errors import FormatError, OptionError, quote, quote_all
from streamer.loading.options import Options
from streamer.planning.selection import Target

from .holders import Contents, Holder

Rename = Mapping[str, str | None] | Callable[[str], str | None]

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Report(NamedTuple):
    """As from `load_state_dict`."""

    missing_keys: list[str]
    """What the module has and the checkpoint lacks."""
    unexpected_keys: list[str]
    """What the checkpoint has and the module lacks, by the checkpoint's names."""


def renamed(targets: Sequence[Target], rename: Rename | None) -> dict[str, Target]:
    """By the module's names."""
    named: dict[str, Target] = {}
    for target in targets:
        stored = target.entry.name
        name = rename(stored) if callable(rename) else (rename or {}).get(stored, stored)
        if name is None:
            continue
        if not isinstance(name, str):
            raise OptionError(f"rename gave {quote(name)} for {quote(stored)}; give a name or None")
        if name in named:
            raise OptionError(
                f"rename turns both {quote(named[name].entry.name)} and {quote(stored)} into "
                f"{quote(name)}; map one of them to None"
            )
        named[name] = target
    return named


def compare(
    file: str, named: Mapping[str, Target], contents: Contents, options: Options, *, strict: bool
) -> Report:
    """Raise for every difference that the load cannot go on with, all in one message."""
    missing = [name for name in contents.extra_state if name not in named]
    expected = set(contents.extra_state)
    misshapen, mistyped = [], []
    for holder in contents.holders:
        expected.update(holder.names)
        present = [name for name in holder.names if name in named]
        if not present:
            missing += holder.names
        for name in present:
            entry, tensor = named[name].entry, holder.whole
            if entry.shape != tuple(tensor.shape):
                misshapen.append(f"{name} is {list(entry.shape)}, not {list(tensor.shape)}")
            elif options.transform is None and not converts(entry.dtype, tensor.dtype):
                mistyped.append(
                    f"{name} is {entry.dtype.name}, not {from_torch(tensor.dtype).name}"
                )
    unexpected = [target.entry.name for name, target in named.items() if name not in expected]
    faults = {"misshapen": misshapen, "of a type that cannot be cast": mistyped}
    fix = "build the module from this checkpoint's config"
    if strict and (missing or unexpected):
        faults = {"missing": missing, "unexpected": unexpected} | faults
        fix += ", map names with rename=, or pass strict=False"
    if strict and missing:
        fix += "; if the missing ones should be tied, tie them first, as with model.tie_weights()"
    if found := [f"{len(each)} {kind}: {quote_all(each)}" for kind, each in faults.items() if each]:
        raise FormatError(f"{file} does not fit the module: {'; '.join(found)}; {fix}")
    return Report(missing, unexpected)


def converts(stored: DType, held: torch.dtype) -> bool:
    """Narrow floats and quantised integers mean nothing without their scales, so they never do."""
    if to_torch(stored) in _INTEGERS and held in _INTEGERS:
        return torch.promote_types(to_torch(stored), held) == held
    return stored is from_torch(held) or (stored in CASTABLE and from_torch(held) in CASTABLE)


def arriving_dtype(target: Target, holder: Holder, options: Options) -> DType:
    if converts(target.entry.dtype, holder.tensor.dtype):
        return after_cast(from_torch(holder.tensor.dtype), options.spec.dtype)
    return target.dtype  # Converting it is the transform's job.
