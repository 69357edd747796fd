"""safetensors, with a checksum of each tensor in its metadata."""

from collections.abc import Mapping, Sequence

from streamer.errors import OptionError
from streamer.formats.safetensors import checksums, header
from streamer.formats.safetensors.header import MAX_HEADER_BYTES
from streamer.runtime.job import Job
from streamer.units import PAGE, MiB, align

from .base import OutputStorage, PendingFile, write_chunks


class SafetensorsEncoder:
    def __init__(self, job: Job, storages: Sequence[OutputStorage], metadata: Mapping[str, str]):
        self.storages = storages
        self._digests = [b""] * len(storages)
        self._tensors = [(it.tensors[0].name, it.dtype, it.tensors[0].shape) for it in storages]
        for tensor in self._tensors:
            if refusal := header.refusal(*tensor):
                raise OptionError(refusal)
        metadata = {key: value for key, value in metadata.items() if key != checksums.KEY}
        self._json, self._starts = header.encode(self._tensors, metadata)
        if (length := len(self._json)) > MAX_HEADER_BYTES:
            raise OptionError(
                f"the header of {len(storages)} tensors takes {length} bytes, above "
                f"safetensors' {MAX_HEADER_BYTES}; save in smaller shards, or with less metadata"
            )
        summed = length + len(self._field("")) + checksums.encoded_length(len(storages))
        self._has_checksums = summed <= MAX_HEADER_BYTES
        if not self._has_checksums:
            job.warn(
                f"the checksums of {len(storages)} tensors are left out, since their header would "
                f"take {summed} bytes, above safetensors' {MAX_HEADER_BYTES}; to keep them, save "
                "in smaller shards"
            )
        nbytes = sum(storage.nbytes for storage in storages)
        # Direct I/O and GPUDirect Storage want large data to start on a page.
        padded = align(
            8 + (summed if self._has_checksums else length), PAGE if nbytes >= MiB else 8
        )
        self._base = min(padded, 8 + MAX_HEADER_BYTES)
        self.size = self._base + nbytes

    def write_storage(self, number: int, file: PendingFile) -> None:
        hasher = checksums.hasher()
        write_chunks(self.storages[number], file, self._base + self._starts[number], hasher.update)
        self._digests[number] = hasher.digest()

    def write_index(self, file: PendingFile) -> None:
        text = self._json
        if self._has_checksums:  # They go first in the metadata, which opens the header.
            field = self._field(checksums.encode(self._tensors, self._digests))
            text = text.replace(b":{", b":{" + field, 1)
        file.write(0, header.framed(text, self._base - 8))

    @staticmethod
    def _field(value: str) -> bytes:
        return f'"{checksums.KEY}":"{value}",'.encode()
