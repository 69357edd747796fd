"""Get model weights from storage into a running model, fast and unaltered.

The names in `__all__` are public, and so are `open` and `streamer.errors`. Each is imported on
first use, so that a process that only talks to the daemon does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    BudgetError,
    BusyError,
    ConflictError,
    DaemonError,
    DeadlineError,
    DeniedError,
    DeviceError,
    FormatError,
    IntegrityError,
    NotAllowedError,
    NotFoundError,
    OptionError,
    SourceError,
    StreamerError,
    StreamerWarning,
    UnauthorizedError,
    UnknownModelError,
    UnreachableError,
)

if TYPE_CHECKING:
    from .api.checkpoint import Checkpoint
    from .api.checkpoint import open as open
    from .api.client import AsyncClient, Client
    from .api.conversion import convert
    from .api.inspection import Inspection, TensorInfo, inspect
    from .api.loading import aload, astream, load, stream
    from .api.model_folders import model_folder
    from .api.reads import Read
    from .api.verification import verify
    from .config import Config
    from .integrations.transformers.pretrained import from_pretrained
    from .nn.module import load_into
    from .protocol.status import ModelStatus
    from .spec import Shard
    from .stats import MemoryUse, Stats
    from .writers.saving import save

__version__ = "0.1.0"

# `open` is left out, since `from streamer import *` would hide the builtin.
__all__ = [
    "AsyncClient",
    "BudgetError",
    "BusyError",
    "Checkpoint",
    "Client",
    "Config",
    "ConflictError",
    "DaemonError",
    "DeadlineError",
    "DeniedError",
    "DeviceError",
    "FormatError",
    "Inspection",
    "IntegrityError",
    "MemoryUse",
    "ModelStatus",
    "NotAllowedError",
    "NotFoundError",
    "OptionError",
    "Read",
    "Shard",
    "SourceError",
    "Stats",
    "StreamerError",
    "StreamerWarning",
    "TensorInfo",
    "UnauthorizedError",
    "UnknownModelError",
    "UnreachableError",
    "aload",
    "astream",
    "convert",
    "from_pretrained",
    "inspect",
    "load",
    "load_into",
    "model_folder",
    "save",
    "stream",
    "verify",
]

_HOMES = {
    "api.checkpoint": ("Checkpoint", "open"),
    "api.client": ("AsyncClient", "Client"),
    "api.conversion": ("convert",),
    "api.inspection": ("Inspection", "TensorInfo", "inspect"),
    "api.loading": ("aload", "astream", "load", "stream"),
    "api.model_folders": ("model_folder",),
    "api.reads": ("Read",),
    "api.verification": ("verify",),
    "config": ("Config",),
    "integrations.transformers.pretrained": ("from_pretrained",),
    "nn.module": ("load_into",),
    "protocol.status": ("ModelStatus",),
    "spec": ("Shard",),
    "stats": ("MemoryUse", "Stats"),
    "writers.saving": ("save",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return value
        raise AttributeError(f"module 'streamer' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "open", "__version__"]
