"""The figures of one load."""

from dataclasses import asdict, dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """Bytes in use before the load, at its peak, and after it (or now, while it runs)."""

    before: int
    peak: int
    after: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of a load. Rates are in GB/s (10^9 bytes)."""

    done: bool
    path: str
    """How bytes travel: `direct`, `staged` (host casts), `pinned` or `gds` (GPU), or `mmap`."""
    bytes: int
    """Bytes that have reached their destination, counted as the source stores them."""
    total_bytes: int
    tensors: int
    total_tensors: int
    seconds: float
    read_bytes: int
    """Bytes that have been read, whether or not they have been copied to their destination."""
    read_seconds: float
    """Time during which at least one read was running."""
    copy_bytes: int
    copy_seconds: float
    """Time during which at least one copy out of the pool was running."""
    buffer_wait_seconds: float
    """Time during which at least one reader was waiting for a pool buffer."""
    retries: int
    host_memory: MemoryUse
    """The resident set of the process."""
    gpu_memory: MemoryUse | None
    """Memory in use on the destination GPUs, by any process. `None` for host loads."""

    @property
    def gbps(self) -> float:
        return _rate(self.bytes, self.seconds)

    @property
    def read_gbps(self) -> float:
        return _rate(self.read_bytes, self.read_seconds)

    @property
    def copy_gbps(self) -> float:
        return _rate(self.copy_bytes, self.copy_seconds)


def progress_bytes(stats: Stats) -> int:
    """The figure for a progress bar. It also counts bytes that are still in a staging buffer."""
    return max(stats.bytes, min(stats.read_bytes, stats.total_bytes))


def _rate(nbytes: int, seconds: float) -> float:
    return nbytes / seconds / 1e9 if seconds > 0 else 0.0


def stats_to_json(stats: Stats) -> dict[str, Any]:
    rates = {"gbps": stats.gbps, "read_gbps": stats.read_gbps, "copy_gbps": stats.copy_gbps}
    return asdict(stats) | rates


def stats_from_json(body: dict[str, Any]) -> Stats:
    values = known_fields(Stats, body)
    for name in ("host_memory", "gpu_memory"):
        if values[name] is not None:
            values[name] = MemoryUse(**known_fields(MemoryUse, values[name]))
    return Stats(**values)


def known_fields(record: type, body: dict[str, Any]) -> dict[str, Any]:
    """Drop what a newer daemon has added to a record."""
    return {field.name: body[field.name] for field in fields(record) if field.name in body}
