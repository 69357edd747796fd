"""The client's side of residency: from a granted descriptor to tensors."""

import torch

from streamer.devices import HOST, Device, gpu_with_uuid, open_device
from streamer.devices.tensors import tensors_from_block
from streamer.protocol.attach import Grant, Manifest
from streamer.protocol.table import decode_table
from streamer.sources.resident import map_ready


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
        block = map_ready(grant)
    finally:
        grant.close_descriptor()
    return dict(tensors_from_block(block, decode_table(grant.table)))
