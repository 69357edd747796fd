"""Making named tuples by the ten thousand."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any, TypeVar

Record = TypeVar("Record", bound=tuple[Any, ...])


def records(kind: type[Record], *columns: Iterable[object]) -> list[Record]:
    """One for each row of the shortest column. Give every field, even those with defaults.

    A named tuple's own constructor is a Python function, and takes three times as long.
    """
    return list(map(tuple.__new__, repeat(kind), zip(*columns, strict=False)))
