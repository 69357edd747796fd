"""Get model weights from storage into a running model, fast and unaltered.

The names in `__all__` are public, and so are `open` and `streamer.errors`. Each is imported on
first use, so that a process that only talks to the daemon does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import BudgetError as BudgetError
from .errors import BusyError as BusyError
from .errors import ConflictError as ConflictError
from .errors import DaemonError as DaemonError
from .errors import DeadlineError as DeadlineError
from .errors import DeniedError as DeniedError
from .errors import DeviceError as DeviceError
from .errors import ForbiddenError as ForbiddenError
from .errors import FormatError as FormatError
from .errors import IntegrityError as IntegrityError
from .errors import NotAllowedError as NotAllowedError
from .errors import NotFoundError as NotFoundError
from .errors import OptionError as OptionError
from .errors import SourceError as SourceError
from .errors import StreamerError as StreamerError
from .errors import StreamerWarning as StreamerWarning
from .errors import UnauthorizedError as UnauthorizedError
from .errors import UnknownModelError as UnknownModelError
from .errors import UnreachableError as UnreachableError

if TYPE_CHECKING:
    from .api.checkpoint import Checkpoint as Checkpoint
    from .api.checkpoint import open as open
    from .api.client import AsyncClient as AsyncClient
    from .api.client import Client as Client
    from .api.conversion import convert as convert
    from .api.download import download as download
    from .api.inspection import Inspection as Inspection
    from .api.inspection import TensorInfo as TensorInfo
    from .api.inspection import inspect as inspect
    from .api.loading import aload as aload
    from .api.loading import astream as astream
    from .api.loading import load as load
    from .api.loading import stream as stream
    from .api.model_folders import model_folder as model_folder
    from .api.publishing import Publisher as Publisher
    from .api.reads import Read as Read
    from .api.verification import verify as verify
    from .config import Config as Config
    from .integrations.pretrained import from_pretrained as from_pretrained
    from .nn.following.follower import Follower as Follower
    from .nn.following.follower import follow as follow
    from .nn.module import load_into as load_into
    from .protocol.status import ModelStatus as ModelStatus
    from .spec import Shard as Shard
    from .stats import MemoryUse as MemoryUse
    from .stats import Stats as Stats
    from .writers.saving import save as save

__version__ = "0.1.0"

_MODULES = {
    "api.checkpoint": ("Checkpoint", "open"),
    "api.client": ("AsyncClient", "Client"),
    "api.conversion": ("convert",),
    "api.download": ("download",),
    "api.inspection": ("Inspection", "TensorInfo", "inspect"),
    "api.loading": ("aload", "astream", "load", "stream"),
    "api.model_folders": ("model_folder",),
    "api.publishing": ("Publisher",),
    "api.reads": ("Read",),
    "api.verification": ("verify",),
    "config": ("Config",),
    "integrations.pretrained": ("from_pretrained",),
    "nn.following.follower": ("Follower", "follow"),
    "nn.module": ("load_into",),
    "protocol.status": ("ModelStatus",),
    "spec": ("Shard",),
    "stats": ("MemoryUse", "Stats"),
    "writers.saving": ("save",),
}

if not TYPE_CHECKING:
    __all__ = [name for name in globals() if name.endswith(("Error", "Warning"))]
    # `open` is left out, since `from streamer import *` would hide the builtin.
    __all__ += [name for names in _MODULES.values() for name in names if name != "open"]

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return value
        raise AttributeError(f"module 'streamer' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "open", "__version__"]
