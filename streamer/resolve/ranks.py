"""Telling a first rank's pieces from whole tensors, which look the same in its own file."""

import re
from collections.abc import Callable, Collection

from streamer.errors import DeniedError, NotFoundError
from streamer.runtime.job import Job
from streamer.sources.base import Location, Source, is_web_page

_RANK_FILE = re.compile(r"shard-(\d+)(-model-\d+-of-\d+\.safetensors)")


def require_whole_tensors(
    job: Job, files: Collection[Location], index: Callable[[tuple[Location, Source]], object]
) -> None:
    """Refuse files of `HuggingFaceStorageWriter` if another rank's file goes on with a tensor.

    `index` reads a file's header, and raises for a piece that does not start at a tensor's corner.
    """
    names = {file.name for file in files}
    by_folder = {
        file.name.rpartition("/")[0]: (file, rank)
        for file in files
        if (rank := _RANK_FILE.fullmatch(file.name.rpartition("/")[2]))
    }
    for file, rank in by_folder.values():
        folder, ranks = file.parent(), {rank[1]}
        listed = folder.children() or [f"shard-{int(rank[1]) + 1:05}{rank[2]}"]
        for other in filter(None, map(_RANK_FILE.fullmatch, sorted(listed))):
            job.raise_if_cancelled()
            if (location := folder.child(other[0])).name not in names:
                try:
                    source = location.open()
                except (NotFoundError, DeniedError):
                    continue
                if is_web_page(source.head):
                    continue
                index((location, source))
            ranks.add(other[1])
        if len(ranks) == 1:
            job.warn(
                f"{file.name} is one rank's file, and no other rank's is beside it, so its tensors "
                "are whole only if one rank saved them; save with enable_consolidation=True"
            )
