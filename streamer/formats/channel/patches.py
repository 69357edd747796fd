"""Pure: the difference between two versions of one block, as a zstd frame of byte planes."""

from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt
import zstandard

from streamer.formats.safetensors import checksums

Bytes = npt.NDArray[np.uint8]
Buffer = bytes | bytearray | memoryview

WIDTHS = (1, 2, 4, 8)
_GAP_BYTES = 4


class Kind(IntEnum):
    WHOLE = 0
    """The block's new bytes, as they are."""
    DENSE = 1
    """New XOR old, for every element."""
    SPARSE = 2
    """The gaps between the elements that changed, and new XOR old for those."""


def digest(data: Buffer | Bytes) -> bytes:
    hasher = checksums.hasher()
    # Unlike the one-shot functions, `update` releases the GIL in every release of xxhash.
    hasher.update(data.data if isinstance(data, np.ndarray) else memoryview(data))
    return hasher.digest()


def advance(old: Bytes, new: Bytes, width: int) -> tuple[Kind, bytes] | None:
    """Make `old` equal to `new`, and return the patch that does so. `None` if they are equal."""
    # Compare whole words first, since searching a mask costs more than making it.
    before, after = old.view("<u8"), new.view("<u8")
    words = (before != after).nonzero()[0]
    if not len(words):
        return None
    if 2 * len(words) > len(before):
        kind, planes = Kind.DENSE, _planes((before ^ after).view(f"<u{width}"))
        old[:] = new
    else:
        changed = after[words]
        flips = (before[words] ^ changed).view(f"<u{width}")
        before[words] = changed
        lanes, shift = (flips != 0).nonzero()[0], 3 - WIDTHS.index(width)
        places = (words[lanes >> shift] << shift) | (lanes & (1 << shift) - 1)
        gaps = places.astype("<u4")
        gaps[1:] -= gaps[:-1]
        kind, planes = Kind.SPARSE, [*_planes(gaps), *_planes(flips[lanes])]
    stream = zstandard.ZstdCompressor(level=1).compressobj(size=sum(map(len, planes)))
    # End a zstd block after each plane, so that each gets an entropy code of its own.
    parts = [stream.compress(it) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for it in planes]
    return kind, b"".join([*parts, stream.flush()])


def apply(block: Bytes, kind: int, width: int, patch: Buffer) -> None:
    """Raises `ValueError` if the patch is malformed. Only the block's digest shows it is right."""
    if kind == Kind.WHOLE:
        block[:] = np.frombuffer(patch, np.uint8).reshape(len(block))
        return
    elements, row = block.view(f"<u{width}"), width + _GAP_BYTES * (kind == Kind.SPARSE)
    plain = inflate(patch, len(elements) * row)
    planes = np.frombuffer(plain, np.uint8).reshape(row, -1)
    flips = _joined(planes[-width:])
    if kind == Kind.DENSE:
        elements ^= flips.reshape(len(elements))
        return
    # Each call to numpy hands the GIL over, so spend none on upper planes that are all zeros.
    half = 2 * planes.shape[1]
    gaps = planes[: 2 if plain[half : 2 * half] == bytes(half) else _GAP_BYTES]
    places = _joined(gaps).cumsum(dtype=np.intp)
    if not len(places) or places[-1] >= len(elements):
        raise ValueError("it reaches past its block")
    elements[places] ^= flips


def inflate(frame: Buffer, limit: int) -> bytes:
    """One zstd frame that states its size, or `ValueError`."""
    try:
        if not 0 <= (size := zstandard.frame_content_size(frame)) <= limit:
            raise ValueError(f"it claims {size} bytes, where the limit is {limit}")
        return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None


def _planes(values: npt.NDArray[Any]) -> list[bytes]:
    columns = values.view(np.uint8).reshape(len(values), -1)
    return [np.ascontiguousarray(column).tobytes() for column in columns.T]


def _joined(planes: Bytes) -> npt.NDArray[Any]:
    rows = np.empty(planes.shape[::-1], np.uint8)
    for number, plane in enumerate(planes):
        rows[:, number] = plane
    return rows.reshape(-1).view(f"<u{len(planes)}")
