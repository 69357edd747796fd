"""Loading straight into a module."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Unpack

from torch import nn

from streamer.errors import OptionError, quote, quote_all
from streamer.formats.index import Index
from streamer.loading import pipeline
from streamer.loading.delivery import Consumer
from streamer.loading.options import LoadOptions, Options, parse_options
from streamer.planning.selection import Target
from streamer.runtime.bridge import run_blocking
from streamer.runtime.keywords import shows_keywords
from streamer.spec import parse_patterns
from streamer.urls import SourceArgument, parse_source

from .filling import ModuleWriter
from .hooks import run_post_hooks, with_loading_code
from .matching import Matcher, Rename, Report
from .state import DeviceMap, paths_on_meta, place, state_of


@shows_keywords(LoadOptions)
def load_into(
    module: nn.Module,
    source: SourceArgument,
    *,
    strict: bool = True,
    optional: Iterable[str] | None = None,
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
        optional: glob patterns for the names that `strict` lets be missing or unexpected.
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
    excused = parse_patterns("optional", optional) or ()
    move = options.get("device") is not None
    with pipeline.preparing(asked):
        if not isinstance(device_map, Mapping | None):
            raise OptionError(
                f"device_map must map module names to devices, not be {quote(device_map)}; "
                "accelerate.infer_auto_device_map(module) makes one"
            )
        weights, extra_state = state_of(module)
        place(module, weights, device_map or {}, asked.device, move)
    writer = ModuleWriter(weights, extra_state, asked)
    listed = report = Report([], [])
    hooked = with_loading_code(module)
    matcher = Matcher(module, weights, extra_state, hooked, rename, strict, excused, asked)

    def choose(index: Index, _: Options) -> list[Target]:
        nonlocal report, listed
        found, listed, report = matcher.match(index)
        return writer.plan(index.files[0].name, found)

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
    run_post_hooks(hooked, listed)
    return report
