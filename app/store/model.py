"""One set of weights in the daemon, and the names that requests have put on it."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Literal

from streamer.errors import ConflictError, StreamerError, error_for, quote
from streamer.protocol.status import Failure, ModelStatus
from streamer.runtime.meter import Meter
from streamer.stats import Stats

from ..schema import LoadRequest
from .budget import Holding


@dataclass(frozen=True, kw_only=True)
class Facts:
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


@dataclass
class Loading:
    meter: Meter
    task: asyncio.Task[None]
    spares: dict[object, LoadRequest] = field(default_factory=dict)
    """Requests that joined it, one for each way to the source, the latest last."""


@dataclass(eq=False, kw_only=True)
class Model:
    """Goes from loading to ready or failed, once. Only the registry changes it."""

    facts: Facts
    tier: str
    loading: Loading | None = None
    holding: Holding | None = None
    """Set once it is ready."""
    error: StreamerError | None = None
    stats: Stats | None = None
    leases: int = 0
    last_used: float = field(default_factory=time.monotonic)

    @property
    def id(self) -> str:
        return self.facts.id

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        return "failed" if self.error else "ready" if self.holding else "loading"

    @property
    def clients(self) -> int:
        """Those of an earlier daemon cannot be told apart, and count as one."""
        segment = self.holding.segment if self.holding else None
        return self.leases or int(segment is not None and segment.is_lent())


@dataclass(eq=False, kw_only=True)
class Enquiry:
    """A request for a name, while its headers are being read and it has no model yet."""

    name: str | None
    order: int
    task: asyncio.Task[None]
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    overtaken_by: str | None = None
    """The id that a later request has put under the name."""


@dataclass(eq=False, kw_only=True)
class Label:
    name: str
    model: Model
    order: int
    """Of two requests for one name, the later wins, whichever load ends first."""
    pinned: bool = False
    polled: bool = False
    """Someone will ask after it, so a failure stays listed."""
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when its model is ready or has failed, or when it is unloaded first."""
    cancelled: bool = False
    warnings: list[str] = field(default_factory=list)
    """Those of the latest request for this name. It may grow until the load ends."""

    @property
    def error(self) -> StreamerError | None:
        if self.cancelled:
            return ConflictError(f"the load of {quote(self.name)} was cancelled or overtaken")
        return self.model.error and error_for(self.model.error.code, str(self.model.error))

    def answers_to(self, request: LoadRequest) -> bool:
        """Whether that request would put this name on some version of this model's source."""
        same_source = self.model.facts.origin == request.origin
        return same_source and self.name == (request.name or self.model.id)

    async def outcome(self) -> None:
        """Wait until the model is ready, or raise why it will not be."""
        await self.settled.wait()
        if error := self.error:
            raise error

    def status(self) -> ModelStatus:
        model, facts, error = self.model, self.model.facts, self.error
        return ModelStatus(
            id=facts.id,
            name=self.name,
            source=facts.source,
            state="failed" if error else model.state,
            device=facts.device,
            tier=model.tier,
            bytes=facts.bytes,
            tensors=facts.tensors,
            clients=model.clients,
            pinned=self.pinned,
            verified=facts.verified,
            warnings=tuple(self.warnings),
            stats=model.loading.meter.snapshot() if model.loading else model.stats,
            error=Failure(code=error.code, message=str(error)) if error else None,
        )
