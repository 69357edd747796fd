"""`streamer.follow`: keeping a running model on the newest version of its weights."""

import math
import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from streamer.config import Config
from streamer.devices import HOST, DeviceArgument
from streamer.distributed.group import open_group
from streamer.errors import (
    DeadlineError,
    NotFoundError,
    OptionError,
    StreamerError,
    quote,
    require_type,
)
from streamer.loading.options import parse_options
from streamer.protocol.client import BlockingClient, DaemonClient
from streamer.runtime.bridge import Background
from streamer.spec import parse_patterns
from streamer.urls import parse_source

from ..matching import Rename
from ..state import DeviceMap
from .feeds import Version, open_feed
from .ranks import Agreement
from .staging import Stager
from .swap import Holder, ModuleHolder, Rules, Swap

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ATTEMPTS = 3
_TICK = 0.05


def follow(
    module: nn.Module | dict[str, torch.Tensor],
    source: str | os.PathLike[str],
    via: BlockingClient | DaemonClient | None = None,
    *,
    version: Version | None = None,
    wait: bool = True,
    interval: float = 0.25,
    group: "ProcessGroup | None" = None,
    strict: bool = True,
    optional: Iterable[str] | None = None,
    rename: Rename | None = None,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    dtype: torch.dtype | str | None = None,
    device: DeviceArgument | None = None,
    device_map: DeviceMap | None = None,
    config: Config | None = None,
) -> "Follower":
    """Put a source's newest version into a module, and stage later ones in the background.

    After that the module changes only in `Follower.update`. Tensors are matched as by `load_into`.

    Args:
        module: a module, which may be on `meta`, or a dict to refill with each version's tensors.
        source: a channel, or `streamer://NAME`.
        via: a `Client`, whose daemon has that name or is to follow the channel.
        version: the version to start on, in place of the newest.
        wait: `False` returns at once, and leaves the module as it is until an `update`.
        interval: seconds between looks at the source.
        group: a process group, whose ranks all make this call and every `update`.
        dtype, device, device_map: for what is on `meta`. Other tensors keep their own.

    Example:
        >>> with streamer.follow(model, "s3://runs/policy") as follower:
        ...     for request in requests:
        ...         answer(request, model, version=follower.update())
    """
    options = parse_options({"config": config})
    agreement = (
        None if group is None else Agreement(open_group(group, HOST), options.config.timeout)
    )
    try:
        given: Any = {"include": include, "exclude": exclude, "dtype": dtype, "device": device}
        options = parse_options(given | {"via": via, "config": config})
        _require_version(version)
        _require_seconds("interval", interval, least=0.001)
        require_type(device_map, Mapping, "device_map must map module names to devices")
        if not (isinstance(rename, Mapping | None) or callable(rename)):
            raise OptionError(f"rename must be a dict or a function, not {type(rename).__name__}")
        if len(sources := parse_source(source)) > 1:
            raise OptionError("follow takes one channel or streamer://NAME, not a list of files")
        excused = parse_patterns("optional", optional) or ()
        rules = Rules(strict, excused, rename, device_map or {}, device is not None, options)
        holder = _holder_for(module, rules)
        stager = Stager(
            open_feed(sources[0], options, holder.gpu), holder, interval, options.config
        )
    except Exception as error:
        if agreement and wait:
            with suppress(StreamerError):
                agreement.reach(None, failure=error)
        raise
    follower = Follower(stager, agreement)
    try:
        follower._start(version, wait)
    except BaseException:
        follower.close()
        raise
    return follower


class Follower:
    """What `streamer.follow` returns. Close it, or use it in a `with`. Any thread may call it.

    A version is the number that `publish` returned. For a daemon's name that holds no channel's
    version, it is the model's id.
    """

    def __init__(self, stager: Stager, agreement: Agreement | None) -> None:
        self._stager, self._agreement = stager, agreement
        self._background = Background(stager.run())
        self._stop = weakref.finalize(self, self._background.cancel)
        self._updating = threading.RLock()
        self._waiters: list[Version | None] = []

    @property
    def version(self) -> Version | None:
        """What the module holds. `None` before the first update, with `wait=False`."""
        return held.version if (held := self._stager.held) else None

    @property
    def staged(self) -> Version | None:
        """What `update` would put in. `None` if there is nothing new."""
        return ready.staged.offer.version if (ready := self._stager.ready) else None

    @property
    def error(self) -> Exception | None:
        """Why the follower is not getting new versions. It is `None` again once that has mended."""
        return self._stager.error

    def update(self, version: Version | None = None) -> Version | None:
        """Put the staged version in, whole, and return the version that the module now holds.

        Call it while nothing uses the module. It never waits for the source. With `version`, it
        puts in no other, and has that one staged if it is not yet.

        Example:
            >>> follower.wait(12)
            >>> follower.update(12)
            12
        """
        _require_version(version)
        return self._update(version, None)

    def wait(self, version: Version | None = None, timeout: float | None = None) -> Version:
        """Block until `version` is staged or held, or with `None` until a new one is staged.

        It raises what keeps that from being staged, or `DeadlineError` after `timeout` seconds.
        A version that is not published yet is waited for.

        Example:
            >>> follower.update(follower.wait(timeout=60))
        """
        _require_version(version)
        if timeout is not None:
            _require_seconds("timeout", timeout, least=0)
        stager, end = self._stager, time.monotonic() + (math.inf if timeout is None else timeout)
        self._require_open()
        with stager.changed, ExitStack() as leaving:
            self._waiters.append(version)
            leaving.callback(self._waiters.remove, version)
            failures, before = stager.failures, self.version
            stager.want(stager.wanted if version is None else version, at_once=True)
            while True:
                self._require_open()
                staged, held = self.staged, self.version
                if version is not None and version in (staged, held):
                    return version
                if version is None and staged is not None:
                    return staged
                if version is None and held is not None and held != before:
                    return held  # Another thread has put it in already.
                if stager.failures != failures and stager.error:
                    raise stager.error.with_traceback(None)
                if stager.wanted is None:  # Another thread's version went first, and is in now.
                    stager.want(version)
                if (left := end - time.monotonic()) <= 0:
                    what = "no new version was" if version is None else f"version {version} was not"
                    why = stager.error or "check the publisher, or wait longer"
                    raise DeadlineError(f"{what} staged within {timeout:g} s; {why}")
                stager.changed.wait(min(left, 1.0))

    def close(self) -> None:
        """Stop following, and drop what is staged. The module keeps its version."""
        if self._background.pid == os.getpid():
            self._stop()
            with self._updating, self._stager.changed:
                self._stager.ready = None
                self._stager.changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, version: Version | None, wait: bool) -> None:
        stager = self._stager
        stager.want(version)
        self._background.start()
        while wait and stager.held is None:
            with stager.changed:
                stager.changed.wait(_TICK)
                staged, failure = self.staged, stager.error
                if version is not None and stager.is_early:
                    failure = NotFoundError(f"{stager.name} has no version {version} yet")
            fits = staged is not None and version in (None, staged)
            self._update(version, None if fits else failure)

    def _update(self, version: Version | None, failure: Exception | None) -> Version | None:
        """`failure` is raised, on every rank."""
        stager = self._stager
        self._require_open()
        with self._updating:
            swap = self._ready(version)
            agreed, wanted = True, version
            if self._agreement:
                mine = swap.staged.offer if swap else stager.held
                agreed, common = self._agreement.reach(mine, swap is not None, failure)
                wanted = common if version is None else version
            if failure:
                raise failure
            if swap and agreed:
                self._apply(swap)
            elif wanted is not None or not self._waiters:
                stager.want(wanted)
            return self.version

    def _ready(self, version: Version | None) -> Swap | None:
        """The staged version, if it is the one asked for and fits the module as that is now."""
        stager = self._stager
        swap = stager.ready
        if swap and version not in (None, swap.staged.offer.version):
            return None
        try:
            if swap or stager.error:
                stager.holder = stager.holder.current()
            if swap and swap.holder is not stager.holder:
                swap = stager.holder.prepare(swap.staged)
        except Exception as error:
            stager.ready = None
            stager.note(error)
            return None
        return swap

    def _apply(self, swap: Swap) -> None:
        """The old values are lost once it has begun, so it goes on through any interruption."""
        stager, offer = self._stager, swap.staged.offer
        errors: list[BaseException] = []
        while stager.held is not offer:
            try:
                swap.holder.apply(swap)
                stager.swapped(swap)
            except BaseException as error:
                errors.append(error)
                # A signal's handler raises only once, but a GPU that has failed goes on failing.
                if sum(isinstance(it, Exception) for it in errors) == _ATTEMPTS:
                    stager.held = None
                    error.add_note("the module may hold a mix of two versions; do not serve it")
                    raise
        try:
            swap.holder.announce(swap)
            if swap.resurvey:
                stager.holder = stager.holder.current()
        finally:
            if errors:
                raise errors[0]

    def _require_open(self) -> None:
        if not self._stop.alive or self._background.pid != os.getpid():
            raise OptionError("the follower is closed, or was made before a fork; follow again")


def _holder_for(module: object, rules: Rules) -> Holder:
    if isinstance(module, nn.Module):
        return ModuleHolder(module, rules)
    if not isinstance(module, dict):
        raise OptionError(
            f"follow takes a torch.nn.Module or a dict first, not {type(module).__name__}"
        )
    if rules.rename or rules.device_map or not rules.options.device.is_host:
        raise OptionError(
            "a dict gets the tensors as they are staged; leave out rename and devices"
        )
    return Holder(module, rules)


def _require_version(version: object) -> None:
    if isinstance(version, bool) or not isinstance(version, int | str | None):
        raise OptionError(f"version must be a number that publish returned, not {quote(version)}")


def _require_seconds(name: str, value: object, least: float) -> None:
    if not isinstance(value, int | float) or not least <= value < math.inf:
        raise OptionError(f"{name} must be at least {least:g} seconds, not {quote(value)}")
