"""torch's own format: a pickle that describes the tensors, and a zip entry for each storage."""

import io
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from streamer.devices.tensors import to_torch
from streamer.formats.hashers import Crc32
from streamer.formats.limits import MAX_TABLE_BYTES
from streamer.formats.pytorch.zip_directory import saved_alignment
from streamer.regions import View, row_major

from . import zip
from .layout import Layout, pour, require_loadable, unsupported
from .records import Member, Record
from .store import Draft

_TYPED_STORAGES = {
    torch.bool: torch.BoolStorage,
    torch.uint8: torch.ByteStorage,
    torch.int8: torch.CharStorage,
    torch.int16: torch.ShortStorage,
    torch.int32: torch.IntStorage,
    torch.int64: torch.LongStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
    torch.float32: torch.FloatStorage,
    torch.float64: torch.DoubleStorage,
    torch.complex64: torch.ComplexFloatStorage,
    torch.complex128: torch.ComplexDoubleStorage,
}
_UNTYPED = ("float", "complex", "bits", "uint16", "uint32", "uint64")


class PtLayout(Layout):
    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        # No `.format_version`: given one, torch guesses offsets from its own writer's habits.
        self._small = {"data.pkl": _pickled(records), "byteorder": b"little", "version": b"3\n"}
        sizes = {name: len(data) for name, data in self._small.items()}
        sizes |= {f"data/{number}": record.nbytes for number, record in enumerate(records)}
        self._entries: list[zip.ZipEntry] = []
        end = 0
        for name, nbytes in sizes.items():
            self._entries.append(zip.place(f"archive/{name}", nbytes, end, saved_alignment(nbytes)))
            end = self._entries[-1].offset + nbytes
        self._crcs = [*map(zlib.crc32, self._small.values()), *[0] * len(records)]
        self._end = end
        directory = len(zip.directory(self._entries, self._crcs))
        require_loadable("the pickle's size", sizes["data.pkl"], MAX_TABLE_BYTES)
        require_loadable("the zip directory's size", directory, MAX_TABLE_BYTES)
        self.size = end + directory

    def write_record(self, number: int, draft: Draft) -> None:
        entry, crc = self._entries[len(self._small) + number], Crc32()
        pour(self.records[number], draft, entry.offset, crc.update)
        value = self._crcs[len(self._small) + number] = int.from_bytes(crc.digest())
        draft.write(entry.header_offset, memoryview(zip.local_header(entry, value)))

    def write_framing(self, draft: Draft) -> None:
        for number, data in enumerate(self._small.values()):
            header = zip.local_header(self._entries[number], self._crcs[number])
            draft.write(self._entries[number].header_offset, memoryview(header + data))
        draft.write(self._end, memoryview(zip.directory(self._entries, self._crcs)))


@dataclass
class _Storage:
    persistent_id: tuple[object, ...]


@dataclass
class _Tensor:
    """Pickles as the call by which torch rebuilds a tensor."""

    number: int
    record: Record
    member: Member

    def __reduce__(self) -> tuple[Any, ...]:
        name, shape, view = self.member
        dtype, nbytes = self.record.dtype, self.record.nbytes
        offset, stride = view or View(0, row_major(shape))
        hooks: OrderedDict[int, object] = OrderedDict()
        key, rest = str(self.number), (offset, shape, stride, False, hooks)
        if typed := _TYPED_STORAGES.get(to_torch(dtype)):
            storage = _Storage(("storage", typed, key, "cpu", nbytes // dtype.itemsize))
            return torch._utils._rebuild_tensor_v2, (storage, *rest)
        if not dtype.name.startswith(_UNTYPED):
            raise unsupported(name, dtype, ".pt", "view it as uint8")
        storage = _Storage(("storage", torch.UntypedStorage, key, "cpu", nbytes))
        return torch._utils._rebuild_tensor_v3, (storage, *rest, to_torch(dtype))


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> object:
        return value.persistent_id if type(value) is _Storage else None


def _pickled(records: Sequence[Record]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=2).dump(
        {
            member.name: _Tensor(number, record, member)
            for number, record in enumerate(records)
            for member in record.members
        }
    )
    return file.getvalue()
