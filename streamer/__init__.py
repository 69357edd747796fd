"""Get model weights from storage into a running model, fast and unaltered.

Only the names in `__all__` are public. Each is imported on first use, so that a process that only
talks to the daemon does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api.client import AsyncClient, Client
    from .api.inspection import Inspection, TensorInfo, inspect
    from .api.loading import aload, astream, load, stream
    from .api.model_folders import model_folder
    from .config import Config
    from .errors import (
        BudgetError,
        DaemonError,
        FormatError,
        IntegrityError,
        SourceError,
        StreamerError,
        StreamerWarning,
    )
    from .integrations.transformers.pretrained import from_pretrained
    from .nn.module import load_into
    from .protocol.status import ModelStatus
    from .spec import Shard
    from .stats import MemoryUse, Stats
    from .writers import save

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "BudgetError",
    "Client",
    "Config",
    "DaemonError",
    "FormatError",
    "Inspection",
    "IntegrityError",
    "MemoryUse",
    "ModelStatus",
    "Shard",
    "SourceError",
    "Stats",
    "StreamerError",
    "StreamerWarning",
    "TensorInfo",
    "aload",
    "astream",
    "from_pretrained",
    "inspect",
    "load",
    "load_into",
    "model_folder",
    "save",
    "stream",
]

_HOMES = {
    "api.loading": ("aload", "astream", "load", "stream"),
    "api.client": ("AsyncClient", "Client"),
    "config": ("Config",),
    "errors": (
        "BudgetError",
        "DaemonError",
        "FormatError",
        "IntegrityError",
        "SourceError",
        "StreamerError",
        "StreamerWarning",
    ),
    "api.inspection": ("Inspection", "TensorInfo", "inspect"),
    "spec": ("Shard",),
    "nn.module": ("load_into",),
    "integrations.transformers.pretrained": ("from_pretrained",),
    "api.model_folders": ("model_folder",),
    "writers": ("save",),
    "stats": ("MemoryUse", "Stats"),
    "protocol.status": ("ModelStatus",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return value
        raise AttributeError(f"module 'streamer' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
