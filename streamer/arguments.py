"""Reading the `source` argument. The client shares this, so it needs no torch."""

import os
from collections.abc import Iterable

from .errors import OptionError

SourceArgument = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def parse_source(source: SourceArgument) -> list[str]:
    single = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    try:
        names = [os.fsdecode(item) for item in ([source] if single else source)]  # type: ignore
    except TypeError:
        names = []
    if not names or not all(names):
        raise OptionError("source must be a path, a URL or a list of them, and not empty")
    return names
