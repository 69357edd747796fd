"""Making the cache's folders and files: closed to others, and shared as their parent is."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_FOLDER_MODE = 0o770
_FILE_MODE = 0o660


def make_folder(path: Path) -> None:
    with suppress(FileExistsError):
        os.mkdir(path, _FOLDER_MODE)
        _share(path, stat.S_IRWXG)


def open_file(path: Path, flags: int) -> int:
    """Creates it if need be."""
    fd = os.open(path, flags | os.O_CREAT, _FILE_MODE)
    _share(path, stat.S_IRGRP | stat.S_IWGRP)
    return fd


def _share(path: Path, rights: int) -> None:
    """The usual umask would shut the group's other users out of a volume that is theirs too."""
    with suppress(OSError):  # It may be another user's.
        mode = path.stat().st_mode
        if mode & rights != rights and path.parent.stat().st_mode & stat.S_IWGRP:
            path.chmod(stat.S_IMODE(mode) | rights)
