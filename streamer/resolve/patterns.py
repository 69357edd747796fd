"""`files=`: choosing a folder's files with glob patterns."""

import fnmatch
import glob
from collections.abc import Sequence
from contextlib import suppress

from streamer.errors import NotFoundError, quote_all
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.base import Location, is_web_page
from streamer.urls import join, redact, scheme_of

from .stand_ins import SCHEME, StandInLocation, split_name


def matching_files(
    job: Job, source: str, patterns: Sequence[str], place: StandInLocation | None
) -> list[str]:
    """What the first pattern that matches anything finds in a folder, as sources."""
    folder = place or locate(job, source)
    if folder.name.startswith("hf://"):
        source = folder.name  # A path cannot be added to `hf://gpt2`, or to a page of the Hub.
    for pattern in patterns:
        *folders, last = pattern.split("/")
        parts = [f"{part}/" for part in folders if part not in ("", ".")]
        if found := _matches(folder, [*parts, last] if last else parts):
            return [_join(source, path.rstrip("/")) for path in found]
    raise NotFoundError(
        f"{redact(source)} has no file like {quote_all(list(patterns))}; check the path"
    )


def _matches(folder: Location, parts: list[str]) -> list[str]:
    """`parts` has a pattern for each level, and those of folders end in `/`."""
    if not parts:
        return [""]
    part = parts[0]
    names: list[str] | None = None
    if glob.has_magic(part) or not part.endswith("/"):
        names = []
        with suppress(NotFoundError):
            names = folder.children()
    if names is None:  # Only a plain name can be tried.
        is_there = not glob.has_magic(part) and (part.endswith("/") or _opens(folder.child(part)))
        names = [part] * is_there
    return [
        name + rest
        for name in sorted(fnmatch.filter(names, part))
        if name.endswith("/") == part.endswith("/") and (name[0] != "." or part[0] == ".")
        for rest in _matches(folder.child(name.rstrip("/")), parts[1:])
    ]


def _opens(file: Location) -> bool:
    with suppress(NotFoundError):
        return not is_web_page(file.open().head)
    return False


def _join(folder: str, path: str) -> str:
    if not path:
        return folder
    if scheme_of(folder) == SCHEME:
        name, inside = split_name(folder)
        return f"{SCHEME}://{name}//{f'{inside}/{path}'.lstrip('/')}"
    return join(folder, path)
