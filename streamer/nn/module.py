"""Loading straight into a module."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack

from torch import nn

from streamer.errors import FormatError, OptionError, quote_all
from streamer.formats.index import Index
from streamer.loading import pipeline
from streamer.loading.delivery import Consumer, chosen_by_options
from streamer.loading.options import LoadOptions, Options, parse_options
from streamer.planning.selection import Target
from streamer.runtime.bridge import run_blocking
from streamer.runtime.keywords import shows_keywords
from streamer.urls import SourceArgument, parse_source

from .filling import Filler
from .holders import Holder, contents_of, loose_meta_tensors
from .matching import Rename, Report, compare, renamed
from .placement import DeviceMap, place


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
    with pipeline.preparing(asked):
        contents = contents_of(module)
        _require_no_unsaved_meta(module, contents.holders)
        move = options.get("device") is not None
        devices = place(module, contents.holders, device_map, asked.device, move=move)
    filler = Filler(contents, devices, asked)
    report = Report([], [])

    def choose(index: Index, _: Options) -> list[Target]:
        nonlocal report
        file, named = index.files[0].name, renamed(chosen_by_options(index, asked), rename)
        report = compare(file, named, contents, asked, strict=strict)
        _require_no_missing_meta(file, contents.holders, set(report.missing_keys))
        return filler.plan(file, named)

    adopting = all(parameter.is_meta for parameter in module.parameters())
    running = replace(asked, transform=filler.transform if asked.transform else None)
    if contents.extra_state:  # A daemon would cast the extra state as well.
        running = replace(running, spec=replace(asked.spec, dtype=None))
    if len(used := set(devices.values())) == 1 and (adopting or not move):
        # Where a daemon should hold it, or may have it already.
        running = replace(running, device=used.pop(), holds_on_gpu=adopting and asked.holds_on_gpu)
    if any(holder.distributed for holder in contents.holders):
        running = replace(running, holds_on_gpu=False)
    try:
        # What arrives for a tensor that exists is a second copy until it has been put in.
        run_blocking(pipeline.run(sources, running, Consumer(filler.deliver, choose, not adopting)))
        filler.finish()
    finally:
        filler.discard()
    if left := [holder.paths[0] for holder in contents.holders if holder.tensor.is_meta]:
        raise OptionError(
            f"{quote_all(left)} are still on meta; call load_into outside init_empty_weights(), "
            "with a transform that returns real tensors"
        )
    return report


def _require_no_unsaved_meta(module: nn.Module, holders: Sequence[Holder]) -> None:
    unsaved = [holder.paths[0] for holder in holders if holder.tensor.is_meta and not holder.names]
    if left := [*unsaved, *loose_meta_tensors(module)]:
        raise OptionError(
            f"{quote_all(left)} would be left on meta, since checkpoints hold no non-persistent "
            "buffers or plain attributes; create those with device='cpu', build the module under "
            "accelerate.init_empty_weights() in place of torch.device('meta'), or use "
            "streamer.from_pretrained"
        )


def _require_no_missing_meta(file: str, holders: Sequence[Holder], missing: set[str]) -> None:
    if left := [h.names[0] for h in holders if h.tensor.is_meta and h.names[0] in missing]:
        raise FormatError(
            f"{file} lacks {quote_all(left)}, which would be left on meta; give those real values "
            "before the load, or load into a submodule that the checkpoint covers"
        )
