"""The disk cache: remote bytes kept as they stream by.

`origins` chooses between an origin and its cached metadata, `source` reads a file from disk and
origin, `extents` is one file's bytes on disk, and `store` keeps the folder within its size.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.base import Location
from streamer.urls import scheme_of

if TYPE_CHECKING:
    from .origins import Origins


class Locator:
    """Locates one load's sources, through the cache if the job has one.

    `choices` is whatever besides the sources decides which files the load opens.
    """

    def __init__(self, job: Job, sources: Sequence[str], *choices: str | None) -> None:
        self._job = job
        self._sources = sources
        self._choices = choices
        self._origins: Origins | None = None

    def locate(self, source: str) -> Location:
        """Like `streamer.sources.locate`. Blocks."""
        job, folder = self._job, self._job.config.cache_dir
        if folder is None or scheme_of(source) in (None, "file"):
            return locate(job, source)
        from .origins import Origins

        self._origins = job.shared(self, lambda: Origins(job, folder, self._sources, self._choices))
        return self._origins.locate(source)

    async def remember(self) -> None:
        """Call once every file is open, to save the metadata that a load in an outage needs."""
        if self._origins is not None:
            await self._job.run(self._origins.remember)
