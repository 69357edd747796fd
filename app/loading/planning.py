"""From a load request to a plan: where the model goes, its id, and its layout."""

import gc
import logging
from collections.abc import Awaitable, Callable
from dataclasses import fields, replace
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

from streamer.devices import HOST, Device, gpu_count, gpu_with_uuid, open_device
from streamer.errors import DeviceError, OptionError, quote
from streamer.formats.index import Index
from streamer.planning.selection import targets_for
from streamer.resident.filling import Layout, layout_for, model_id
from streamer.resolve.resolver import resolve
from streamer.runtime.job import Job
from streamer.spec import LoadSpec, parse_spec
from streamer.units import MiB
from streamer.urls import scheme_of

from ..logs import event
from ..schema import LoadRequest
from ..store.budget import Allocation
from ..store.model import ModelInfo
from ..store.refreshes import file_keys

_KEY_HASH_BYTES = 16 * MiB  # What scrypt takes, for the id of an encrypted model.
_PATTERN_BYTES = 512  # For each name in `include` or `exclude`, and its copies.


FindIndex = Callable[[Job, LoadSpec], Awaitable[Index]]
"""Takes the place of `resolve`, for weights that are made from a delta or an upload."""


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
    files: list[str]
    """As `file_keys`."""


async def plan_load(job: Job, request: LoadRequest, find: FindIndex | None = None) -> LoadPlan:
    """Read the headers, and lay the model out. Nothing large is allocated."""
    device, holder, gpu_uuid = await job.run(place, request.device)
    if patterns := len(request.include or ()) + len(request.exclude or ()):
        await job.run(job.claim_memory, request.summary, patterns * _PATTERN_BYTES)
    spec = _spec_of(request)
    if find is None and any(scheme_of(it) == "streamer" for it in request.sources):
        raise OptionError("streamer:// names a model that a daemon holds already; use alias")
    index = await (find(job, spec) if find else resolve(job, request.sources, spec))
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
        version=index.version,
        channel_id=index.channel_id,
        writer=index.writer,
        options=request.options,
        weak=layout.weak_version and index.version is None,
    )
    allocation = Allocation(device=holder, nbytes=info.bytes, size=layout.size, takes_reserve=True)
    return LoadPlan(info, spec, index, layout, allocation, file_keys(index))


async def weigh_without_key(job: Job, request: LoadRequest) -> Allocation:
    """About the memory that an encrypted model needs, found without deriving its key."""
    holder = (await job.run(place, request.device)).holder
    spec = replace(_spec_of(request), key=None, verify=False)
    index = await resolve(job, request.sources, spec, headers_only=True)
    targets = await job.run(targets_for, index, spec, holder)
    nbytes = sum(it.entry.nbytes // it.entry.dtype.itemsize * it.dtype.itemsize for it in targets)
    return Allocation(device=holder, nbytes=nbytes, size=nbytes)


def _spec_of(request: LoadRequest) -> LoadSpec:
    options = request.model_dump(include={field.name for field in fields(LoadSpec)})
    return parse_spec(**options | {"key": request.secret})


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
