"""What the daemon knows of a name that follows a channel. `loading/following.py` drives it."""

import asyncio
from dataclasses import dataclass, field

from streamer.formats.channel.head import Published
from streamer.protocol.status import Failure, Following, ModelStatus

from ..schema import LoadRequest
from .model import Alias, ModelInfo


@dataclass(eq=False, kw_only=True)
class Follow:
    name: str
    request: LoadRequest
    order: int
    """That of all its loads, so that any later request for the name wins over them."""
    flagged: bool = False
    """It comes from `--follow`, and so outlives a restart only if the flag does."""
    newest: Published | None = None
    skipped: Published | None = None
    """The newest version at the time of a rollback, which is not to be loaded again."""
    error: Failure | None = None
    task: asyncio.Task[None] | None = None
    tried: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once a first version has loaded or failed, or the following has ended."""

    def held(self, holder: Alias | None) -> Published | None:
        """What the name holds of this channel, by whatever spelling it was loaded."""
        info: ModelInfo | None = holder.model.info if holder else None
        if info is None or info.version is None:
            return None
        is_ours = self.newest is not None and self.newest.channel_id == info.channel_id
        is_ours |= info.origin == self.request.origin
        return Published(info.version, info.channel_id, info.writer) if is_ours else None

    def status(self, holder: Alias | None) -> Following:
        newest, held = self.newest or Published(0, None), self.held(holder)
        behind = newest.version
        if held and held.channel_id == newest.channel_id:
            is_twin = held.version == newest.version and held.writer not in (None, newest.writer)
            behind = max(int(is_twin), newest.version - held.version)
        return Following(
            channel=self.request.summary,
            newest=newest.version or None,
            behind=behind,
            rolled_back=self.skipped is not None,
            error=self.error,
        )

    def waiting_status(self) -> ModelStatus:
        """The record of a name that has no weights yet, and so no id."""
        return ModelStatus(
            id="",
            name=self.name,
            source=self.request.redacted,
            state="loading",
            device=self.request.device,
            tier="host",
            bytes=0,
            tensors=0,
            clients=0,
            waiting_for="a first version from its channel",
            following=self.status(None),
        )
