"""Get model weights from storage into a running model, fast and unaltered.

Only the names in `__all__` are public. Each is imported on first use, so that a process that only
talks to the daemon does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import aload, astream, load, stream
    from .client import AsyncClient, Client
    from .config import Config
    from .distributed.shard import Shard
    from .errors import (
        BudgetError,
        DaemonError,
        FormatError,
        IntegrityError,
        SourceError,
        StreamerError,
        StreamerWarning,
    )
    from .inspection import Inspection, TensorInfo, inspect
    from .integrations.module import load_into
    from .integrations.pretrained import from_pretrained
    from .integrations.side_files import model_folder
    from .stats import MemoryUse, Stats
    from .status import ModelStatus
    from .writing import save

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
    "api": ("aload", "astream", "load", "stream"),
    "client": ("AsyncClient", "Client"),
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
    "inspection": ("Inspection", "TensorInfo", "inspect"),
    "distributed.shard": ("Shard",),
    "integrations.module": ("load_into",),
    "integrations.pretrained": ("from_pretrained",),
    "integrations.side_files": ("model_folder",),
    "writing": ("save",),
    "stats": ("MemoryUse", "Stats"),
    "status": ("ModelStatus",),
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
