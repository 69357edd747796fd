"""A load from end to end: resolve, select, plan, transfer, deliver."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch

from streamer.devices.memory import Memory
from streamer.devices.tensors import Batch
from streamer.distributed.agreement import agree_on_route
from streamer.distributed.ranks import Ranks, joined
from streamer.errors import OptionError
from streamer.formats.columns import column
from streamer.formats.index import Index
from streamer.planning.plan import make_plan
from streamer.planning.selection import Target, sharded
from streamer.resolve.resolver import resolve
from streamer.resolve.stand_ins import find_stand_ins
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.runtime.progress import reporting
from streamer.sources.base import Source
from streamer.transfer.destination import Release
from streamer.transfer.executor import execute

from .delivery import Consumer, TensorDestination
from .options import Options
from .via import resolve_via
from .waves import Waves, are_arriving

SourcesOrOpener = Sequence[str] | Callable[[Job], Awaitable[Index]]
"""Source strings, or a function that opens something else as an index."""
_PLANNED_BYTES = 400  # For each tensor: its target, its slot and its share of the reads.


async def run(sources: SourcesOrOpener, options: Options, consumer: Consumer) -> list[str]:
    """Deliver every chosen tensor, and return their names in the checkpoint's order."""
    async with (
        open_job(options.config) as job,
        reporting(job, options.progress),
        joined(job, options.group) as ranks,
    ):
        index = await open_index(job, sources, options)
        return await load_index(job, index, options, consumer, ranks)


async def load_index(
    job: Job, index: Index, options: Options, consumer: Consumer, ranks: Ranks | None
) -> list[str]:
    """The stages after `resolve`."""
    spec, config = options.spec, options.config

    def make_ready() -> tuple[Sequence[Target], Callable[[], Awaitable[None]]]:
        job.claim_memory(index.files[0].name, len(index.entries) * _PLANNED_BYTES)
        targets = consumer.choose(sharded(index, spec, job.warn), options)
        route = agree_on_route(ranks, index, targets, spec, config) if ranks else None
        if are_arriving(targets) and not (route or index.checks):
            return targets, partial(Waves(targets, options, consumer).run, job)
        mappings = _map_sources(job, index, targets, options)
        destination = TensorDestination(targets, options, consumer)
        slabs = destination.slabs
        plan = make_plan(targets, index.checks, config, slabs=slabs, mappings=mappings, route=route)
        return targets, partial(execute, job, plan, destination, ranks if route else None)

    targets, transfer = await job.run(make_ready)
    await transfer()
    return list(column(targets, "entry.name"))


async def open_index(job: Job, sources: SourcesOrOpener, options: Options) -> Index:
    if callable(sources):
        return await sources(job)
    via, spec = options.via, options.spec
    if via:
        places = await find_stand_ins(job, sources, via, spec)
        is_held = any(place and place.stand_in.holder for place in places)
        if not is_held and (index := await resolve_via(job, via, sources, options)):
            return index
    return await resolve(job, sources, spec, via=via)


async def collect(sources: SourcesOrOpener, options: Options) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}

    def keep(batch: Batch, release: Release) -> None:
        tensors.update(batch)
        release()

    try:
        return {name: tensors[name] for name in await run(sources, options, Consumer(keep))}
    finally:
        tensors.clear()  # So that a stored exception's traceback does not keep them alive.


@contextmanager
def preparing(options: Options) -> Iterator[None]:
    """For work before `run`. The other ranks hear of a failure in it, and do not wait in vain."""

    async def tell(error: Exception) -> None:
        async with open_job(options.config) as job, joined(job, options.group):
            raise error

    try:
        yield
    except Exception as error:
        if options.group is not None:
            with suppress(Exception):
                run_blocking(tell(error))
        raise


def _map_sources(
    job: Job, index: Index, targets: Sequence[Target], options: Options
) -> dict[Source, Memory]:
    """Map a daemon's memory, or with `mmap` the files, so that tensors can stay where they lie."""
    if not options.mmap and index.format != "resident":
        return {}
    if remote := next((file for file in index.files if file.remote), None):
        raise OptionError(f"mmap=True needs local files, and {remote.name} is not; leave it out")
    mappings = {}
    for source in dict.fromkeys(column(targets, "entry.source")):
        try:
            if (memory := source.map()) is not None:
                mappings[source] = memory
        except OSError as error:
            job.warn(f"{source.name} cannot be mapped ({error.strerror}), so it is read instead")
    return mappings
