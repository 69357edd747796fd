"""Loading straight into a module."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, Unpack

from torch import nn

from streamer.dtypes import from_torch
from streamer.errors import FormatError, OptionError, quote, quote_all
from streamer.formats.index import Index
from streamer.loading import pipeline
from streamer.loading.delivery import Consumer, chosen_by_options
from streamer.loading.options import LoadOptions, Options, parse_options
from streamer.planning.selection import Target
from streamer.runtime.bridge import run_blocking
from streamer.runtime.keywords import shows_keywords
from streamer.urls import SourceArgument, parse_source

from .filling import ModuleWriter, converts
from .state import DeviceMap, Weight, paths_on_meta, place, state_of

Rename = Mapping[str, str | None] | Callable[[str], str | None]


class Report(NamedTuple):
    """As from `load_state_dict`."""

    missing_keys: list[str]
    """What the module has and the checkpoint lacks."""
    unexpected_keys: list[str]
    """What the checkpoint has and the module lacks, by the checkpoint's names."""


@shows_keywords(LoadOptions)
def load_into(
    module: nn.Module,
    source: SourceArgument,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    device_map: DeviceMap | None = None,
    **options: Unpack[LoadOptions],
) -> Report:
    """Load a checkpoint into a module, without ever holding a second copy of it.

    Tensors on `meta` adopt what is loaded, and the others are filled in place. Tied weights stay
    tied. The module keeps its dtypes and devices unless `dtype`, `device` or `device_map` is given.
    Names and shapes are checked before any transfer. If a transfer fails, what was on `meta` still
    is, but what was being filled in place holds a mix of old and new values.

    Args:
        strict: refuse missing and unexpected tensors, rather than return their names.
        rename: a dict or function from the checkpoint's names to the module's. `None` drops one.
        device_map: devices by the names of submodules or tensors. The longest match wins.
        options: as for `load`. `transform` is given the module's names.

    Example:
        >>> with torch.device("meta"):
        ...     model = MyModel()
        >>> streamer.load_into(model, "s3://models/mine/", device="cuda")
    """
    if not isinstance(module, nn.Module):
        raise OptionError(f"load_into takes a torch.nn.Module first, not {type(module).__name__}")
    if not (isinstance(rename, Mapping | None) or callable(rename)):
        raise OptionError(f"rename must be a dict or a function, not {type(rename).__name__}")
    sources, asked = parse_source(source), parse_options(options)
    move = options.get("device") is not None
    with pipeline.preparing(asked):
        if not isinstance(device_map, Mapping | None):
            raise OptionError(
                f"device_map must map module names to devices, not be {quote(device_map)}; "
                "accelerate.infer_auto_device_map(module) makes one"
            )
        weights, extra_state = state_of(module)
        place(module, weights, device_map or {}, asked.device, move)
    writer, report = ModuleWriter(weights, extra_state, asked), Report([], [])

    def choose(index: Index, _: Options) -> list[Target]:
        nonlocal report
        file, named = index.files[0].name, _renamed(chosen_by_options(index, asked), rename)
        report = _compare(file, named, weights, list(extra_state), asked, strict)
        return writer.plan(file, named)

    on_meta = all(parameter.is_meta for parameter in module.parameters())
    running = replace(asked, transform=writer.transform if asked.transform else None)
    if extra_state:  # A daemon would cast the extra state as well.
        running = replace(running, spec=replace(asked.spec, dtype=None))
    if len(used := {weight.device for weight in weights}) == 1 and (on_meta or not move):
        # Have a daemon hold the model on that device, or use the copy that it has there.
        running = replace(running, device=used.pop(), holds_on_gpu=on_meta and asked.holds_on_gpu)
    if any(weight.shard for weight in weights):
        running = replace(running, holds_on_gpu=False)
    # Bound the read-ahead, unless on meta: what arrives is a second copy until it is put in.
    consumer = Consumer(writer.deliver, choose, streaming=not on_meta)
    with closing(writer):
        run_blocking(pipeline.run(sources, running, consumer))
        writer.finish()
    if left := paths_on_meta(weights):
        raise OptionError(
            f"{quote_all(left)} are still on meta; call load_into outside init_empty_weights(), "
            "with a transform that returns real tensors"
        )
    return report


def _renamed(targets: Sequence[Target], rename: Rename | None) -> dict[str, Target]:
    """The targets, by the module's names for them."""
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


def _compare(
    file: str,
    named: Mapping[str, Target],
    weights: Sequence[Weight],
    extra_state: Sequence[str],
    options: Options,
    strict: bool,
) -> Report:
    """Raise for every difference that the load cannot go on with, all in one message."""
    missing = [name for name in extra_state if name not in named]
    expected = set(extra_state)
    misshapen, mistyped = [], []
    for weight in weights:
        expected.update(weight.names)
        present = [name for name in weight.names if name in named]
        if not present:
            missing += weight.names
        for name in present:
            entry, tensor = named[name].entry, weight.whole
            if entry.shape != tuple(tensor.shape):
                misshapen.append(f"{name} is {list(entry.shape)}, not {list(tensor.shape)}")
            elif options.transform is None and not converts(entry.dtype, tensor.dtype):
                held = from_torch(tensor.dtype)
                mistyped.append(f"{name} is {entry.dtype.name}, not {held.name}")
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
    on_meta = [weight.names for weight in weights if weight.tensor.is_meta]
    if left := [names[0] for names in on_meta if named.keys().isdisjoint(names)]:
        raise FormatError(
            f"{file} lacks {quote_all(left)}, which would be left on meta; give those real values "
            "before the load, or load into a submodule that the checkpoint covers"
        )
    return Report(missing, unexpected)
