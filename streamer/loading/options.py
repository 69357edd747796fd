"""The arguments that every kind of load shares, checked once at the entry point."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypedDict

import torch

from streamer.api.client import AsyncClient, Client
from streamer.config import Config
from streamer.devices import Device, open_device
from streamer.devices.caller import Caller, Transform
from streamer.distributed.group import Group, open_group
from streamer.dtypes import parse_cast
from streamer.errors import OptionError, quote
from streamer.runtime.progress import Progress
from streamer.spec import Shard


class LoadArguments(TypedDict, total=False):
    device: str | int | torch.device | Device
    dtype: torch.dtype | str | None
    variant: str | None
    include: Iterable[str] | None
    exclude: Iterable[str] | None
    transform: Transform | None
    verify: bool
    key: str | bytes | None
    mmap: bool
    shard: Shard | None
    group: "torch.distributed.ProcessGroup | None"
    via: Client | AsyncClient | None
    progress: Progress
    config: Config | None


@dataclass(frozen=True, kw_only=True)
class Options:
    device: Device
    dtype: torch.dtype | None
    variant: str | None
    include: tuple[str, ...] | None
    exclude: tuple[str, ...]
    transform: Transform | None
    verify: bool
    key: str | bytes | None = field(repr=False)
    mmap: bool
    shard: Shard | None
    group: Group | None
    via: AsyncClient | None
    progress: Progress
    config: Config
    caller: Caller
    holds_on_gpu: bool = True
    """Whether the daemon of `via` may put the whole model on `device` for this load."""


def parse_options(arguments: LoadArguments) -> Options:
    """Call this on the caller's thread, whose current CUDA device and stream the load adopts."""
    if unknown := sorted(arguments.keys() - LoadArguments.__annotations__.keys()):
        known = ", ".join(LoadArguments.__annotations__)
        raise TypeError(f"unexpected keyword argument {quote(unknown[0])}; choose from {known}")
    _require(arguments.get("variant"), str, "variant must be a name such as 'fp16'")
    transform = arguments.get("transform")
    _require(transform, Callable, "transform must be a function")
    for name in ("transform", "progress"):
        if inspect.iscoroutinefunction(arguments.get(name)):
            raise OptionError(f"{name} must be a plain function, since it is not awaited")
    for name in ("verify", "mmap"):
        _require(arguments.get(name), int, f"{name} must be True or False")
    _require(arguments.get("key"), (str, bytes), "key must be a str or bytes")
    _require(arguments.get("progress"), (bool, Callable), "progress must be True or a function")
    _require(arguments.get("config"), Config, "config must be a streamer.Config")
    shard = arguments.get("shard")
    _require(shard, Shard, "shard must be a streamer.Shard")
    via, group = arguments.get("via"), arguments.get("group")
    _require(via, (Client, AsyncClient), "via must be a streamer.Client")
    device = open_device(arguments.get("device", "cpu"))
    if arguments.get("mmap") and not device.is_host:
        raise OptionError(f"mmap=True gives CPU tensors, so it cannot load to {device.name}")
    if group is not None and (via is not None or arguments.get("mmap")):
        raise OptionError(
            "group= shares out the reading, but with via= or mmap=True the ranks of a node share "
            "one copy already; leave one of them out"
        )
    return Options(
        device=device,
        dtype=parse_cast(arguments.get("dtype")),
        variant=arguments.get("variant"),
        include=_patterns("include", arguments.get("include")),
        exclude=_patterns("exclude", arguments.get("exclude")) or (),
        transform=transform,
        verify=arguments.get("verify", False),
        key=arguments.get("key"),
        mmap=arguments.get("mmap", False),
        shard=shard,
        group=None if group is None else open_group(group, device),
        via=via._async if isinstance(via, Client) else via,
        progress=arguments.get("progress"),
        config=arguments.get("config") or Config(),
        caller=Caller(device),
        holds_on_gpu=not (shard and shard.dims),
    )


def _require(value: object, kind: object, rule: str) -> None:
    if value is not None and not isinstance(value, kind):  # type: ignore[arg-type]
        raise OptionError(f"{rule}, not {type(value).__name__}")


def _patterns(name: str, value: Iterable[str] | None) -> tuple[str, ...] | None:
    if value is None:
        return None
    patterns = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise OptionError(f"{name} must be a list of glob patterns, not {quote(value)}")
    return patterns
