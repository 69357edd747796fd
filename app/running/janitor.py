"""A process that cleans up after a run. It has a session of its own, so it outlives `kill -9`."""

import fcntl
import json
import os
import shutil
import signal
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamer.errors import SourceError

_LOCK = ".lock"  # A run holds it for as long as it lives.
_LINK = "streamer-version-"
_MOST_LINKS = 64


class Janitor:
    """Make it before any thread, since it forks. It acts once this process has ended or is done."""

    def __init__(self, unload: Callable[[str], object]) -> None:
        self.folder = _new_folder()
        notes, self._notes = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setsid()
                self._clean_up(_last_notes(notes), unload)
            finally:
                os._exit(0)
        os.close(notes)
        fcntl.flock(os.open(self.folder / _LOCK, os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)

    def note(self, **facts: object) -> None:
        """`command` is the process to kill, and `names` are what to unload from the daemon."""
        with suppress(OSError):
            os.write(self._notes, json.dumps(facts).encode() + b"\n")

    def link(self, version: str) -> Path:
        """A path to `folder` that the next run of this version gets too, unless they overlap."""
        for number in range(_MOST_LINKS):
            with suppress(OSError):
                (link := self.folder.with_name(f"{_LINK}{version}-{number}")).symlink_to(
                    self.folder.name
                )
                return link
        return self.folder

    def finish(self) -> None:
        self.note(done=True)
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        _remove(self.folder)  # Someone may have killed it.

    def _clean_up(self, facts: dict[str, Any], unload: Callable[[str], object]) -> None:
        if command := facts.get("command"):
            send([command, -command, *descendants(command)], signal.SIGKILL)
        _remove(self.folder)
        _remove_abandoned(self.folder.parent)
        for name in facts.get("names", ()):
            unload(name)


def descendants(root: int) -> list[int]:
    """Those that have not ended."""
    children = defaultdict(list)
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, ValueError):
            state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children[int(parent)].append(int(pid))
    found = [root]
    for parent_pid in found:
        found += children.pop(parent_pid, ())
    return found[1:]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _prefix() -> str:
    """It names this machine, since another's locks on a shared folder may not show here."""
    return f"streamer-run-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"


def _new_folder() -> Path:
    root = os.path.expanduser(os.environ.get("STREAMER_FOLDER_ROOT", ""))
    try:
        os.makedirs(root := root or tempfile.gettempdir(), exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=_prefix(), dir=root)).resolve()
    except OSError as error:
        raise SourceError(
            f"cannot make the model's folder in {root or '/tmp'}: {error.strerror}; "
            "set STREAMER_FOLDER_ROOT to a writable folder"
        ) from None


def _last_notes(pipe: int) -> dict[str, Any]:
    os.dup2(pipe, 0)
    os.closerange(1, os.sysconf("SC_OPEN_MAX"))  # Or a reader of our output would wait for it.
    facts: dict[str, Any] = {}
    with open(0, "rb") as notes:
        while "done" not in facts and (line := notes.readline()):
            facts |= json.loads(line)
    return facts


def _remove(folder: Path) -> None:
    for link in folder.parent.glob(f"{_LINK}*"):
        with suppress(OSError):
            if os.readlink(link) == folder.name:
                link.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(root: Path) -> None:
    """The folders of runs that were killed along with their janitors, as with their container."""
    for folder in root.glob(f"{_prefix()}*"):
        with suppress(OSError):
            status = os.fstat(
                fd := os.open(folder / _LOCK, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            )
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > 60:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)
