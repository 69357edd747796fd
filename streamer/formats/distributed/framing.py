"""Pure: the zip archive that `torch.save` puts around each piece.

`.metadata` does not say whether a piece is transposed, so every archive's pickle must be read.
They are read from their start, in the order in which torch writes them. The directory at the end
would say nothing more, and a compressed piece would have to be decompressed whole to reach it.
"""

import struct
import zlib
from typing import NamedTuple

from streamer.formats.parsing import Crc32
from streamer.formats.pytorch.archive import MAGIC
from streamer.formats.pytorch.objects import Global, Node, PickleError, Tensor
from streamer.formats.pytorch.unpickler import UnfinishedError, unpickle
from streamer.formats.pytorch.vocabulary import Vocabulary

DESCRIPTOR_BYTES = 12
"""The start of what follows each record: a magic, its CRC-32, and the low half of its size."""
END_BYTES = 22

_LOCAL = struct.Struct("<4s22xHH")
_DESCRIPTOR = struct.Struct("<4sII")
_DESCRIPTOR_MAGIC = b"PK\7\x08"
_END_MAGIC = b"PK\5\6"
_FLOAT8_WEIGHT = "torchao.float8.fsdp_utils.WeightWithDynamicFloat8CastTensor"


class Header(NamedTuple):
    tensor: Tensor
    prefix: bytes
    """All that comes before its storage. Pieces of one shape and layout have the same."""
    big_endian: bool = False
    has_crcs: bool = False
    """torch can be told to skip checksums, and then writes zeros."""


def parse_header(data: bytes, vocabulary: Vocabulary) -> Header:
    """Raises `UnfinishedError` if the storage does not start within `data`."""
    position, tensor, order, has_crcs = 0, None, b"little", False
    while True:
        name, start = _record_at(data, position)
        if tensor is not None and name == b"data/" + tensor.storage.key.encode(errors="replace"):
            return Header(tensor, data[:start], order == b"big", has_crcs)
        if name == b"data.pkl":
            root, stop = unpickle(data, start, vocabulary)
            if type(root) is not Tensor:
                raise PickleError("it holds no tensor")
            tensor = _unwrapped(root)
        elif (stop := data.find(_DESCRIPTOR_MAGIC, start)) < 0:
            raise UnfinishedError("it ends early")
        if (position := stop + DESCRIPTOR_BYTES + 4) > len(data):
            raise UnfinishedError("it ends early")
        has_crcs |= bool(crc := crc_in(data[stop:position], stop - start))
        if has_crcs and crc != zlib.crc32(data[start:stop]):
            raise PickleError("its header fails its CRC-32 check")
        if tensor is not None and tensor.problem:
            return Header(tensor, data[:position])
        if name == b"byteorder" and (order := data[start:stop]) not in (b"little", b"big"):
            raise PickleError("its byte order is unknown")


def crc_in(descriptor: bytes, nbytes: int) -> int:
    """The CRC-32 that follows a record of `nbytes`."""
    magic, crc, size = _DESCRIPTOR.unpack_from(descriptor.ljust(DESCRIPTOR_BYTES))
    if magic != _DESCRIPTOR_MAGIC or size != nbytes & 0xFFFFFFFF:
        raise PickleError("a record does not end where it should")
    return int(crc)


def require_end(tail: bytes) -> None:
    if not tail[-END_BYTES:].startswith(_END_MAGIC):
        raise PickleError("it does not end where the metadata says")


class TrailingCrc32:
    """A `Hasher` for a record and its descriptor. Its digest is zero if the two agree."""

    def __init__(self) -> None:
        self._crc, self._last = Crc32(), b""

    def update(self, data: memoryview, /) -> None:
        if len(data) < DESCRIPTOR_BYTES:
            data = memoryview(self._last + data)
        else:
            self._crc.update(memoryview(self._last))
        self._crc.update(data[:-DESCRIPTOR_BYTES])
        self._last = bytes(data[-DESCRIPTOR_BYTES:])

    def digest(self) -> bytes:
        stored: int = _DESCRIPTOR.unpack(self._last)[1]
        return (self._crc.value ^ stored).to_bytes(4, "big")


def _unwrapped(tensor: Tensor) -> Tensor:
    """FSDP's float8 all-gather wraps each weight, and leaves its values at their full precision."""
    match tensor.parts:
        case (_, (_, Global(name), _, Node(pairs=["_tensor", Tensor() as inner, *_]))):
            return inner if name == _FLOAT8_WEIGHT else tensor
    return tensor


def _record_at(data: bytes, position: int) -> tuple[bytes, int]:
    """A record's name without its top folder, and where its bytes start."""
    if not MAGIC.startswith(data[position : position + len(MAGIC)]):
        raise PickleError("it is not what torch.save writes")
    if (name_at := position + _LOCAL.size) <= len(data):
        _, named, extra = _LOCAL.unpack_from(data, position)
        if (start := name_at + named + extra) <= len(data):
            return data[name_at : name_at + named].partition(b"/")[2], start
    raise UnfinishedError("it ends early")
