"""Telling a file's format by its bytes. Each format is a function from a source to an index."""

from streamer.errors import FormatError
from streamer.sources.base import Source
from streamer.sources.base import is_web_page as is_web_page

from .index import Index
from .pytorch import legacy as torch_legacy
from .pytorch import zip as torch_zip
from .reading import Reading
from .safetensors import reader as safetensors
from .tensorizer import reader as tensorizer

_SHORTEST_FILE = 10  # A safetensors file of no tensors.


def index_file(source: Source, reading: Reading) -> Index:
    # safetensors comes first: it has no magic, and its length may look like another's.
    for kind in (safetensors, tensorizer, torch_zip, torch_legacy):
        if kind.matches(source.head):
            index: Index = kind.read_index(source, reading)
            return index
    raise FormatError(f"{source.name} {_what_instead(source)}")


def _text(head: bytes) -> bytes:
    return head[:1024].removeprefix(b"\xef\xbb\xbf").lstrip()


def _what_instead(source: Source) -> str:
    if source.size < _SHORTEST_FILE:
        return (
            f"is truncated: it has {source.size} bytes, and the shortest checkpoint has "
            f"{_SHORTEST_FILE}; fetch it again"
        )
    if _text(source.head).startswith(b"version https://git-lfs"):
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
