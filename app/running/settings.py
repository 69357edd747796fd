"""What a run was asked for."""

from dataclasses import dataclass

from streamer.config import Config
from streamer.protocol.client import DaemonClient
from streamer.spec import LoadSpec


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    source: str
    command: list[str]
    spec: LoadSpec
    config: Config
    code: bool
    client: DaemonClient
    """The daemon to ask for `streamer://`."""
    uses_daemon: bool
    """That daemon was named, so it holds any other source too."""
    host_memory: int | None
    linger: float

    @property
    def daemon(self) -> DaemonClient | None:
        return self.client if self.uses_daemon else None
