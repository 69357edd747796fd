"""A model that a daemon holds, as an index."""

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
    return await index_grant(job, await job.run(client._request_grant, job, name, model_id))


async def index_grant(job: Job, grant: Grant) -> Index:
    """An index to load from. The lease ends with the job, unless tensors are mapped."""
    job.add_cleanup(grant.close_descriptor)
    return await job.run(_index, job, grant)


def _index(job: Job, grant: Grant) -> Index:
    source = open_grant(grant)
    job.add_cleanup(source.release)
    entries = [
        TensorEntry(name, dtype, shape, source, start, nbytes, view)
        for name, dtype, shape, start, nbytes, view in decode_table(grant.table)
    ]
    return Index(entries, [source], "resident")
