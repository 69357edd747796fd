"""The client's side of residency: from a granted descriptor to tensors."""

import torch

from streamer.devices import HOST, Device, gpu_with_uuid, open_device
from streamer.devices.memory import Bytes, map_private
from streamer.devices.tensors import tensors_from_block
from streamer.errors import DeviceError
from streamer.formats.index import Index, TensorEntry
from streamer.protocol.attach import Grant, Manifest
from streamer.runtime.job import Job
from streamer.sources.local import FileSource

from .gpu import GpuResident
from .table import decode_table


class HostResident(FileSource):
    """Loads to a GPU read it as a file, since pinning its mapping would copy every page."""

    def __init__(self, fd: int, name: str, lease: object = None) -> None:
        super().__init__(fd, name)
        self._lease = lease

    def map(self) -> Bytes:
        return map_private(self.fd, self.size, self._lease)

    def release(self) -> None:
        """Let go of the lease, which then lasts only for as long as the mappings do."""
        self._lease = None


def destination(manifest: Manifest, asked: str | int | torch.device | None) -> Device:
    """Call this on the caller's thread, as for `parse_options`."""
    wanted = manifest.device.partition(":")[0] if asked is None else asked
    gpu = gpu_with_uuid(manifest.gpu_uuid) if str(wanted) == "cuda" else None
    # Asked for `cuda`, each rank wants its own GPU, unless the model lies on one already.
    if gpu is not None and (asked is None or manifest.tier == "gpu"):
        return open_device(gpu)
    return open_device(wanted)


def lies_on(manifest: Manifest, device: Device) -> bool:
    if manifest.tier == "host":
        return device is HOST
    return device.name == f"cuda:{gpu_with_uuid(manifest.gpu_uuid)}"


def map_grant(grant: Grant) -> dict[str, torch.Tensor]:
    """Every tensor where it lies. No byte moves, so it needs no plan and no loop."""
    try:
        block = _source(grant).map()
    finally:
        grant.close_descriptor()
    return dict(tensors_from_block(block, decode_table(grant.table)))


async def index_grant(job: Job, grant: Grant) -> Index:
    """An index to load from. The lease ends with the job, unless tensors are mapped."""
    job.add_cleanup(grant.close_descriptor)
    return await job.run(_index, job, grant)


def _index(job: Job, grant: Grant) -> Index:
    source = _source(grant)
    job.add_cleanup(source.release)
    entries = [
        TensorEntry(name, dtype, shape, source, start, nbytes, view)
        for name, dtype, shape, start, nbytes, view in decode_table(grant.table)
    ]
    return Index(entries, [source], "resident")


def _source(grant: Grant) -> HostResident | GpuResident:
    manifest = grant.manifest
    name = f"the resident model {manifest.id}"
    if manifest.tier == "host":
        return HostResident(grant.fd, name, grant.lease)
    gpu = gpu_with_uuid(manifest.gpu_uuid)
    if gpu is None:
        raise DeviceError(
            f"{name} is on GPU {manifest.gpu_uuid}, which this process cannot see; "
            "give both the same GPU, or have the daemon load it with device='cpu'"
        )
    return GpuResident(gpu, grant.fd, manifest.size, name, grant.lease)
