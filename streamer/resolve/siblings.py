"""Finding and opening the files beside one that names them, or implies them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from streamer.errors import DeniedError, FormatError, NotFoundError, quote_all
from streamer.formats.parsing import map_io, stays_inside
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES, Location, Source, is_web_page
from streamer.sources.local import BrokenLinkError

OpenFile = tuple[Location, Source]


class Siblings:
    """The folder of one file. No file in it is opened twice."""

    def __init__(self, job: Job, at: Location) -> None:
        self._job, self._at = job, at
        self._opened: dict[str, OpenFile] = {}

    @cached_property
    def folder(self) -> Location:
        return self._at.parent()

    @cached_property
    def names(self) -> set[str] | None:
        """`None` if the folder cannot be listed."""
        with suppress(NotFoundError, DeniedError):
            return set(self.folder.children() or ()) or None
        return None

    def find(self, paths: Sequence[str]) -> list[str]:
        """Those that exist. Without a listing, each costs a request."""
        if self.names is not None:
            return [path for path in paths if path in self.names]

        def exists(path: str) -> bool:
            self._job.raise_if_cancelled()
            if source := probe(location := self.folder.child(path)):
                self._job.claim_memory(location.name, PROBE_BYTES)
                self._opened[path] = location, source
            return source is not None

        found = map_io(self._job, exists, paths)
        return [path for path, is_there in zip(paths, found, strict=True) if is_there]

    def open(self, paths: Sequence[str]) -> dict[str, OpenFile]:
        job, name, opened = self._job, self._at.name, self._opened

        def open_if_present(path: str) -> None:
            job.raise_if_cancelled()
            try:
                opened[path] = (location := self.folder.child(path)), location.open()
            except BrokenLinkError:
                raise
            except NotFoundError:
                pass

        if outside := [path for path in paths if not stays_inside(path)]:
            raise FormatError(
                f"{name} names {quote_all(outside)}; files must lie within its folder"
            )
        new = [path for path in dict.fromkeys(paths) if path not in opened]
        if len(new) > 1:
            job.claim_memory(name, len(new) * PROBE_BYTES)
        map_io(job, open_if_present, new)
        if missing := quote_all([path for path in paths if path not in opened]):
            raise NotFoundError(f"{name} names shards that do not exist: {missing}; fetch them")
        return {path: opened[path] for path in paths}


def probe(location: Location) -> Source | None:
    """The file, unless its store answers as for a missing one: with an error, or with a page."""
    with suppress(NotFoundError, DeniedError):
        return None if is_web_page((source := location.open()).head) else source
    return None
