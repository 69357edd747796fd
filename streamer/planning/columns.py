"""Many small records, kept as a list for each field.

A checkpoint can have 100,000 tensors. A lasting record for each of them at every stage would set
off full garbage collections, which take longer than the planning itself.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeVar, overload

Row = TypeVar("Row", bound=tuple[Any, ...])


class Columns(Sequence[Row]):
    """A sequence of named tuples, each of which is made anew when it is read."""

    def __init__(self, kind: type[Row], *columns: list[Any]) -> None:
        self._kind, self.columns = kind, columns

    @classmethod
    def of(cls, kind: type[Row], rows: Sequence[Row]) -> "Columns[Row]":
        if isinstance(rows, Columns):
            return rows
        fields = range(len(kind.__annotations__))
        return cls(kind, *(list(map(itemgetter(field), rows)) for field in fields))

    def take(self, numbers: Sequence[int]) -> "Columns[Row]":
        return Columns(self._kind, *(list(map(it.__getitem__, numbers)) for it in self.columns))

    def __len__(self) -> int:
        return len(self.columns[0])

    def __iter__(self) -> Iterator[Row]:
        # Skip the named tuple's constructor, a Python function that takes three times as long.
        return map(tuple.__new__, repeat(self._kind), zip(*self.columns, strict=True))

    @overload
    def __getitem__(self, at: int) -> Row: ...
    @overload
    def __getitem__(self, at: slice) -> "Columns[Row]": ...
    def __getitem__(self, at: int | slice) -> "Row | Columns[Row]":
        fields = [column[at] for column in self.columns]
        if isinstance(at, slice):
            return Columns(self._kind, *fields)
        return tuple.__new__(self._kind, fields)
