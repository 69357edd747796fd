"""The client's side of residency: from a granted descriptor to tensors."""

import torch

from streamer.devices import HOST, Device, cuda, open_device
from streamer.devices.tensors import carve
from streamer.errors import DeviceError
from streamer.formats.index import Index
from streamer.protocol.attach import Grant, Manifest
from streamer.runtime.collector import collector_paused
from streamer.runtime.job import Job

from .source import GpuResident, HostResident, ResidentSource, resident_index
from .table import decode_table


def destination(manifest: Manifest, asked: str | int | torch.device | None) -> Device:
    """Call this on the caller's thread, as for `parse_options`."""
    wanted = manifest.device.partition(":")[0] if asked is None else asked
    card = cuda.gpu_with_uuid(manifest.gpu_uuid) if str(wanted) == "cuda" else None
    # Asked for `cuda`, each rank wants its own card, unless the model lies on one already.
    if card is not None and (asked is None or manifest.tier == "gpu"):
        return open_device(card)
    return open_device(wanted)


def lies_on(manifest: Manifest, device: Device) -> bool:
    if manifest.tier == "host":
        return device is HOST
    return device.name == f"cuda:{cuda.gpu_with_uuid(manifest.gpu_uuid)}"


def map_grant(grant: Grant) -> dict[str, torch.Tensor]:
    try:
        block = _source(grant).mapping()
    finally:
        grant.close_descriptor()
    with collector_paused():
        return dict(carve(block, decode_table(grant.table)))


async def index_grant(job: Job, grant: Grant) -> Index:
    """For loading from. The lease ends with the job, unless tensors are mapped."""
    job.add_cleanup(grant.close_descriptor)
    return await job.run(lambda: resident_index(_source(grant), grant.table))


def _source(grant: Grant) -> ResidentSource:
    manifest = grant.manifest
    name = f"the resident model {manifest.id}"
    if manifest.tier == "host":
        return HostResident(grant.fd, name, grant.lease)
    card = cuda.gpu_with_uuid(manifest.gpu_uuid)
    if card is None:
        raise DeviceError(
            f"{name} is on GPU {manifest.gpu_uuid}, which this process cannot see; "
            "give both the same card, or have the daemon load it with device='cpu'"
        )
    return GpuResident(card, grant.fd, manifest.size, name, grant.lease)
