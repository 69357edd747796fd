"""What a load wants of a checkpoint, as plain values. `Config` says how the load runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .dtypes import DType, parse_cast
from .errors import OptionError, quote, require_type


@dataclass(frozen=True)
class Shard:
    """This rank's `torch.chunk` piece of each tensor that `dims` matches.

    `dims` maps glob patterns on names to the dimension to cut, and the first match wins. A tensor
    that matches none, or whose dimension is `None`, is loaded whole. A rank for which
    `torch.chunk` has no piece left gets an empty one.

    Example:
        >>> shard = streamer.Shard(rank, world_size, {"*.q_proj.weight": 0, "*.o_proj.weight": 1})
        >>> tensors = streamer.load("model/", shard=shard)
    """

    rank: int
    world_size: int
    dims: Mapping[str, int | None]

    def __post_init__(self) -> None:
        rank, size, dims = self.rank, self.world_size, self.dims
        if not (_is_integer(rank) and _is_integer(size) and 0 <= rank < size):
            raise OptionError(
                "a Shard needs integers with 0 <= rank < world_size, "
                f"not rank {quote(rank)} of {quote(size)}"
            )
        if not isinstance(dims, Mapping) or not all(
            isinstance(glob, str) and (dim is None or _is_integer(dim))
            for glob, dim in dims.items()
        ):
            raise OptionError(
                "dims must map glob patterns to dimensions, as in {'*.weight': 0}, "
                f"not {quote(dims)}"
            )
        object.__setattr__(self, "dims", dict(dims))


@dataclass(frozen=True, kw_only=True)
class LoadSpec:
    """The arguments of `streamer.load` that decide which values are loaded."""

    dtype: DType | None = None
    variant: str | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    verify: bool = False
    key: str | bytes | None = field(default=None, repr=False)
    shard: Shard | None = None
    version: int | None = None


def parse_spec(**arguments: Any) -> LoadSpec:
    """Check a caller's values for some of `LoadSpec`'s fields."""
    given = LoadSpec(**arguments)
    require_type(given.variant, str, "variant must be a name such as 'fp16'")
    require_type(given.verify, int, "verify must be True or False")
    require_type(given.key, (str, bytes), "key must be a str or bytes")
    require_type(given.shard, Shard, "shard must be a streamer.Shard")
    if given.version is not None and not (_is_integer(given.version) and given.version >= 0):
        raise OptionError(
            f"version must be a number that `publish` returned, not {quote(given.version)}"
        )
    return replace(
        given,
        dtype=parse_cast(arguments.get("dtype")),
        include=parse_patterns("include", given.include),
        exclude=parse_patterns("exclude", given.exclude) or (),
    )


def parse_patterns(name: str, value: Iterable[str] | None) -> tuple[str, ...] | None:
    if value is None:
        return None
    several = isinstance(value, Iterable) and not isinstance(value, str)
    patterns: tuple[Any, ...] = tuple(value) if several else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise OptionError(f"{name} must be a list of glob patterns, not {quote(value)}")
    return patterns


def chunk(whole: range, number: int, count: int) -> range:
    """The indices that `torch.chunk` gives to piece `number` of `count`."""
    length = -(-len(whole) // count)
    return whole[number * length : (number + 1) * length]


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
