"""What the writers share: the data to write, a format's encoder, and a place to write to."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from streamer.dtypes import DType
from streamer.errors import OptionError, quote
from streamer.regions import View

Chunks = Iterator[tuple[memoryview, torch.Tensor | None]]
"""Bytes on the host, each with its original if that is on a GPU. Each is valid until the next."""


class OutputTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    view: View | None = None


class OutputStorage(NamedTuple):
    """One run of bytes in a file. Unless the format keeps views, it is one row-major tensor."""

    tensors: Sequence[OutputTensor]
    dtype: DType
    nbytes: int
    chunks: Callable[[], Chunks]
    """Called once."""


class PendingFile(Protocol):
    """A file of known size that readers cannot see yet. Its job discards it unless published."""

    def write(self, offset: int, data: memoryview, on_gpu: torch.Tensor | None = None) -> None:
        """Each byte is written once, in any order. `on_gpu` is `data` in a GPU's memory."""

    def flush(self) -> None:
        """Make the bytes durable, and release what writing them took."""

    def publish(self) -> None:
        """Replace any file of this name, atomically."""


class Backend(NamedTuple):
    """A place to write files to. Its functions block, and take a whole path or URL."""

    threads_per_file: int
    create: Callable[[str, int], PendingFile]
    remove: Callable[[str], None]
    """It also works after the job has stopped, and if the file is gone already."""


class Encoder(Protocol):
    """One file in one format. Making it places every byte, and refuses what does not fit."""

    storages: Sequence[OutputStorage]
    size: int

    def write_storage(self, number: int, file: PendingFile) -> None:
        """May run on several threads, for different storages."""

    def write_index(self, file: PendingFile) -> None:
        """Write the rest of the file, once the storages' checksums are known."""


FilePlan = tuple[dict[str, Encoder], list[str]]
"""The files to write, by their paths, and the old ones to remove afterwards."""


def write_chunks(
    storage: OutputStorage, file: PendingFile, offset: int, *hashes: Callable[[memoryview], object]
) -> None:
    for data, on_gpu in storage.chunks():
        for update in hashes:
            update(data)
        file.write(offset, data, on_gpu)
        offset += len(data)


def unsupported(name: str, dtype: DType, format: str) -> OptionError:
    return OptionError(f"cannot save {quote(name)}: {format} has no {dtype.name}; view it as uint8")


def require_loadable(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise OptionError(
            f"{what} would be {found}, above the {limit} that a load accepts in one file; save as "
            "safetensors shards, with shard_bytes"
        )
