"""Replacing one version's files by another's, in a folder that may hold the user's own too.

New files are written aside, under numbers. Then every old file goes before any new one comes, so
the folder only ever has files of one version. An extended attribute marks each file as ours.
"""

import fcntl
import json
import os
import posixpath
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from streamer.errors import OptionError, StreamerError, quote, quote_all
from streamer.resolve.folder_files import CONFIGS, MARKER, is_model
from streamer.runtime.job import Job
from streamer.sources import layouts

from .disk import flush_folder, require_room, writing

ASIDE = ".streamer-partial"
_ATTRIBUTE, _FORMAT = "user.streamer.download", 1
_LONGEST_NAME = 255


class Mark(NamedTuple):
    """Digests of where a file came from, and of which version of it this is."""

    origin: str
    stamp: str


class Tree:
    """One download's hold on a folder, until its job ends. Its methods block."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self._aside = job, folder, folder / ASIDE
        self._new: dict[str, tuple[Path, Mark]] = {}
        with writing(str(folder)):
            folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            job.add_cleanup(lambda: os.close(lock))
            while not _try_lock(lock):  # All the ranks of a job may do this at once.
                job.sleep(0.05)
            if (folder / MARKER).exists():
                raise OptionError(f"{folder} stands for a source; download to another folder")
            shutil.rmtree(self._aside, ignore_errors=True)  # A killed process may have left one.
            self._aside.mkdir()
            job.add_cleanup(lambda: shutil.rmtree(self._aside, ignore_errors=True))
            self.marks = dict(self._marked())
            """The files that earlier downloads put here, and that nobody has changed since."""

    def superseded(self, origin: str, paths: Collection[str]) -> set[str]:
        """The files of earlier downloads of this origin, or of a model that these paths replace."""
        places = {posixpath.dirname(path) for path in paths if _is_model(path)}
        origins = {origin} | {
            mark.origin
            for path, mark in self.marks.items()
            if posixpath.dirname(path) in places
            and (_is_model(path) or (path in paths and posixpath.basename(path) in CONFIGS))
        }
        return {path for path, mark in self.marks.items() if mark.origin in origins}

    def require_free(self, paths: Collection[str], old: Collection[str], known: set[str]) -> None:
        """Refuse what the user's own files stand in the way of. `known` are the source's paths."""
        parents = {str(it) for path in paths for it in PurePosixPath(path).parents} - {"."}
        for path in sorted({*paths, *parents}):
            with writing(str(self._folder / path)):
                too_long = len(os.fsencode(posixpath.basename(path))) > _LONGEST_NAME
                if too_long or (path in paths and path in parents):
                    raise OptionError(f"{quote(path)} cannot be a file's name here; exclude it")
                with suppress(FileNotFoundError, NotADirectoryError):
                    is_folder = stat.S_ISDIR((self._folder / path).lstat().st_mode)
                    if path not in old and is_folder != (path in parents):
                        what = "a folder" if is_folder else "a file or a link"
                        raise OptionError(
                            f"{self._folder / path} is {what}, unlike the source's; move it away"
                        )
        for place in {posixpath.dirname(path) for path in paths if _is_model(path)}:
            if rivals := sorted(self._loaded_from(place, paths, old) - known):
                raise OptionError(
                    f"{self._folder} holds {quote_all(rivals)}, which would be loaded in place of "
                    "the source's weights; move that away, or download to another folder"
                )

    def create(self, files: Mapping[str, tuple[int, Mark]]) -> None:
        """Make room aside for each file, given its size."""
        with writing(str(self._folder)):
            require_room(f"{self._folder}/", sum(size for size, _ in files.values()))
            for path, (size, mark) in files.items():
                self._new[path] = aside, _ = self._aside / str(len(self._new)), mark
                with aside.open("xb") as file:
                    file.truncate(size)

    def write(self, path: str, offset: int, data: memoryview) -> None:
        with writing(str(self._folder / path)), self._new[path][0].open("r+b") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            # Start the disk on it now, so that little is left for `flush`.
            os.posix_fadvise(file.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)

    def flush(self, path: str) -> None:
        aside, mark = self._new[path]
        with writing(str(self._folder / path)), aside.open("r+b") as file:
            with suppress(OSError):  # Where there are no attributes, it counts as the user's.
                os.setxattr(aside, _ATTRIBUTE, json.dumps([*_seal(aside, path), *mark]).encode())
            os.fsync(file.fileno())

    def commit(self, old: Iterable[str]) -> None:
        """Weights go first and come last, so the folder loads only while it has all the rest."""
        going = sorted({*old, *self._new}, key=_order, reverse=True)
        with writing(str(self._folder)):
            for path in going:
                with suppress(FileNotFoundError, NotADirectoryError):
                    (self._folder / path).unlink()
            self._flush_folders(going)
            for path in set(going) - self._new.keys():
                for parent in PurePosixPath(path).parents[:-1]:
                    with suppress(OSError):  # It is not empty.
                        (self._folder / parent).rmdir()
            for path in sorted(self._new, key=_order):
                (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
                self._new[path][0].rename(self._folder / path)
            self._flush_folders(self._new)

    def _loaded_from(self, place: str, paths: Collection[str], old: Collection[str]) -> set[str]:
        """The files that a load of one subfolder would choose after this download."""
        with suppress(OSError, StreamerError):
            there = {posixpath.join(place, name) for name in os.listdir(self._folder / place)}
            split = map(posixpath.split, there.difference(old).union(paths))
            chosen = layouts.choose_files("", [name for at, name in split if at == place], None)
            return {posixpath.join(place, name) for name in chosen}
        return set()

    def _flush_folders(self, paths: Iterable[str]) -> None:
        for parent in {it for path in paths for it in PurePosixPath(path).parents}:
            if (self._folder / parent).is_dir():
                flush_folder(str(self._folder / parent))

    def _marked(self) -> Iterable[tuple[str, Mark]]:
        for place, _, names in os.walk(self._folder):
            self._job.raise_if_cancelled()
            for file in (Path(place, name) for name in names):
                with suppress(OSError, ValueError, TypeError):
                    path = str(file.relative_to(self._folder))
                    *seal, origin, stamp = json.loads(os.getxattr(file, _ATTRIBUTE))
                    if seal == _seal(file, path):
                        yield path, Mark(origin, stamp)


def _seal(file: Path, path: str) -> list[object]:
    """It differs once the file has been changed, moved or copied."""
    status = file.lstat()
    return [_FORMAT, path, status.st_size, status.st_mtime_ns]


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # NFS cannot lock a folder.
        return not isinstance(error, BlockingIOError)
    return True


def _is_model(path: str) -> bool:
    group = layouts.group_of(posixpath.basename(path), None)
    return group is not None and (group.is_adapter or is_model(posixpath.basename(path)))


def _order(path: str) -> tuple[bool, bool, bool, bool]:
    """Configs, other small files, indexes, and then weights, the model's own last of all."""
    name = posixpath.basename(path)
    is_weights = layouts.is_weights(name)
    is_file = is_weights and not name.endswith(".json")
    return is_weights, is_file, is_file and name == path and is_model(name), name not in CONFIGS
