"""A sharded checkpoint's files, and replacing one set of them by another."""

import json
import os
import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from streamer.errors import DeniedError, FormatError, NotFoundError
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.layouts import MAX_INDEX_BYTES, parse_shard_index

from .layout import Layout
from .records import Record


class Existing(NamedTuple):
    """What a folder holds of the checkpoint that is being replaced."""

    taken: bool
    """Shards with the usual names may be there."""
    files: list[str]
    """The index and its shards, if there is an index."""


def index_path(path: str) -> str:
    return f"{path}.index.json"


def find_existing(job: Job, path: str) -> Existing:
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
    if names is not None and index_path(name) not in names:
        return Existing(taken, [])
    try:
        index = locate(job, index_path(path)).open()
        listed = parse_shard_index(index.name, index.read(0, min(index.size, MAX_INDEX_BYTES)))
    except (NotFoundError, DeniedError):
        return Existing(taken, [])
    except FormatError:
        listed = {}
    shards = [f"{folder}/{file}" for file in sorted({*listed.values()}) if shard.fullmatch(file)]
    return Existing(True, [index_path(path), *shards])


def split(records: Sequence[Record], limit: int) -> list[list[Record]]:
    """Runs of at most `limit` bytes, but for a larger record, which stands alone."""
    runs: list[list[Record]] = []
    room = -1
    for record in records:
        if record.nbytes > room:
            runs.append([])
            room = limit
        runs[-1].append(record)
        room -= record.nbytes
    return runs


def shard_paths(path: str, count: int, taken: bool) -> list[str]:
    """New shards never take the names of old ones, so the index alone switches between them."""
    stem, suffix = os.path.splitext(path)
    tag = f"-{secrets.token_hex(4)}" if taken else ""
    return [f"{stem}{tag}-{number + 1:05}-of-{count:05}{suffix}" for number in range(count)]


def index_text(shards: dict[str, Layout]) -> bytes:
    weight_map = {
        record.members[0].name: path.rpartition("/")[2]
        for path, shard in shards.items()
        for record in shard.records
    }
    total = sum(record.nbytes for shard in shards.values() for record in shard.records)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return json.dumps(index, indent=2).encode() + b"\n"
