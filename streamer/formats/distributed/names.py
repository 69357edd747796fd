"""Pure: what torch calls the files of a distributed checkpoint."""

import re
from collections.abc import Collection, Iterator
from itertools import filterfalse, islice
from typing import NamedTuple

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
UNFINISHED_SUFFIX = ".tmp"
"""torch writes the metadata last, under this suffix, and then renames it."""
FIRST_FILES = (METADATA, "__0.metadata", "shard-00001-model-00001-of-00001.safetensors")
"""Each kind of checkpoint can be found from one of these."""
RANKS_AHEAD = 4
"""A rank that has only replicas writes no safetensors, so a search looks past this many."""

_RANK_METADATA = r"__(0|[1-9][0-9]{0,8})\.metadata"
_RANK_FILE = r"shard-([0-9]{5,9})-model-([0-9]{5})-of-([0-9]{5})\.safetensors"


class RankFile(NamedTuple):
    """A file of `HuggingFaceStorageWriter(save_distributed=True)`. All three count from 1."""

    rank: int
    number: int
    files: int

    @property
    def name(self) -> str:
        return f"shard-{self.rank:05}-model-{self.number:05}-of-{self.files:05}.safetensors"


def last_part(path: str) -> str:
    return path.rpartition("/")[2]


def rank_file(name: str) -> RankFile | None:
    match = name.startswith("shard-") and re.fullmatch(_RANK_FILE, name)
    return RankFile(*map(int, match.groups())) if match else None


def absent_among(found: Collection[RankFile]) -> list[str]:
    """The first few files that a rank up to the last could have written, and has not."""
    (ranks, _, files), there = max(found, default=RankFile(0, 0, 0)), set(found)
    every = (RankFile(rank + 1, n + 1, files) for rank in range(ranks) for n in range(files))
    return [it.name for it in islice(filterfalse(there.__contains__, every), 1000)]


def rank_metadata(rank: int) -> str:
    """Each rank writes its own with `use_collectives=False`."""
    return f"__{rank}{METADATA}"


def rank_of_metadata(name: str) -> int | None:
    match = name.endswith(METADATA) and re.fullmatch(_RANK_METADATA, name)
    return int(match[1]) if match else None


def first_data(rank: int) -> str:
    return f"__{rank}_0{DATA_SUFFIX}"


def is_metadata(name: str) -> bool:
    return name == METADATA or rank_of_metadata(name) is not None


def is_member(name: str) -> bool:
    """Whether it is the name of a file of either kind of distributed checkpoint."""
    return name.endswith(DATA_SUFFIX) or is_metadata(name) or rank_file(name) is not None


def named_in(metadata: bytes) -> set[str]:
    """The data files of a checkpoint, found without parsing its metadata."""
    return {it.decode() for it in re.findall(rb"__[0-9]{1,9}_[0-9]{1,9}\.distcp", metadata)}


def next_to(name: str) -> Iterator[str]:
    """The files that may lie beside a rank's own, in a folder that cannot be listed."""
    if (rank := rank_of_metadata(name)) is not None:
        yield rank_metadata(rank + 1)
    elif file := rank_file(name):
        for rank in range(1, file.rank + 1 + RANKS_AHEAD)[-1 - 2 * RANKS_AHEAD :]:
            yield from (RankFile(rank, n + 1, file.files).name for n in range(file.files))
