"""What the daemon says of a model."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from streamer.stats import Stats, known_fields, stats_from_json, stats_to_json


@dataclass(frozen=True, kw_only=True)
class Failure:
    code: str
    message: str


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


def status_to_json(status: ModelStatus) -> dict[str, Any]:
    # Not `asdict(status)`, whose deep copies take long for hundreds of models.
    stats, error = status.stats, status.error
    return vars(status) | {
        "stats": stats and stats_to_json(stats),
        "error": error and asdict(error),
    }


def status_from_json(body: dict[str, Any]) -> ModelStatus:
    values = known_fields(ModelStatus, body)
    if values.get("stats"):
        values["stats"] = stats_from_json(values["stats"])
    values["warnings"] = tuple(values.get("warnings", ()))
    if values.get("error"):
        values["error"] = Failure(**known_fields(Failure, values["error"]))
    return ModelStatus(**values)
