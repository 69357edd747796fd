"""One set of weights in the daemon, and the names that requests have given it."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from streamer.errors import ConflictError, StreamerError, error_for, quote
from streamer.protocol.status import Failure, ModelStatus
from streamer.stats import Stats

from ..schema import LoadRequest
from .budget import Allocation
from .progress import Progress

_FILES_SECONDS = 5.0  # How long the reply to a load waits for the small files, after the weights.


class NamesOthers(str):
    """A warning that quotes other names than its own, and so is not for a scoped token."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What never changes about a model."""

    id: str
    source: str | list[str]
    origin: str
    """As `LoadRequest.origin`."""
    device: str
    """Where clients get the tensors."""
    gpu_uuid: str | None
    bytes: int
    tensors: int
    verified: bool
    version: int | None = None
    channel_id: str | None = None
    writer: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """As `LoadRequest.options`, to load it again for a rollback."""
    weak: bool = False
    """Its source could give other bytes under this id."""

    @property
    def was_uploaded(self) -> bool:
        """A publisher sent it straight here, so it has no origin."""
        return isinstance(self.source, str) and self.source.startswith("streamer://")


@dataclass(eq=False, kw_only=True)
class Files:
    """A folder's config, tokenizer and other small files, encoded. Names of one model share it."""

    allocation: Allocation
    digest: str
    code: bool
    owners: int = 0


@dataclass
class Loading:
    progress: Progress
    task: asyncio.Task[None]
    allocation: Allocation
    fallbacks: dict[object, LoadRequest] = field(default_factory=dict)
    """Requests that joined this load, the latest last. They are tried if its source fails."""


@dataclass(eq=False, kw_only=True)
class Model:
    """Goes from loading to ready or failed, once. Only the registry changes it."""

    info: ModelInfo
    tier: str
    loading: Loading | None = None
    allocation: Allocation | None = None
    """Set once it is ready."""
    error: StreamerError | None = None
    stats: Stats | None = None
    freshness: int = 0
    """As `freshness_of` its files, when it was loaded."""
    digest: str | None = None
    """Of its tensors, if `info.weak`. It is worked out just after the load."""
    used_unnamed: bool = False
    """A request without a name has asked for it, and so knows it only by its id."""
    leases: int = 0
    last_used: float = field(default_factory=time.monotonic)

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        return "failed" if self.error else "ready" if self.allocation else "loading"

    @property
    def clients(self) -> int:
        """The attached clients. Those of an earlier daemon cannot be counted, so show as one."""
        segment = self.allocation.segment if self.allocation else None
        return self.leases or int(segment is not None and segment.is_lent())


@dataclass(eq=False, kw_only=True)
class PendingRequest:
    """A load request whose headers are still being read, so that it has no model yet."""

    name: str | None
    source: str
    order: int
    task: asyncio.Task[None]
    progress: Progress
    began: float = field(default_factory=time.monotonic)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    overtaken_by: str | None = None
    """The id that a later request has put under the name."""


@dataclass(eq=False, kw_only=True)
class Alias:
    """A name of a model. A model can have several, and is unloaded with the last of them."""

    name: str
    model: Model
    order: int
    """Of two requests for one name, the later wins, whichever load ends first."""
    pinned: bool = False
    temporary: bool = False
    """An id that names a model only for its load. It goes once the model is ready under a name."""
    polled: bool = False
    """True for `wait=false`. A failed load stays listed, so that the client can poll for it."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when its model is ready or has failed, or when it is unloaded first."""
    cancelled: bool = False
    warnings: list[str] = field(default_factory=list)
    """The warnings of the latest request for this name. The list grows until the load ends."""
    cause: str = "load"
    """As `Move.cause`."""
    kept: bool = False
    """The name has moved on, and this holds its previous weights for a rollback."""
    leases: int = 0
    """Those of its model's leases that were taken through it."""
    files: Files | None = None
    reading: asyncio.Task[None] | None = None
    """The latest read of its files."""
    serving: asyncio.Task[None] | None = None
    """The latest request that wants those files, which ends soon after their read."""

    @property
    def is_id(self) -> bool:
        return self.name == self.model.id

    @property
    def error(self) -> StreamerError | None:
        if self.cancelled:
            return ConflictError(f"the load of {quote(self.name)} was cancelled or overtaken")
        return self.model.error and error_for(self.model.error.code, str(self.model.error))

    def matches(self, request: LoadRequest) -> bool:
        """Whether that request would put this name on some version of this model's source."""
        same_name = self.name == (request.name or self.model.id)
        return same_name and self.model.info.origin == request.origin

    async def wait_until_ready(self) -> None:
        """Wait until the model is ready, or raise why it will not be."""
        await self.ended.wait()
        if error := self.error:
            raise error

    async def wait_for_files(self) -> None:
        while self.reading and not self.reading.done():
            await asyncio.wait([self.reading])

    async def wait_until_whole(self) -> None:
        """Give the files a while, so that a caller who hears `ready` may stop the origin."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FILES_SECONDS):
                while self.serving and not self.serving.done() and not self.error:
                    await asyncio.wait([self.serving])

    def status(self) -> ModelStatus:
        model, info, error = self.model, self.model.info, self.error
        progress = model.loading.progress if model.loading else None
        return ModelStatus(
            id=info.id,
            name=info.id if self.kept else self.name,
            version=info.version,
            source=info.source,
            state="failed" if error else model.state,
            device=info.device,
            tier=model.tier,
            bytes=info.bytes,
            tensors=info.tensors,
            clients=model.clients,
            pinned=self.pinned,
            verified=info.verified,
            warnings=tuple(dict.fromkeys(self.warnings)),
            stats=progress.stats() if progress else model.stats,
            waiting_for=progress.waiting_for if progress and not error else None,
            error=Failure(code=error.code, message=str(error)) if error else None,
        )
