"""Reading a name's config, tokenizer and other small files, beside the transfer of its weights."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from streamer.devices import HOST
from streamer.errors import (
    BudgetError,
    IntegrityError,
    NotAllowedError,
    NotFoundError,
    SourceError,
    StreamerError,
    quote,
)
from streamer.planning.selection import targets_for
from streamer.resolve.folder import fetch_folder
from streamer.runtime.job import Job
from streamer.runtime.meter import Meter
from streamer.units import format_size

from ..schema import LoadRequest
from ..store.budget import Allocation
from ..store.evictor import Evictor
from ..store.model import Alias, Files
from .planning import LoadPlan
from .requests import Load

_NO_TENSORS = b"[]"  # The table of a segment that holds files.


@asynccontextmanager
async def reading_files(
    job: Job,
    evictor: Evictor,
    load: Load,
    request: LoadRequest,
    plan: LoadPlan,
    succeed: Callable[[Load], None],
) -> AsyncIterator[None]:
    """Read the small files while the body runs. `succeed` is called early, so that the weights
    do not wait for them.
    """
    alias, intent, registry = load.admitted.result(), load.intent, evictor.registry
    has_some = intent.attaching and (alias.files or alias.reading)
    had_none = intent.exactly and not intent.exactly.files
    # A request that takes over a failed load may be another team's, with another folder.
    may_read = load.reads_files and request.reach == load.request.reach
    if has_some or had_none or not may_read or alias not in registry.aliases:
        yield
        return
    if alias.reading:
        alias.reading.cancel()
    expected = intent.exactly.files if intent.exactly else None
    job.raise_if_cancelled()
    reading = alias.reading = asyncio.create_task(
        _read_files(job, evictor, request, plan, alias, expected, quiet=intent.attaching)
    )
    alias.serving = alias.serving if intent.attaching else asyncio.current_task()
    try:
        yield
        if not reading.done() or request.refresh:
            succeed(load)
            await asyncio.wait([reading])
        # A refresh has moved the names of the stale copies too, and their files are as stale.
        for heir in registry.aliases.of(alias.model) if request.refresh else ():
            if not (heir.files or heir.reading):
                registry.give_files(heir, alias.files)
                registry.history.note_files(heir)
    finally:
        reading.cancel()
        while not reading.done():  # Its threads must end before the job does.
            with suppress(asyncio.CancelledError):
                await asyncio.wait([reading])


async def _read_files(
    parent: Job,
    evictor: Evictor,
    request: LoadRequest,
    plan: LoadPlan,
    alias: Alias,
    expected: str | None,
    quiet: bool,
) -> None:
    """Give `alias` its files, or warn. With `expected`, only files of that digest will do.

    `quiet` keeps the warnings from a client that did not ask for files. They are still logged.
    """
    registry, job, files = evictor.registry, parent.child(parent.config), None
    job.meter = Meter()  # A load's figures are those of its weights.
    job.warnings = [] if quiet else job.warnings
    try:
        async with job.running():
            if data := await _fetch(job, request, plan):
                digest = await job.run(lambda: hashlib.sha256(data).hexdigest())
                if expected not in (None, digest):
                    raise IntegrityError("they have changed at the source since it had them")
                same = (it.files for it in registry.aliases.of(alias.model))
                files = next((it for it in same if it and it.digest == digest), None)
                if files is None:
                    registry.give_files(alias, None)
                    allocation = await _store(job, evictor, alias, data)
                    files = Files(allocation=allocation, digest=digest, code=request.code)
    except (StreamerError, OSError) as error:
        # Files that the name has already are of these very weights, so an outage leaves them.
        files = alias.files if isinstance(error, SourceError) else None
        outcome = "keeps its earlier" if files else "has its weights, but not its"
        job.warn(f"{quote(alias.name)} {outcome} config and tokenizer files: {error}")
    except Exception:
        logging.getLogger(__name__).exception("reading a folder failed unexpectedly")
        job.warn(f"{quote(alias.name)} has no config and tokenizer files; see the daemon's log")
    registry.give_files(alias, files)
    registry.history.note_files(alias)


async def _fetch(job: Job, request: LoadRequest, plan: LoadPlan) -> bytes | None:
    index = plan.source_index
    held = await job.run(targets_for, index, plan.spec, HOST)
    fetching = job.child(job.config)
    try:
        async with fetching.running():
            folder = await fetch_folder(
                fetching, request.sources, index, held=held, code=request.code
            )
    except NotFoundError:  # There is no config, so these are bare weights.
        return None
    except NotAllowedError:
        if len(index.files) > len(request.sources):
            raise
        return None  # `--allow` names these files, and not their folder.
    return await job.run(folder.encode) if folder.has_side_files else None


async def _store(job: Job, evictor: Evictor, alias: Alias, data: bytes) -> Allocation:
    allocation = Allocation(device=HOST, nbytes=len(data), size=len(data))

    def write() -> None:
        segment = evictor.allocate(allocation)
        with open(segment.fd, "wb", closefd=False) as file:
            file.write(data)
        segment.seal(_NO_TENSORS)

    try:
        # The weights have the first claim on memory, and may free some when they take the name.
        while not await evictor.admit_files(allocation):
            if alias.ended.is_set():
                raise BudgetError(
                    f"the budget has no room for their {format_size(len(data))}; unload a model, "
                    "or raise --host-memory"
                )
            await alias.ended.wait()
        await job.run(write)
    except BaseException:
        evictor.budget.release(allocation)
        raise
    allocation.table = _NO_TENSORS
    return allocation
