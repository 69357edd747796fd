"""Where tensors go."""

import re

import torch

from streamer.errors import OptionError, quote

from .base import Device
from .cuda import CudaDevice
from .host import HOST

__all__ = ["HOST", "Device", "open_device"]

_NAME = re.compile(r"(cpu|cuda)(?::(\d{1,4}))?", re.ASCII)


def open_device(device: str | int | torch.device | Device) -> Device:
    if isinstance(device, Device):
        return device
    match = _NAME.fullmatch(f"cuda:{device}" if isinstance(device, int) else str(device))
    if match is None:
        raise OptionError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {quote(device)}")
    return HOST if match[1] == "cpu" else CudaDevice(int(match[2]) if match[2] else None)
