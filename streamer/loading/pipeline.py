"""A load from end to end: resolve, choose, lay out, transfer, hand out."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from streamer.distributed.agreement import agree
from streamer.distributed.ranks import joined
from streamer.distributed.relay import relay
from streamer.formats.index import Index
from streamer.planning.blocks import Block, lay_out
from streamer.planning.overlap import overlapping
from streamer.planning.pieces import Scattered
from streamer.planning.route import plan_route
from streamer.planning.selection import Target, sharded, targets_for
from streamer.resolve.resolver import resolve
from streamer.runtime.bridge import run_blocking
from streamer.runtime.collector import collector_paused
from streamer.runtime.job import Job, open_job
from streamer.runtime.progress import reporting
from streamer.transfer.executor import transfer

from .delivery import Batch, Deliver, Transformer, receiver
from .mapped import Mapped, deliver_mapped, map_what_fits
from .options import Options
from .via import resolve_via

Origin = Sequence[str] | Callable[[Job], Awaitable[Index]]
"""Source strings, or a function that opens something else as an index."""
Choose = Callable[[Index, Options], Sequence[Target]]


async def run(
    origin: Origin,
    options: Options,
    deliver: Deliver,
    *,
    streaming: bool = False,
    slabs: bool = True,
    choose: Choose = targets_for,
) -> list[str]:
    """Deliver every chosen tensor, and return their names in the checkpoint's order.

    `streaming` says that the consumer may drop what it gets, so memory follows its pace.
    Without `slabs`, each tensor has memory of its own, which goes when it is dropped.
    """
    async with (
        open_job(options.config) as job,
        reporting(job, options.progress),
        joined(job, options.group) as ranks,
    ):
        index = await open_index(job, origin, options)
        targets, mapped, fetched, scattered = await job.run(_sort_out, job, index, options, choose)
        if ranks is not None:
            await job.run(agree, ranks, index, targets, options)
        transformer = None
        if options.transform:
            tied = await job.run(overlapping, (target.entry for target in targets))
            transformer = Transformer(options.transform, options.caller, tied)
        # Mapped bytes are read only for their checksums, which must pass before any is delivered.
        checks = [c._replace(always=True) for c in index.checks] if mapped else index.checks
        receive = receiver(deliver, transformer)
        bounded = streaming or options.transform is not None
        # A transform may keep some inputs and drop others, and one kept would hold its whole slab.
        slabs = slabs and options.transform is None
        if ranks is not None or scattered:
            route = await job.run(plan_route, job, index, [*fetched, *scattered], checks, ranks)
            await relay(job, route, ranks, receive, bounded=bounded, slabs=slabs)
            fetched, checks = route.direct, ()
        if fetched or checks:
            blocks = await job.run(_lay_out, fetched, slabs)
            kept = slabs and not bounded
            await transfer(job, blocks, receive, checks=checks, bounded=bounded, kept=kept)
        if mapped:
            await job.run(deliver_mapped, job, mapped, transformer, deliver)
        return [target.entry.name for target in targets]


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


async def collect(origin: Origin, options: Options) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}

    def keep(batch: Batch, release: Callable[[], None]) -> None:
        tensors.update(batch)
        release()

    try:
        return {name: tensors[name] for name in await run(origin, options, keep)}
    finally:
        tensors.clear()  # Or a kept error would keep them.


async def open_index(job: Job, origin: Origin, options: Options) -> Index:
    if callable(origin):
        return await origin(job)
    return await (resolve_via if options.via else resolve)(job, origin, options)


def _sort_out(
    job: Job, index: Index, options: Options, choose: Choose
) -> tuple[Sequence[Target], Mapped, Sequence[Target], Sequence[Target]]:
    """All the targets, and those to be mapped, fetched whole, and gathered from scattered rows."""
    targets = choose(sharded(index, options, job.warn), options)
    # A scattered piece is copied even where it could be mapped, so that it is contiguous.
    scattered = [target for target in targets if isinstance(target.entry, Scattered)]
    whole = [t for t in targets if not isinstance(t.entry, Scattered)] if scattered else targets
    return targets, *map_what_fits(index, whole, options), scattered


def _lay_out(targets: Sequence[Target], slabs: bool) -> list[Block]:
    with collector_paused():
        return lay_out(targets, slabs=slabs)
