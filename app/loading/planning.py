"""What a load request comes to, once its headers are read."""

from dataclasses import fields

from streamer.formats.index import Index
from streamer.resident.filling import Layout, layout_for, model_id
from streamer.resolve.resolver import resolve
from streamer.runtime.job import Job
from streamer.spec import LoadSpec, parse_spec
from streamer.units import MiB

from ..schema import LoadRequest
from ..store.model import Facts
from .placement import Placement, place
from .scratch import LoadGuard

_KEY_HASH_BYTES = 16 * MiB  # For the id of an encrypted model.


async def study(job: Job, request: LoadRequest) -> tuple[Placement, Index, Layout, Facts]:
    """Learn all that the headers tell. Nothing large is allocated."""
    placement = await job.run(place, request.device)
    spec = _spec(request)
    index = await resolve(job, request.sources, spec)
    if spec.key is not None:
        await job.run(job.guard.check_memory, index.files[0].name, _KEY_HASH_BYTES)
    layout = await job.run(layout_for, index, spec, placement.holder, job.config)
    facts = Facts(
        id=await job.run(model_id, index, spec, placement.device),
        source=request.shown,
        origin=request.origin,
        device=placement.device,
        gpu_uuid=placement.gpu_uuid,
        bytes=layout.tensor_bytes,
        tensors=layout.tensors,
        verified=index.verified,
    )
    assert isinstance(job.guard, LoadGuard)
    job.guard.release()
    return placement, index, layout, facts


def id_on(device: str, request: LoadRequest, index: Index) -> str:
    """The id that the request's model would have on another device."""
    return model_id(index, _spec(request), device)


def _spec(request: LoadRequest) -> LoadSpec:
    wanted = request.model_dump(include={field.name for field in fields(LoadSpec)})
    return parse_spec(**wanted | {"key": request.secret})
