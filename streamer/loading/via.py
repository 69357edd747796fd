"""`via=`: having a daemon hold the source, and loading from what it holds."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from streamer.config import Config, given_retries
from streamer.devices import cuda
from streamer.errors import (
    BudgetError,
    ConflictError,
    OptionError,
    UnknownModelError,
    UnreachableError,
)
from streamer.formats.index import Index
from streamer.protocol.attach import Grant
from streamer.protocol.client import DaemonClient, LoadFields
from streamer.protocol.status import ModelStatus
from streamer.resolve.held import index_grant
from streamer.runtime.job import Job

from .options import Options

log = logging.getLogger(__name__)

_ATTEMPTS = 3
# These would spend the daemon's memory and disk, which are its operator's to give.
_DAEMONS_OWN = ("readers", "chunk_bytes", "cache_dir", "gds")


async def resolve_via(
    job: Job, client: DaemonClient, sources: Sequence[str], options: Options
) -> Index | None:
    """The resident model's index, or `None` if the daemon cannot be reached."""
    fields = _fields(options)
    if options.progress:
        fields["progress"] = partial(setattr, job.meter, "upstream")
    try:
        grant = await _hold_and_attach(client, sources, options, fields)
    except UnreachableError as error:
        job.warn(f"loading directly, since {error}")
        job.meter.upstream = None
        return None
    log.debug("attached to the model %s, in the %s tier", grant.manifest.id, grant.manifest.tier)
    return await index_grant(job, grant)


def _fields(options: Options) -> LoadFields:
    """What decides the weights and their fetching. The rest applies to what is attached."""
    spec, config, default = options.spec, options.config, Config()
    for name in _DAEMONS_OWN:
        if getattr(config, name) != getattr(default, name):
            fix = "give the daemon --cache-dir" if name == "cache_dir" else "load without via="
            raise OptionError(
                f"with via= the daemon does the reading, so Config.{name} would have no effect; "
                f"leave it out, or {fix}"
            )
    return {
        "device": "cpu",
        "dtype": spec.dtype.name if spec.dtype else None,
        "variant": spec.variant,
        "include": spec.include,
        "exclude": spec.exclude,
        "version": spec.version,
        "verify": spec.verify,
        "key": spec.key,
        "read_timeout": None if config.timeout == default.timeout else config.timeout,
        "refresh": config.refresh,
        "retries": given_retries(config),
    }


async def _hold_and_attach(
    client: DaemonClient, sources: Sequence[str], options: Options, fields: LoadFields
) -> Grant:
    async def attempt() -> Grant:
        status = await _hold(client, sources, options, fields)
        fields["refresh"] = False  # If it is gone by now, another refresh may have replaced it.
        # Attach by id, since a name could move to other weights between these two calls.
        return await client._grant(status.id, status.id)

    for _ in range(_ATTEMPTS - 1):
        # Until it is attached, another client can unload it, and another load can evict it.
        with suppress(UnknownModelError, ConflictError):
            return await attempt()
    return await attempt()


async def _hold(
    client: DaemonClient, sources: Sequence[str], options: Options, fields: LoadFields
) -> ModelStatus:
    load = partial(client._load, sources, bar=options.progress is True)
    if options.device.index is None:
        return await load(fields)
    ours = f"GPU-{cuda.gpu_uuid(options.device.index)}"
    if options.holds_on_gpu:
        on_our_gpu: LoadFields = {"device": ours}
        # A sidecar seldom has that GPU, or room on it, and then holds the model on the host.
        with suppress(BudgetError):
            return await load(fields | on_our_gpu)
    return await load(fields, reuse=ours)
