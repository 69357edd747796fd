"""safetensors, with a checksum of each tensor in its metadata, as one file or as shards."""

import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence

from streamer.errors import DeniedError, FormatError, NotFoundError, OptionError
from streamer.formats.safetensors import checksums, header
from streamer.formats.safetensors.header import MAX_HEADER_BYTES
from streamer.resolve.manifests import read_shard_index
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.units import PAGE, MiB, align

from .base import Encoder, FilePlan, OutputStorage, PendingFile, write_chunks

_INDEX = ".index.json"
_FIELD = f'"{checksums.KEY}":"%s",'.encode()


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
        summed = length + len(_FIELD % b"") + checksums.encoded_length(len(storages))
        self._has_checksums = summed <= MAX_HEADER_BYTES
        if not self._has_checksums:
            job.warn(
                f"the checksums of {len(storages)} tensors are left out, since their header would "
                f"take {summed} bytes, above safetensors' {MAX_HEADER_BYTES}; to keep them, save "
                "in smaller shards"
            )
        nbytes = sum(storage.nbytes for storage in storages)
        # Direct I/O and GPUDirect Storage want large data to start on a page.
        alignment = PAGE if nbytes >= MiB else 8
        padded = align(8 + (summed if self._has_checksums else length), alignment)
        self._base = min(padded, 8 + MAX_HEADER_BYTES)
        self.size = self._base + nbytes

    def write_storage(self, number: int, file: PendingFile) -> None:
        hasher = checksums.hasher()
        write_chunks(self.storages[number], file, self._base + self._starts[number], hasher.update)
        self._digests[number] = hasher.digest()

    def write_index(self, file: PendingFile) -> None:
        text = self._json
        if self._has_checksums:  # They go first in the metadata, which opens the header.
            field = _FIELD % checksums.encode(self._tensors, self._digests).encode()
            text = text.replace(b":{", b":{" + field, 1)
        file.write(0, header.framed(text, self._base - 8))


def plan_shards(job: Job, path: str, shards: Sequence[Encoder]) -> FilePlan:
    """The shards and then their index, all named after `path`, and the files that they replace."""
    taken, existing = find_existing(job, path)
    stem, suffix = os.path.splitext(path)
    # New shards never take the names of old ones, so the index alone switches between them.
    stem += f"-{secrets.token_hex(4)}" if taken else ""
    files = {f"{stem}-{n:05}-of-{len(shards):05}{suffix}": it for n, it in enumerate(shards, 1)}
    # Loaders prefer a single file to an index, so an old one would hide the new shards.
    return {**files, path + _INDEX: _IndexEncoder(files)}, [path, *existing[1:]]


def find_existing(job: Job, path: str) -> tuple[bool, list[str]]:
    """Whether the usual names of shards may be taken, and any index followed by its shards."""
    folder, _, name = path.rpartition("/")
    stem, suffix = map(re.escape, os.path.splitext(name))
    # An index may name any file. Only those named as this checkpoint's shards are ours to remove.
    shard = re.compile(rf"{stem}(-[0-9a-f]{{8}})?-\d+-of-\d+{suffix}")
    try:
        names = locate(job, folder + "/").children()
    except NotFoundError:
        names = []
    except DeniedError:
        names = None
    taken = names is None or any(map(shard.fullmatch, names))
    if names is not None and name + _INDEX not in names:
        return taken, []
    try:
        listed = sorted(set(read_shard_index(job, locate(job, path + _INDEX).open()).values()))
    except (NotFoundError, DeniedError):
        return taken, []
    except FormatError:
        listed = []
    return True, [path + _INDEX, *(f"{folder}/{file}" for file in listed if shard.fullmatch(file))]


class _IndexEncoder(Encoder):
    storages: Sequence[OutputStorage] = ()

    def __init__(self, shards: dict[str, Encoder]) -> None:
        placed = [(it, path) for path, shard in shards.items() for it in shard.storages]
        index = {
            "metadata": {"total_size": sum(storage.nbytes for storage, _ in placed)},
            "weight_map": {it.tensors[0].name: os.path.basename(path) for it, path in placed},
        }
        self._text = json.dumps(index, indent=2).encode() + b"\n"
        self.size = len(self._text)

    def write_storage(self, number: int, file: PendingFile) -> None:
        raise IndexError("an index has no storages")

    def write_index(self, file: PendingFile) -> None:
        file.write(0, memoryview(self._text))
