"""Byte counts: units, rounding, reading, printing, and grouping by size."""

import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import TypeVar

from .errors import OptionError, quote

T = TypeVar("T")

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30
PAGE = 4 * KiB

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE | re.ASCII)


def align(nbytes: int, alignment: int) -> int:
    return -(-nbytes // alignment) * alignment


def power_of_two_above(nbytes: int) -> int:
    """The least one that is at least `nbytes`."""
    return 1 << (nbytes - 1).bit_length()


def power_of_two_below(nbytes: int) -> int:
    """The greatest one that is at most `nbytes`."""
    return 1 << nbytes.bit_length() - 1


def parse_size(text: str) -> int:
    """Read `512MiB`, `8Gi` (powers of 1024) or `8G` (powers of 1000), as Kubernetes does."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise OptionError(f"{quote(text)} is not a size; write it like 512MiB, 8G or 8Gi")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(nbytes: int) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if abs(nbytes) >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes} B"


def batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Neighbours whose sizes add up to at most `limit`. A larger item is a batch by itself."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
