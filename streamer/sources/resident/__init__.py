"""The memory that a daemon has granted, as a source."""

import os
from typing import TYPE_CHECKING

from streamer.devices import gpu_with_uuid
from streamer.devices.memory import Memory, map_private
from streamer.errors import DeviceError
from streamer.protocol.attach import Grant
from streamer.runtime.job import Job

from .host import ArrivingResident, HostResident

if TYPE_CHECKING:
    from .gpu import GpuResident


__all__ = ["ArrivingResident", "map_ready", "open_grant"]


def open_grant(job: Job, grant: Grant) -> "ArrivingResident | HostResident | GpuResident":
    if grant.manifest.loading:
        return ArrivingResident(job, grant, f"the resident model {grant.manifest.id}")
    return _open_ready(grant)


def _open_ready(grant: Grant) -> "HostResident | GpuResident":
    manifest = grant.manifest
    assert not manifest.loading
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


def map_ready(grant: Grant) -> Memory:
    """The whole model. On the host it opens no source, whose first read would slow an attach."""
    if grant.manifest.tier == "host":
        return map_private(grant.fd, os.fstat(grant.fd).st_size, grant.lease)
    return _open_ready(grant).map()
