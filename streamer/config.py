"""How a load runs, as opposed to what it loads."""

import math
import os
from dataclasses import dataclass

from .errors import OptionError, quote, require_type
from .units import KiB, MiB


class _Default(int):
    """A count that the caller did not give. It reads as any other, and survives `replace`."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Tuning for a load. The defaults need none.

    Example:
        >>> config = streamer.Config(cache_dir="/var/cache/models", deadline=600)
        >>> tensors = streamer.load("s3://models/llama/", config=config)
    """

    readers: int | None = None
    """Ranges read at once. `None` chooses by the kind of source."""
    chunk_bytes: int = 16 * MiB
    """The longest range in one request."""
    staging_bytes: int = 256 * MiB
    """The size of the buffer pool, which also bounds the read-ahead of `stream`."""
    timeout: float = 30.0
    """Seconds that one network read may stay silent."""
    deadline: float | None = None
    """Seconds for the whole load."""
    retries: int = _Default(7)
    """Further attempts at a range after its first. Progress, on any range, resets the count.

    Unless it is given, a server that throttles is also waited for, for at least 90 seconds.
    """
    cache_dir: str | os.PathLike[str] | None = None
    """A folder that keeps remote bytes for later loads. Processes may share it."""
    cache_bytes: int | None = None
    """The most that `cache_dir` holds. `None` is half of the room on its disk."""
    refresh: bool = False
    """Read the origin again, even if a cache or a daemon holds what looks like this version."""
    gds: bool = False
    """Read local files into GPU memory with GPUDirect Storage."""

    def __post_init__(self) -> None:
        if self.readers is not None:
            _require_count("readers", self.readers, 1)
        _require_count("chunk_bytes", self.chunk_bytes, 4 * KiB)
        _require_count("staging_bytes", self.staging_bytes, 8 * KiB)
        _require_count("retries", self.retries, 0)
        _require_seconds("timeout", self.timeout)
        if self.deadline is not None:
            _require_seconds("deadline", self.deadline)
        if self.cache_dir is not None:
            _require_path("cache_dir", self.cache_dir)
        if self.cache_bytes is not None:
            _require_count("cache_bytes", self.cache_bytes, 1)
            if self.cache_dir is None:
                raise OptionError("cache_bytes bounds the cache, so it needs cache_dir too")
        for name, value in (("refresh", self.refresh), ("gds", self.gds)):
            if not isinstance(value, bool):
                raise OptionError(f"{name} must be True or False, not {quote(value)}")


def parse_config(config: Config | None) -> Config:
    require_type(config, Config, "config must be a streamer.Config")
    return config or Config()


def given_retries(config: Config) -> int | None:
    """`config.retries` if the caller chose it, even if that choice is the default's number."""
    return None if isinstance(config.retries, _Default) else config.retries


def _require_path(name: str, value: object) -> None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path or "://" in path:
        raise OptionError(f"{name} must be the path of a local folder")


def _require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise OptionError(f"{name} must be an integer of at least {least}, not {quote(value)}")


def _require_seconds(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise OptionError(f"{name} must be a positive number of seconds, not {quote(value)}")
