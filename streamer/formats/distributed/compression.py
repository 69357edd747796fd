"""The one extension that torch has: each item as a zstd stream of its own."""

from collections.abc import Iterator, Sequence

from streamer.errors import FormatError
from streamer.formats.parsing import take
from streamer.sources.base import Reader
from streamer.units import KiB, MiB

FIRST_BLOCK_BYTES = 129 * KiB
"""This much of a stream decompresses to at least its first block."""
MAX_RATIO = 32 * KiB  # The most that zstd can do: 4 bytes for a block of 128 KiB.


def is_zstd(extensions: Sequence[str]) -> bool:
    return len(extensions) == 1 and f"{extensions[0]}.".startswith("stream.zstd/1.")


def start_of(stream: bytes, nbytes: int) -> bytes:
    """Up to `nbytes` of what the start of a stream gives. Empty if it is not valid."""
    import zstandard

    try:
        return zstandard.ZstdDecompressor().stream_reader(stream).read(nbytes)
    except zstandard.ZstdError:
        return b""


def decompress(subject: str, wanted: range, stored: int, reader: Reader) -> Iterator[bytes]:
    """A range of what a stream of `stored` bytes gives. It is a `Frame.decode`."""
    import zstandard

    file, due = _File(reader, stored), len(wanted)
    try:
        stream = zstandard.ZstdDecompressor().stream_reader(file, 256 * KiB)  # type: ignore[arg-type]
        stream.seek(wanted.start)
        while due and (plain := stream.read(min(due, MiB))):
            due -= len(plain)
            while not due and file.read(MiB):  # The next frame starts after this one's end.
                pass
            yield plain
    except zstandard.ZstdError:
        pass
    if due:
        raise FormatError(f"{subject} is not valid zstd, or is too short; fetch or save it again")


class _File:
    def __init__(self, reader: Reader, nbytes: int) -> None:
        self._reader, self._left = reader, nbytes

    def read(self, nbytes: int) -> bytes:
        data = take(self._reader, min(nbytes, self._left))
        self._left -= len(data)
        return bytes(data)
