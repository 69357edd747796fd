"""Where bytes go: host memory, or a GPU.

`base`, `host`, `casts`, `memory` and `pinned` need no torch. The rest do.
"""

import ctypes
import os
import re
import sys
from glob import glob
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeAlias, Union

from streamer.errors import DeviceError, OptionError, quote

from .base import Device
from .host import HOST

if TYPE_CHECKING:
    import torch

__all__ = ["HOST", "Device", "DeviceArgument", "gpu_count", "gpu_with_uuid", "open_device"]

DeviceArgument: TypeAlias = Union[str, int, "torch.device", Device]

_NAME = re.compile(r"(cpu|cuda)(?::(\d{1,4}))?", re.ASCII)


def open_device(device: DeviceArgument) -> Device:
    """Call this on the caller's thread, whose current GPU and stream the device adopts."""
    if isinstance(device, Device):
        return device
    match = _NAME.fullmatch(f"cuda:{device}" if isinstance(device, int) else str(device))
    if match is None:
        raise OptionError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {quote(device)}")
    if match[1] == "cpu":
        return HOST
    if find_spec("torch") is None:
        raise DeviceError(
            "cannot load to cuda: torch is not installed; install it, or ask for device='cpu'"
        )
    from . import cuda

    return cuda.CudaDevice(int(match[2]) if match[2] else None)


def gpu_count() -> int:
    """The GPUs that this process can use. Without a driver, it does not import torch to ask."""
    if not sys.modules.get("torch") and not (find_spec("torch") and _has_driver()):
        return 0
    from . import cuda

    return cuda.gpu_count()


def estimate_gpu_count() -> int:
    """At least `gpu_count()`, as a rule, found without importing torch or starting CUDA."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (find_spec("torch") and _has_driver()):
        return 0
    return max(1, len(glob("/dev/nvidia[0-9]*")))


def gpu_with_uuid(uuid: str | None) -> int | None:
    if not uuid or not (count := gpu_count()):
        return None
    from . import cuda

    return next((index for index in range(count) if cuda.gpu_uuid(index) == uuid), None)


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
