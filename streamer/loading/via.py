"""`via=`: having a daemon hold the source, and loading from what it holds."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from streamer.api.client import AsyncClient, LoadFields
from streamer.config import Config
from streamer.devices import cuda
from streamer.errors import (
    BudgetError,
    ConflictError,
    OptionError,
    StreamerWarning,
    UnknownModelError,
    UnreachableError,
)
from streamer.formats.index import Index
from streamer.protocol.attach import Grant
from streamer.protocol.status import ModelStatus
from streamer.resident.attach import index_grant
from streamer.resolve.resolver import resolve
from streamer.runtime.job import Job
from streamer.runtime.meter import Meter
from streamer.stats import Stats

from .options import Options

_ATTEMPTS = 3
# These would spend the daemon's memory and disk, which are its operator's to give.
_DAEMONS_OWN = ("readers", "chunk_bytes", "cache_dir", "gds")


class _Relay(Meter):
    """Shows the daemon's progress until this process's own has caught up with it."""

    daemons: Stats | None = None

    def hear(self, stats: Stats) -> None:
        self.daemons = replace(stats, done=False)

    def snapshot(self, *, done: bool = False) -> Stats:
        own = super().snapshot(done=done)
        return (
            own if done or self.daemons is None or own.bytes > self.daemons.bytes else self.daemons
        )


async def resolve_via(job: Job, sources: Sequence[str], options: Options) -> Index:
    """The resident model's index, or the source's own if the daemon cannot be reached."""
    assert options.via is not None
    fields = _fields(options)
    own_meter = job.meter
    if options.progress:
        job.meter = relay = _Relay()
        fields["progress"] = relay.hear
    try:
        grant = await _hold_and_attach(options.via, sources, options, fields)
    except UnreachableError as error:
        warnings.warn(f"loading directly, since {error}", StreamerWarning, stacklevel=1)
        job.meter = own_meter
        return await resolve(job, sources, options)
    return await index_grant(job, grant)


def _fields(options: Options) -> LoadFields:
    """What decides the weights and their fetching. The rest applies to what is attached."""
    config, default = options.config, Config()
    for name in _DAEMONS_OWN:
        if getattr(config, name) != getattr(default, name):
            fix = "give the daemon --cache-dir" if name == "cache_dir" else "load without via="
            raise OptionError(
                f"with via= the daemon does the reading, so Config.{name} would have no effect; "
                f"leave it out, or {fix}"
            )
    return {
        "device": "cpu",
        "dtype": options.dtype,
        "variant": options.variant,
        "include": options.include,
        "exclude": options.exclude,
        "verify": options.verify,
        "key": options.key,
        "read_timeout": None if config.timeout == default.timeout else config.timeout,
        "retries": None if config.retries == default.retries else config.retries,
    }


async def _hold_and_attach(
    client: AsyncClient, sources: Sequence[str], options: Options, fields: LoadFields
) -> Grant:
    async def attempt() -> Grant:
        status = await _hold(client, sources, options, fields)
        # By id: a name could move to other weights between these two calls.
        return await client._grant(status.id, status.id)

    for _ in range(_ATTEMPTS - 1):
        # Until it is attached, another client can unload it, and another load can evict it.
        with suppress(UnknownModelError, ConflictError):
            return await attempt()
    return await attempt()


async def _hold(
    client: AsyncClient, sources: Sequence[str], options: Options, fields: LoadFields
) -> ModelStatus:
    if not isinstance(options.device, cuda.CudaDevice):
        return await client.load(sources, **fields)
    ours = f"GPU-{cuda.gpu_uuid(options.device.index)}"
    if options.holds_on_gpu:
        on_our_gpu: LoadFields = {"device": ours}
        # A sidecar seldom has that GPU, or room on it, and then holds the model on the host.
        with suppress(BudgetError):
            return await client.load(sources, **(fields | on_our_gpu))
    return await client._load(sources, fields, reuse=ours)
