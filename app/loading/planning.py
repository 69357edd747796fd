"""What a load request comes to, once its headers are read."""

from streamer.devices import HOST, Device
from streamer.formats.index import Index
from streamer.loading.options import Options, parse_options
from streamer.resident.filling import Layout, layout_for, model_id
from streamer.resolve.resolver import resolve
from streamer.runtime.job import Job
from streamer.units import MiB

from ..schema import LoadRequest
from ..store.model import Facts
from .placement import Placement, place
from .scratch import LoadGuard

_KEY_HASH_BYTES = 16 * MiB  # For the id of an encrypted model.


async def study(job: Job, request: LoadRequest) -> tuple[Placement, Index, Layout, Facts]:
    """Learn all that the headers tell. Nothing large is allocated."""
    placement = await job.run(place, request.device)
    options = _options(request, placement.holder)
    index = await resolve(job, request.sources, options)
    if options.key is not None:
        await job.run(job.guard.check_memory, index.files[0].name, _KEY_HASH_BYTES)
    layout = await job.run(layout_for, index, options)
    facts = Facts(
        id=await job.run(model_id, index, options, placement.device),
        source=request.shown,
        origin=request.origin,
        device=placement.device,
        gpu_uuid=placement.gpu_uuid,
        bytes=layout.tensor_bytes,
        tensors=layout.tensors,
        verified=request.verify and bool(index.checks) and not index.unchecked,
    )
    assert isinstance(job.guard, LoadGuard)
    job.guard.release()
    return placement, index, layout, facts


def id_on(device: str, request: LoadRequest, index: Index) -> str:
    """The id that the request's model would have on another device."""
    return model_id(index, _options(request, HOST), device)


def _options(request: LoadRequest, holder: Device) -> Options:
    return parse_options(
        {
            "device": holder,
            "dtype": request.dtype,
            "variant": request.variant,
            "include": request.include,
            "exclude": request.exclude,
            "verify": request.verify,
            "key": request.secret,
        }
    )
