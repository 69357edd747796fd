"""From a load request to a plan: where the model goes, its id, and its layout."""

import gc
import logging
from dataclasses import fields
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

from streamer.devices import HOST, Device, gpu_count, gpu_with_uuid, open_device
from streamer.errors import DeviceError, quote
from streamer.formats.index import Index
from streamer.resident.filling import Layout, layout_for, model_id
from streamer.resolve.resolver import resolve
from streamer.runtime.job import Job
from streamer.spec import LoadSpec, parse_spec
from streamer.units import MiB

from ..logs import event
from ..schema import LoadRequest
from ..store.budget import Allocation
from ..store.model import ModelInfo

_KEY_HASH_BYTES = 16 * MiB  # What scrypt takes, for the id of an encrypted model.


class Placement(NamedTuple):
    device: str
    """Where clients get the tensors."""
    holder: Device
    """Where the daemon keeps them."""
    gpu_uuid: str | None = None


class LoadPlan(NamedTuple):
    info: ModelInfo
    spec: LoadSpec
    source_index: Index
    layout: Layout
    allocation: Allocation
    """The memory that the model needs. No budget counts it yet."""


async def plan_load(job: Job, request: LoadRequest) -> LoadPlan:
    """Read the headers, and lay the model out. Nothing large is allocated."""
    device, holder, gpu_uuid = await job.run(place, request.device)
    options = request.model_dump(include={field.name for field in fields(LoadSpec)})
    spec = parse_spec(**options | {"key": request.secret})
    index = await resolve(job, request.sources, spec)
    if spec.key is not None:
        await job.run(job.claim_memory, index.files[0].name, _KEY_HASH_BYTES)
    layout = await job.run(layout_for, index, spec, holder, job.config)
    info = ModelInfo(
        id=await job.run(model_id, index, spec, device),
        source=request.redacted,
        origin=request.origin,
        device=device,
        gpu_uuid=gpu_uuid,
        bytes=layout.tensor_bytes,
        tensors=layout.tensors,
        verified=index.verified,
    )
    allocation = Allocation(device=holder, nbytes=info.bytes, size=layout.size)
    return LoadPlan(info, spec, index, layout, allocation)


def place(asked: str) -> Placement:
    """Call on a worker thread, since the first use of a GPU imports torch and starts CUDA."""
    device = open_device(_device_for(asked))
    if device.index is None:
        return Placement(device.name, device)
    from streamer.devices import cuda

    failure = _sharing_failure(device.index)
    if failure and asked != "auto":
        raise DeviceError(failure)
    # If the GPU cannot share memory, hold the model on the host. `attach` then copies it over.
    return Placement(device.name, HOST if failure else device, cuda.gpu_uuid(device.index))


def _device_for(asked: str) -> str | int:
    if asked == "auto":
        return "cuda" if gpu_count() else "cpu"
    if not asked.startswith("GPU-"):
        return asked
    index = gpu_with_uuid(asked.removeprefix("GPU-"))
    if index is None:
        cause = "" if find_spec("torch") else ", since torch is not installed"
        raise DeviceError(f"the daemon cannot see {quote(asked)}{cause}; ask for device='cpu'")
    return index


@cache
def _sharing_failure(index: int) -> str | None:
    """Test a GPU on its first use. Returns why it cannot share memory, if it cannot."""
    from streamer.resident.gpu import prove_gpu_sharing

    gc.freeze()  # torch is imported now, and a full collection of its objects would stall probes.
    try:
        prove_gpu_sharing(index)
    except (DeviceError, RuntimeError, OSError) as error:
        event("card_not_shared", logging.WARNING, device=f"cuda:{index}", message=str(error))
        return f"cuda:{index} failed its sharing test: {error}"
    return None
