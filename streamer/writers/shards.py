"""A sharded checkpoint's files, and replacing one set of them by another."""

import json
import os
import re
import secrets
from collections.abc import Sequence

from streamer.errors import DeniedError, FormatError, NotFoundError
from streamer.resolve.discover import read_shard_index
from streamer.runtime.job import Job
from streamer.sources import locate

from .base import Encoder, OutputStorage, PendingFile

_INDEX = ".index.json"


def plan(job: Job, path: str, shards: Sequence[Encoder]) -> tuple[dict[str, Encoder], list[str]]:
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
        listed = sorted(set(read_shard_index(locate(job, path + _INDEX).open()).values()))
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

    def write_index(self, file: PendingFile) -> None:
        file.write(0, memoryview(self._text))
