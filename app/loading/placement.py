"""Choosing where a model is held."""

import logging
from dataclasses import dataclass
from functools import cache

from streamer.devices import HOST, Device, gpu_count, gpu_with_uuid, open_device
from streamer.errors import DeviceError, quote

from ..logs import event


@dataclass(frozen=True)
class Placement:
    device: str
    """Where clients get the tensors."""
    holder: Device
    """Where the daemon keeps them."""
    gpu_uuid: str | None = None

    @property
    def tier(self) -> str:
        return "host" if self.holder.is_host else "gpu"


def place(asked: str) -> Placement:
    """Blocks, since the first use of a card starts CUDA."""
    device = open_device(_meaning(asked))
    if device.index is None:
        return Placement(device.name, device)
    from streamer.devices import cuda

    obstacle = _obstacle_to_sharing(device.index)
    if obstacle and asked != "auto":
        raise DeviceError(obstacle)
    # From host memory, `attach` still delivers to the card: it copies.
    return Placement(device.name, HOST if obstacle else device, cuda.gpu_uuid(device.index))


def _meaning(asked: str) -> str | int:
    if asked == "auto":
        return "cuda" if gpu_count() else "cpu"
    if not asked.startswith("GPU-"):
        return asked
    card = gpu_with_uuid(asked.removeprefix("GPU-"))
    if card is None:
        raise DeviceError(f"the daemon cannot see {quote(asked)}; ask for device='cpu'")
    return card


@cache
def _obstacle_to_sharing(card: int) -> str | None:
    from streamer.resident.gpu import prove_gpu_sharing

    try:
        prove_gpu_sharing(card)
    except (DeviceError, RuntimeError, OSError) as error:
        event("card_not_shared", logging.WARNING, device=f"cuda:{card}", message=str(error))
        return f"cuda:{card} failed its sharing test: {error}"
    return None
