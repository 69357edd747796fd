"""Many small records, kept as a list for each field.

A checkpoint can have 100,000 tensors. A lasting record for each of them would set off a full
garbage collection, which takes longer than planning the load.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, TypeVar, overload

Row = TypeVar("Row", bound=tuple[Any, ...])


class Columns(Sequence[Row]):
    """A sequence of named tuples, each of which is made anew when it is read.

    A column is a list, or is `Columns` itself.
    """

    __slots__ = ("_kind", "columns")

    def __init__(self, kind: type[Row], *columns: Sequence[Any]) -> None:
        self._kind, self.columns = kind, columns

    @classmethod
    def of(cls, kind: type[Row], rows: Sequence[Row]) -> "Columns[Row]":
        if type(rows) is Columns:
            return rows
        return cls(kind, *(column(rows, field) for field in _fields(kind)))

    @classmethod
    def joined(cls, kind: type[Row], parts: Sequence[Sequence[Row]]) -> "Columns[Row]":
        pieces = ([column(part, field) for part in parts] for field in _fields(kind))
        return cls(kind, *(list(chain.from_iterable(it)) for it in pieces))

    def __len__(self) -> int:
        return len(self.columns[-1])

    def __iter__(self) -> Iterator[Row]:
        # Skip the named tuple's constructor, a Python function that takes three times as long.
        return map(tuple.__new__, repeat(self._kind), zip(*self.columns, strict=True))

    @overload
    def __getitem__(self, at: int) -> Row: ...
    @overload
    def __getitem__(self, at: slice) -> "Columns[Row]": ...
    def __getitem__(self, at: int | slice) -> "Row | Columns[Row]":
        fields: list[Any] = [column[at] for column in self.columns]
        if isinstance(at, slice):
            return Columns(self._kind, *fields)
        return tuple.__new__(self._kind, fields)


def column(rows: Iterable[object], path: str) -> Sequence[Any]:
    """One attribute of every row, such as `entry.name`. It may be the rows' own list."""
    if type(rows) is not Columns:
        return list(map(attrgetter(path), rows))
    field, _, rest = path.partition(".")
    found = rows.columns[_fields(rows._kind).index(field)]
    return column(found, rest) if rest else found


def fields_of(rows: Sequence[object], *paths: str) -> Iterator[tuple[Any, ...]]:
    """Two or more attributes of each row, without making the rows."""
    if type(rows) is not Columns:
        return map(attrgetter(*paths), rows)
    return zip(*[column(rows, path) for path in paths], strict=True)


def take(rows: Sequence[Any], numbers: Sequence[int]) -> Sequence[Any]:
    """The rows that have these numbers, in that order."""
    if type(rows) is Columns:
        return Columns(rows._kind, *(take(it, numbers) for it in rows.columns))
    return list(map(rows.__getitem__, numbers))


def _fields(kind: Any) -> tuple[str, ...]:
    return kind._fields  # type: ignore[no-any-return]
