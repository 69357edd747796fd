"""The file formats. To add one, write a module that is a `Format`, and `register` it below."""

from collections.abc import Sequence
from typing import Protocol

from streamer.errors import FormatError
from streamer.sources import layouts
from streamer.sources.base import Source
from streamer.sources.base import is_web_page as is_web_page

from .index import Index
from .parsing import Context
from .pytorch import reader as pytorch
from .safetensors import reader as safetensors
from .tensorizer import reader as tensorizer

_SHORTEST_FILE = 10  # A safetensors file of no tensors.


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


def index_file(source: Source, context: Context) -> Index:
    for format in FORMATS:
        if format.matches(source.head):
            return format.read_index(source, context)
    raise FormatError(f"{source.name} {_what_instead(source)}")


def _what_instead(source: Source) -> str:
    text = source.head[:1024].removeprefix(b"\xef\xbb\xbf").lstrip()
    if source.size < _SHORTEST_FILE:
        return (
            f"is truncated: it has {source.size} bytes, and the shortest checkpoint has "
            f"{_SHORTEST_FILE}; fetch it again"
        )
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; run `git lfs pull`"
    if is_web_page(source.head):
        return "is an HTML page, not the weights; check the URL and credentials that fetched it"
    if source.head[257:262] == b"ustar":
        return (
            "is a tar archive; unpack it, or if it is in torch's first format (as torchvision's "
            "oldest weights are), load it with torch and save it again"
        )
    if source.head.startswith(b"GGUF"):
        return "is a GGUF file, which is not supported; use the model's safetensors"
    return f"is in no known format: it starts with {source.head[:16]!r}; check the path"
