"""Which piece of each tensor a rank wants."""

from collections.abc import Mapping
from dataclasses import dataclass

from .errors import OptionError, quote


@dataclass(frozen=True)
class Shard:
    """This rank's `torch.chunk` piece of each tensor that `dims` matches.

    `dims` maps glob patterns on names to the dimension to cut, and the first match wins. A tensor
    that matches none, or whose dimension is `None`, is loaded whole. A rank for which
    `torch.chunk` has no piece left gets an empty one.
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


def chunk(whole: range, number: int, count: int) -> range:
    """The indices that `torch.chunk` gives to piece `number` of `count`."""
    length = -(-len(whole) // count)
    return whole[number * length : (number + 1) * length]


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
