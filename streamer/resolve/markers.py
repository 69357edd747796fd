"""A folder on this machine that stands for a source, and the marker that says so."""

import ctypes
import fcntl
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from streamer.errors import FormatError, SourceError, quote
from streamer.protocol.client import DaemonClient
from streamer.sources.base import Source
from streamer.urls import redact

from .folder_files import LARGEST_BYTES, MARKER, MARKERS, SECRETS, FolderFiles, Pin

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Holder(NamedTuple):
    """A daemon that has a folder's weights. Give its URL, its socket or both."""

    models: Mapping[str, Sequence[str]]
    """By id, the paths that each was loaded from. None at all stands for all of `held`."""
    url: str | None = None
    socket: str | None = None
    token: str | None = None
    verify: bool = False
    """It checks the checksums, so whatever is read from the origin instead is checked too."""

    @classmethod
    def of(cls, client: DaemonClient, model: str) -> "Holder":
        socket = client._socket and os.path.abspath(client._socket)
        return cls({model: []}, client._api._url, socket, client._api.token)

    def client(self, own: DaemonClient | None) -> DaemonClient:
        """The token of this process's `own` client goes to no other daemon that a marker names."""
        own = own or DaemonClient()
        client, is_own = DaemonClient(self.url), self.url == own._api._url
        client._api.token = (own._api.token if is_own else None) or self.token
        client._socket = (own._socket if is_own else None) or self.socket
        return client

    def __repr__(self) -> str:
        return f"Holder({self.models}, {redact(self.url) if self.url else self.socket})"


def write_folder(path: Path, files: FolderFiles, holder: Holder | None = None) -> None:
    """Make `path` hold just these files and their marker. All change at once, or none.

    A holder that has cast or selected its tensors is named only for `files.as_held()`.
    """
    if holder and files.files and not files.describes_held:  # A name may have weights alone.
        holder = holder._replace(models={}) if holder.verify else None
    shown = holder and holder._replace(url=holder.url and redact(holder.url), token=None)
    facts = (files if holder else replace(files, held={})).facts()
    facts["holder"] = shown and shown._asdict()
    contents = dict(files.files)
    if (holder, files.origins) != (shown, facts["origins"]):
        secrets = {"origins": files.origins, "holder": holder and holder._asdict()}
        contents[SECRETS] = json.dumps(secrets).encode()
    try:
        _mirror(path, contents, facts)
    except OSError as error:
        raise SourceError(
            f"cannot write the model's config files to {path}: {error.strerror}; "
            "set STREAMER_FOLDER_ROOT to a writable folder"
        ) from None


def read_marker(marker: Source, secrets: Source | None) -> tuple[FolderFiles, Holder | None] | None:
    """The facts, with no files. `None` for a marker that was not written where it lies.

    One that came with a download must not send a load, or a token, anywhere else.
    """
    try:
        facts = json.loads(marker.read(0, marker.size))
        if facts["inodes"] != _inodes(Path(marker.name)):
            return None
    except (ValueError, KeyError, TypeError, RecursionError, OSError):
        return None
    try:
        facts |= json.loads(secrets.read(0, secrets.size)) if secrets else {}
        return FolderFiles.from_facts(facts, {}), facts["holder"] and Holder(**facts["holder"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"{marker.name} cannot be read ({error}); make the folder again with `streamer folder`"
        ) from None


def explain_copy(file: Source) -> str | None:
    """What to do about a local file, if it is a header that was copied along with its marker."""
    path = Path(file.name)
    for folder in () if file.remote else path.parents:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if (marker := folder / MARKER).is_file() and marker.stat().st_size <= LARGEST_BYTES:
                facts = json.loads(marker.read_bytes())
                pin = Pin(*facts["pins"][str(path.relative_to(folder))])
                if facts["inodes"] != _inodes(marker) and file.size < pin.size:
                    origin = quote(facts["name"], 200)
                    return (
                        f"{path} is a header alone: {folder} stood for {origin}, "
                        "but only where it was made, and this is a copy; run `streamer folder` "
                        "here, or `streamer download` for real files"
                    )
    return None


def read_contents(folder: Path) -> dict[str, bytes]:
    """Each file that can be read, but for the marker's own."""
    paths = (path for path in folder.rglob("*") if path.name not in MARKERS)
    found = {str(path.relative_to(folder)): _read(path) for path in paths}
    return {path: data for path, data in found.items() if data is not None}


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None


def _inodes(marker: Path) -> list[int]:
    return [marker.parent.stat().st_ino, marker.lstat().st_ino]


def _marker_at(marker: Path, facts: dict[str, Any]) -> bytes:
    return json.dumps(facts | {"inodes": _inodes(marker)}).encode()


def _mirror(folder: Path, files: dict[str, bytes], facts: dict[str, Any]) -> None:
    staged = folder.with_name(f".{folder.name}.partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(os.close, lock := os.open(folder.parent, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX)  # All the ranks of a job do this at once.
        old, marker = read_contents(folder), _read(folder / MARKER)
        if secrets := _read(folder / SECRETS):
            old[SECRETS] = secrets
        if old == files and marker and marker == _marker_at(folder / MARKER, facts):
            return
        shutil.rmtree(staged, ignore_errors=True)  # A killed process may have left one.
        stack.callback(shutil.rmtree, staged, ignore_errors=True)
        staged.mkdir()
        for name, data in files.items():
            (path := staged / name).parent.mkdir(parents=True, exist_ok=True)
            if name == SECRETS:
                path.touch(0o600)
            elif old.get(name) == data:
                with suppress(OSError):  # Not every file system has hard links.
                    os.link(folder / name, path)
                    continue
            path.write_bytes(data)
        (staged / MARKER).touch()
        (staged / MARKER).write_bytes(_marker_at(staged / MARKER, facts))
        _exchange(staged, folder)


def _exchange(new: Path, folder: Path) -> None:
    """Where two folders cannot be swapped, as on NFS, `folder` is absent for a moment."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap is None or swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE):
        shutil.rmtree(old := new.with_suffix(".old"), ignore_errors=True)
        with suppress(FileNotFoundError):
            folder.rename(old)
        new.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
