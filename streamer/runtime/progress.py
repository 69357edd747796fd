"""Reporting a running load to the caller's `progress`."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from streamer.errors import OptionError, require_type
from streamer.stats import Stats, progress_bytes

from .job import Job

Progress = bool | Callable[[Stats], object] | None

_INTERVAL = 0.05


def parse_progress(progress: Progress) -> Progress:
    require_type(progress, (bool, Callable), "progress must be True or a function")
    if inspect.iscoroutinefunction(progress):
        raise OptionError("progress must be a plain function, since it is not awaited")
    return progress


@asynccontextmanager
async def reporting(job: Job, progress: Progress, done: bool = True) -> AsyncIterator[None]:
    """Report at intervals while the body runs, and once more, as `done`, if it succeeds."""
    if not progress:
        yield
        return
    with listener(progress) as report:

        async def tick() -> None:
            while True:
                await asyncio.sleep(_INTERVAL)
                try:
                    report(job.meter.snapshot())
                except BaseException as error:
                    job.abort(error)
                    return

        ticker = asyncio.create_task(tick())
        try:
            yield
        finally:
            ticker.cancel()
        report(job.meter.snapshot(done=done))


@contextmanager
def listener(progress: Progress) -> Iterator[Callable[[Stats], object]]:
    """The caller's own function, a bar on standard error for `True`, or else nothing."""
    if callable(progress):
        yield progress
        return
    if not progress:
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn())
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda stats: bar.update(
            task, completed=progress_bytes(stats), total=stats.total_bytes or None
        )
