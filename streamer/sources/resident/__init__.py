"""The memory that a daemon has granted, as a source."""

from typing import TYPE_CHECKING

from streamer.devices import gpu_with_uuid
from streamer.errors import DeviceError
from streamer.protocol.attach import Grant

from .host import HostResident

if TYPE_CHECKING:
    from .gpu import GpuResident


def open_grant(grant: Grant) -> "HostResident | GpuResident":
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
    from .gpu import GpuResident

    return GpuResident(gpu, grant.fd, manifest.size, name, grant.lease)
