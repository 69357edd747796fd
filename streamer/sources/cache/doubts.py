"""Cached bytes that may have failed a load, and that the next load compares with the origin's.

They are not simply dropped, because most failures, such as a mistyped name, are not their fault.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from streamer.sources.base import Source

from .extents import Extents
from .store import CacheEntry, open_file


def doubt(entry: CacheEntry, ranges: Sequence[tuple[int, int]]) -> None:
    """Each range is a start and a stop."""
    if ranges:
        with suppress(OSError):
            fd = open_file(entry.folder / "doubted", os.O_WRONLY | os.O_APPEND)
            with open(fd, "wb") as file:
                file.write(b"".join(b"%d %d\n" % span for span in ranges))


def settle_doubts(extents: Extents, open_origin: Callable[[], Source]) -> bool:
    """Fetch any doubted extents again, and start afresh if one differs. False if there is none."""
    entry, path = extents.entry, extents.entry.folder / "doubted"
    try:
        ranges = [map(int, line.split()) for line in path.read_bytes().splitlines()]
        doubted = {it for start, stop in ranges for it in extents.within(start, stop)}
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        entry.store.restart(entry)
        return True
    origin = open_origin()
    # A server without ranges would send the file once for each extent.
    if origin.sequential or not all(
        extents.matches(it, origin.reader(it.offset, it.stop - it.offset)) for it in doubted
    ):
        entry.store.restart(entry)
    else:
        with suppress(OSError):
            path.unlink()
    return True
