"""A model that a daemon holds, as an index."""

import os
import sys

from streamer.formats.index import Index, TensorEntry
from streamer.protocol.attach import Grant
from streamer.protocol.client import DaemonClient
from streamer.protocol.table import decode_table
from streamer.runtime.job import Job
from streamer.sources.resident import open_grant


async def index_held(
    job: Job, client: DaemonClient, name: str, model_id: str | None = None
) -> Index:
    """The model may still be loading. With `model_id`, other weights under the name are refused."""
    grant = await job.run(lambda: client._request_grant(job, name, model_id, early=True))
    job.add_cleanup(lambda: grant.report(read=job.meter.completed.value, ranks=_ranks_here()))
    return await index_grant(job, grant)


async def index_grant(job: Job, grant: Grant) -> Index:
    """An index to load from. The lease ends with the job, unless tensors are mapped."""
    job.add_cleanup(grant.close_descriptor)
    return await job.run(_index, job, grant)


def _index(job: Job, grant: Grant) -> Index:
    source = open_grant(job, grant)
    job.add_cleanup(source.release)
    entries = [
        TensorEntry(name, dtype, shape, source, start, nbytes, view)
        for name, dtype, shape, start, nbytes, view in decode_table(grant.table)
    ]
    return Index(entries, [source], "resident")


def _ranks_here() -> int:
    """How many processes on this machine are likely to load what this one does."""
    for variable in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"):
        if (count := os.environ.get(variable, "")).isdecimal():
            return int(count)
    ranks = sys.modules.get("torch.distributed")
    return (
        ranks.get_world_size() if ranks and ranks.is_available() and ranks.is_initialized() else 1
    )
