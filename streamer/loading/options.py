"""The options that every kind of load shares, checked once at the entry point."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from streamer.config import Config, parse_config
from streamer.devices import Device, DeviceArgument, open_device
from streamer.devices.caller import Caller, Transform
from streamer.distributed.group import Group, open_group
from streamer.errors import OptionError, require_type
from streamer.protocol.client import BlockingClient, DaemonClient
from streamer.runtime.keywords import require_known
from streamer.runtime.progress import Progress, parse_progress
from streamer.spec import LoadSpec, Shard, parse_spec

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class LoadOptions(TypedDict, total=False):
    """`streamer.load` says what each means."""

    device: DeviceArgument | None
    dtype: torch.dtype | str | None
    variant: str | None
    version: int | None
    include: Iterable[str] | None
    exclude: Iterable[str] | None
    transform: Transform | None
    verify: bool
    key: str | bytes | None
    mmap: bool
    shard: Shard | None
    group: "ProcessGroup | None"
    via: BlockingClient | DaemonClient | None
    progress: Progress
    config: Config | None


@dataclass(frozen=True, kw_only=True)
class Options:
    spec: LoadSpec
    device: Device
    transform: Transform | None
    mmap: bool
    group: Group | None
    via: DaemonClient | None
    progress: Progress
    config: Config
    caller: Caller
    holds_on_gpu: bool
    """Whether the daemon of `via` may put the whole model on `device` for this load."""


def parse_options(given: LoadOptions) -> Options:
    """Call this on the caller's thread, whose current CUDA device and stream the load adopts."""
    require_known(LoadOptions, given)
    values: dict[str, Any] = dict(given)
    spec = parse_spec(**{it.name: values[it.name] for it in fields(LoadSpec) if it.name in given})
    transform, mmap, via, group = map(values.get, ("transform", "mmap", "via", "group"))
    require_type(transform, Callable, "transform must be a function")
    if inspect.iscoroutinefunction(transform):
        raise OptionError("transform must be a plain function, since it is not awaited")
    require_type(mmap, int, "mmap must be True or False")
    require_type(via, (BlockingClient, DaemonClient), "via must be a streamer.Client")
    device = open_device("cpu" if given.get("device") is None else values["device"])
    if mmap and not device.is_host:
        raise OptionError(f"mmap=True gives CPU tensors, so it cannot load to {device.name}")
    if group is not None and (via is not None or mmap):
        raise OptionError(
            "group= shares out the reading, but with via= or mmap=True the ranks of a node share "
            "one copy already; leave one of them out"
        )
    return Options(
        spec=spec,
        device=device,
        transform=transform,
        mmap=bool(mmap),
        group=None if group is None else open_group(group, device),
        via=via._async if isinstance(via, BlockingClient) else via,
        progress=parse_progress(given.get("progress")),
        config=parse_config(given.get("config")),
        caller=Caller(device),
        holds_on_gpu=not (spec.shard and spec.shard.dims),
    )
