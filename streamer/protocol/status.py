"""What the daemon says of a model."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from streamer.stats import Stats, known_fields, stats_from_json, stats_to_json


@dataclass(frozen=True, kw_only=True)
class Failure:
    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Following:
    """How a name keeps up with its channel."""

    channel: str
    newest: int | None
    """The channel's newest version, when it last answered."""
    behind: int
    """How many versions the name is behind that one."""
    rolled_back: bool = False
    """The name stays where a rollback put it, until the channel has a newer version."""
    error: Failure | None = None
    """Why the channel, or its newest version, cannot be read."""


@dataclass(frozen=True, kw_only=True)
class Move:
    """One entry of a name's history: the weights that the name was given."""

    id: str
    source: str | list[str]
    version: int | None
    cause: str
    """`load`, `alias`, `rollback`, `follow` or `publish`."""
    time: float
    """In seconds since the epoch."""
    resident: bool
    """The daemon holds those weights now."""


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    id: str
    name: str
    source: str | list[str]
    """As it was asked for, less any credentials and query string."""
    state: Literal["loading", "ready", "failed"]
    device: str
    """Where `attach` puts its tensors."""
    tier: str
    """Where the daemon holds it: `host` or `gpu`."""
    bytes: int
    tensors: int
    clients: int
    """Attachments that are still open."""
    pinned: bool = False
    """It is never moved or evicted to make room."""
    verified: bool = False
    """It was loaded with `verify`, and a checksum covers every tensor."""
    warnings: tuple[str, ...] = ()
    """What a direct load would have warned of."""
    stats: Stats | None = None
    """`None` for a model adopted from an earlier daemon."""
    error: Failure | None = None
    waiting_for: str | None = None
    """What holds up its load, such as its turn or a silent source. `None` while bytes arrive."""
    version: int | None = None
    """The number that `publish` returned, for weights from a channel."""
    previous: str | None = None
    """The id that the name had before, while the daemon keeps it resident for a rollback."""
    following: Following | None = None


def status_to_json(status: ModelStatus) -> dict[str, Any]:
    # Not `asdict(status)`, whose deep copies take long for hundreds of models.
    stats, error = status.stats, status.error
    return vars(status) | {
        "stats": stats and stats_to_json(stats),
        "error": error and asdict(error),
        "following": status.following and asdict(status.following),
    }


def status_from_json(body: dict[str, Any]) -> ModelStatus:
    values = known_fields(ModelStatus, body)
    if values.get("stats"):
        values["stats"] = stats_from_json(values["stats"])
    values["warnings"] = tuple(values.get("warnings", ()))
    if values.get("following"):
        values["following"] = following_from_json(values["following"])
    return ModelStatus(**_with_failure(values))


def following_from_json(body: dict[str, Any]) -> Following:
    return Following(**_with_failure(known_fields(Following, body)))


def _with_failure(values: dict[str, Any]) -> dict[str, Any]:
    error = values.get("error")
    return values | {"error": error and Failure(**known_fields(Failure, error))}
