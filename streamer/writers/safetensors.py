"""safetensors, with a checksum of each tensor in its metadata."""

import json
import warnings
from collections.abc import Mapping, Sequence

from streamer.errors import OptionError, StreamerWarning, quote
from streamer.formats.safetensors import checksums
from streamer.formats.safetensors.reader import MAX_HEADER_BYTES, TORCH_NAMES
from streamer.units import PAGE, MiB, align

from .layout import Layout, pour, unsupported
from .records import Record
from .store import Draft

_PAGE_ALIGNED_FROM = MiB  # Direct I/O and GPUDirect Storage want data to start on a page.
_CODES = {name: code for code, name in TORCH_NAMES.items()}
_OPENING = b'{"__metadata__":{'


class SafetensorsLayout(Layout):
    def __init__(self, records: Sequence[Record], metadata: Mapping[str, str]) -> None:
        self.records = records
        self._digests = [b""] * len(records)
        self._starts = [0] * len(records)
        # transformers 4 refuses a file that has metadata, as all of ours do, but no "format".
        own = {key: value for key, value in metadata.items() if key != checksums.KEY}
        header: dict[str, object] = {"__metadata__": own or {"format": "pt"}}
        end = 0
        # Widest first, which aligns every tensor to its dtype in a format that allows no gaps.
        for number in sorted(range(len(records)), key=lambda n: -records[n].dtype.itemsize):
            self._starts[number] = end
            header[records[number].members[0].name] = _describe(records[number], end)
            end += records[number].nbytes
        self._header = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        if (length := len(self._header)) > MAX_HEADER_BYTES:
            raise OptionError(
                f"the header of {len(records)} tensors takes {length} bytes, above "
                f"safetensors' {MAX_HEADER_BYTES}; save in smaller shards, or with less metadata"
            )
        summed = length + len(_field("")) + checksums.encoded_length(len(records))
        self._summed = summed <= MAX_HEADER_BYTES
        if not self._summed:
            warnings.warn(
                f"the checksums of {len(records)} tensors are left out, since their header would "
                f"take {summed} bytes, above safetensors' {MAX_HEADER_BYTES}; to keep them, save "
                "in smaller shards",
                StreamerWarning,
                stacklevel=1,
            )
        alignment = PAGE if end >= _PAGE_ALIGNED_FROM else 8
        padded = align(8 + (summed if self._summed else length), alignment)
        self._base = min(padded, 8 + MAX_HEADER_BYTES)
        self.size = self._base + end

    def write_record(self, number: int, draft: Draft) -> None:
        hasher = checksums.hasher()
        pour(self.records[number], draft, self._base + self._starts[number], hasher.update)
        self._digests[number] = hasher.digest()

    def write_framing(self, draft: Draft) -> None:
        value = checksums.encode(
            checksums.Summed(record.members[0].name, record.dtype, record.members[0].shape, digest)
            for record, digest in zip(self.records, self._digests, strict=True)
        )
        start = _OPENING + (_field(value) if self._summed else b"")
        header = (start + self._header[len(_OPENING) :]).ljust(self._base - 8)
        draft.write(0, memoryview(len(header).to_bytes(8, "little") + header))


def _field(value: str) -> bytes:
    return f'"{checksums.KEY}":"{value}",'.encode()


def _describe(record: Record, start: int) -> dict[str, object]:
    name, shape, _ = record.members[0]
    code = _CODES.get(record.dtype.name)
    if code is None:
        raise unsupported(name, record.dtype, "safetensors", "cast it, or save as .pt")
    if name == "__metadata__":
        raise OptionError("safetensors keeps the name '__metadata__' for itself; rename the tensor")
    if code == "F4":  # torch packs two values into each element.
        if not shape:
            raise OptionError(f"cannot save {quote(name)}: a packed float4 needs a dimension")
        shape = (*shape[:-1], shape[-1] * 2)
    return {"dtype": code, "shape": shape, "data_offsets": (start, start + record.nbytes)}
