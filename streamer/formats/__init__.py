"""The file formats. To add one, write a module that is a `Format`, and `register` it below."""

from collections.abc import Sequence
from typing import Protocol

from streamer.errors import FormatError
from streamer.sources import layouts
from streamer.sources.base import Source
from streamer.sources.base import is_web_page as is_web_page

from . import foreign
from .distributed import reader as distributed
from .distributed.names import DATA_SUFFIX
from .index import Index
from .parsing import Context
from .pytorch import reader as pytorch
from .safetensors import reader as safetensors
from .tensorizer import reader as tensorizer

_SHORTEST_FILE = 10  # A safetensors file of no tensors.

READABLE = foreign.Kind("a file of weights", "name the one to load, or give a list of files")


class Format(Protocol):
    """Says where a file's tensors lie. It reads no weights, and imports no torch."""

    @property
    def SUFFIXES(self) -> Sequence[str]:
        """They find its files in a folder. One that cannot be listed is asked for `model.EXT`."""

    def matches(self, head: bytes) -> bool:
        """Whether a file that starts with these bytes (up to 64 KiB) is in this format."""

    def read_index(self, source: Source, context: Context) -> Index:
        """Read the headers with `source.read`, on a worker thread, or raise `FormatError`.

        Later stages trust the index, so check that every entry lies within its file.
        """


FORMATS: list[Format] = []
"""A file is read by the first that matches it, whatever its suffix."""


def register(format: Format) -> None:
    FORMATS.append(format)
    layouts.add_suffixes(format.SUFFIXES)


register(safetensors)  # First, since it has no magic, and its length may look like another's.
register(tensorizer)
register(pytorch)
register(distributed)


def format_of(head: bytes) -> Format | None:
    return next((format for format in FORMATS if format.matches(head)), None)


def kind_of(source: Source) -> foreign.Kind | None:
    """What a file seems to be, from its head alone. `None` if it is unknown, or has no tensors."""
    if source.name.endswith(DATA_SUFFIX):  # It is many torch files end to end, each with one piece.
        return foreign.DISTRIBUTED
    if (format := format_of(source.head)) is None:
        return foreign.identify(source.name, source.head)
    if format is distributed:
        return foreign.DISTRIBUTED
    if format is pytorch and source.head.startswith(b"PK"):
        if b"/data.pkl" not in source.head:
            return foreign.identify(source.name, source.head)
        if source.size == len(source.head) and b"/data/" not in source.head:
            return None
    return READABLE


def index_file(source: Source, context: Context) -> Index:
    format = format_of(source.head)
    if format is None or source.name.endswith(DATA_SUFFIX):
        raise FormatError(f"{source.name} {_what_instead(source)}")
    index = format.read_index(source, context)
    if kind := foreign.doubt_about(source.name):
        context.job.warn(f"{source.name} is named as {kind}")
    return index


def _what_instead(source: Source) -> str:
    if kind := kind_of(source):
        return f"is {kind}"
    if source.size < _SHORTEST_FILE:
        return (
            f"is truncated: it has {source.size} bytes, and the shortest checkpoint has "
            f"{_SHORTEST_FILE}; fetch it again"
        )
    return (
        f"is in no known format: it starts with {source.head[:16]!r}; name a safetensors, torch "
        "or tensorizer file"
    )
