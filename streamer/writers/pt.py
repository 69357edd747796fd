"""torch's own format: a zip64 archive of one pickle, and an uncompressed member per storage."""

import io
import pickle
import struct
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from streamer.devices.tensors import to_torch
from streamer.formats.parsing import MAX_TABLE_BYTES, Crc32
from streamer.formats.pytorch.archive import IN_ZIP64, saved_start
from streamer.formats.pytorch.vocabulary import STORAGE_CLASSES
from streamer.regions import View, row_major

from .base import OutputStorage, PendingFile, require_loadable, unsupported, write_chunks

_UNTYPED = ("float", "complex", "bits", "uint16", "uint32", "uint64")

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHH10xI")
_END = struct.Struct("<4sQHH8xQQQQ 4s4xQI 4s4xHHII2x")  # zip64's, its locator, and the plain one.
_VERSION = 45
_STORED = (0, 0, 0, 0x21)  # No flags, no compression, and 1980-01-01 so that saves repeat exactly.


class PtEncoder:
    def __init__(self, storages: Sequence[OutputStorage]) -> None:
        self.storages = storages
        # No `.format_version`: given one, torch guesses offsets from its own writer's habits.
        self._small = {"data.pkl": _pickled(storages), "byteorder": b"little", "version": b"3\n"}
        sizes = {name: len(data) for name, data in self._small.items()}
        sizes |= {f"data/{number}": storage.nbytes for number, storage in enumerate(storages)}
        self._members: list[_Member] = []
        self._end = 0
        for short, nbytes in sizes.items():
            name = f"archive/{short}".encode()
            start = saved_start(self._end, name, nbytes)
            self._members.append(_Member(name, self._end, start, nbytes))
            self._end = start + nbytes
        self._crcs = [*map(zlib.crc32, self._small.values()), *[0] * len(storages)]
        directory = len(self._directory())
        require_loadable("the pickle's size", sizes["data.pkl"], MAX_TABLE_BYTES)
        require_loadable("the zip directory's size", directory, MAX_TABLE_BYTES)
        self.size = self._end + directory

    def write_storage(self, number: int, file: PendingFile) -> None:
        member, crc = self._members[len(self._small) + number], Crc32()
        write_chunks(self.storages[number], file, member.start, crc.update)
        self._crcs[len(self._small) + number] = crc.value
        file.write(member.header, memoryview(member.local_header(crc.value)))

    def write_index(self, file: PendingFile) -> None:
        for member, crc, data in zip(self._members, self._crcs, self._small.values(), strict=False):
            file.write(member.header, memoryview(member.local_header(crc) + data))
        file.write(self._end, memoryview(self._directory()))

    def _directory(self) -> bytes:
        """All that follows the last member. Its length does not depend on the CRCs."""
        listing = b"".join(map(_Member.central_header, self._members, self._crcs))
        count, length, start = len(self._members), len(listing), self._end
        zip64 = (b"PK\6\6", 44, _VERSION, _VERSION, count, count, length, start)
        plain = (b"PK\5\6", *[min(count, 0xFFFF)] * 2, min(length, IN_ZIP64), min(start, IN_ZIP64))
        return listing + _END.pack(*zip64, b"PK\6\7", start + length, 1, *plain)


class _Member(NamedTuple):
    name: bytes
    header: int
    start: int
    nbytes: int

    def local_header(self, crc: int) -> bytes:
        room = self.start - self.header - _LOCAL.size - len(self.name)
        extra, size = _zip64(self.nbytes, self.nbytes), min(self.nbytes, IN_ZIP64)
        extra += struct.pack("<2sH", b"FB", room - len(extra) - 4)  # torch's field for padding.
        fixed = _LOCAL.pack(b"PK\3\4", _VERSION, *_STORED, crc, size, size, len(self.name), room)
        return fixed + self.name + extra.ljust(room, b"\0")

    def central_header(self, crc: int) -> bytes:
        extra, size = _zip64(self.nbytes, self.nbytes, self.header), min(self.nbytes, IN_ZIP64)
        fields = (crc, size, size, len(self.name), len(extra), min(self.header, IN_ZIP64))
        return _CENTRAL.pack(b"PK\1\2", _VERSION, _VERSION, *_STORED, *fields) + self.name + extra


def _zip64(*values: int) -> bytes:
    """The extra field for those of the values that 32 bits cannot hold."""
    wide = [value for value in values if value >= IN_ZIP64]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""


class _StorageId(tuple[object, ...]):
    """Pickles as a persistent id."""


@dataclass
class _Rebuild:
    """Pickles as the call by which torch rebuilds a tensor."""

    key: int
    storage: OutputStorage
    shape: tuple[int, ...]
    view: View | None

    def __reduce__(self) -> tuple[Any, ...]:
        tensors, dtype, nbytes, _ = self.storage
        offset, stride = self.view or View(0, row_major(self.shape))
        hooks: OrderedDict[int, object] = OrderedDict()
        key, rest = str(self.key), (offset, self.shape, stride, False, hooks)
        if name := STORAGE_CLASSES.get(dtype.name):
            typed = ("storage", getattr(torch, name), key, "cpu", nbytes // dtype.itemsize)
            return torch._utils._rebuild_tensor_v2, (_StorageId(typed), *rest)
        if not dtype.name.startswith(_UNTYPED):
            raise unsupported(tensors[0].name, dtype, ".pt")
        untyped = _StorageId(("storage", torch.UntypedStorage, key, "cpu", nbytes))
        return torch._utils._rebuild_tensor_v3, (untyped, *rest, to_torch(dtype))


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> object:
        return tuple(value) if type(value) is _StorageId else None


def _pickled(storages: Sequence[OutputStorage]) -> bytes:
    calls = {
        name: _Rebuild(key, storage, shape, view)
        for key, storage in enumerate(storages)
        for name, shape, view in storage.tensors
    }
    _Pickler(file := io.BytesIO(), protocol=2).dump(calls)
    return file.getvalue()
