"""`--state-dir`: host models as files that the next daemon adopts.

Each model is one file, written once. `models.json` lists those that are whole, with their names,
and is replaced atomically. A file that it does not list is half-written or unloaded.
"""

import fcntl
import json
import logging
import os
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiofiles
import aiofiles.os

from streamer.devices import HOST
from streamer.errors import DaemonError
from streamer.resident.segments import FileSegment
from streamer.units import MiB

from ..logs import event
from ..schema import LoadRequest
from .budget import Allocation
from .model import Alias, Model, ModelInfo

VERSION = 1
_FILES = "streamer-*.weights"
_RESERVED_BYTES = MiB  # For the tensor tables and the manifest.


class Adopted(NamedTuple):
    model: Model
    names: dict[str, bool]
    """Whether each is pinned."""
    preloaded: list[str]
    """The names that a `--preload` flag stood for."""


class StateDir:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._manifest = folder / "models.json"
        self._written: list[dict[str, Any]] | None = None
        # Nothing is synced to disk, so the files can be trusted only until the machine restarts.
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)  # Held until exit.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = "another daemon uses it" if isinstance(error, BlockingIOError) else error
            raise DaemonError(f"cannot use {folder}: {cause}; choose another --state-dir") from None

    def capacity(self) -> int:
        space = os.statvfs(self._folder)
        return space.f_blocks * space.f_frsize or sys.maxsize  # An unlimited tmpfs has no blocks.

    def free(self) -> int:
        space = os.statvfs(self._folder)
        return space.f_bavail * space.f_frsize - _RESERVED_BYTES if space.f_blocks else sys.maxsize

    def new_segment(self, nbytes: int) -> FileSegment:
        return FileSegment.create(self._folder / _FILES.replace("*", secrets.token_hex(8)), nbytes)

    async def read(self) -> tuple[list[Adopted], list[Allocation]]:
        """The whole models, least recently used first, and the files that are to be deleted."""
        files, adopted = {}, []
        for path in self._folder.glob(_FILES):
            try:
                files[path.name] = FileSegment.reopen(path)
            except OSError as error:
                discarded(error)
        try:
            for record in await self._read_manifest():
                if (file := files.get(record["file"])) and file.stamp == record["stamp"]:
                    adopted.append(_adopt(record, file))
                    del files[record["file"]]
                else:
                    discarded(f"{record['file']} has changed or is gone")
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError) as error:
            discarded(f"{self._manifest}: {error}")
        return adopted, [_allocation(file, file.allocated()) for file in files.values()]

    async def write(self, preloads: Sequence[LoadRequest], aliases: list[Alias]) -> None:
        """Replace the manifest, if it has changed. Calls must not overlap."""
        records = _records(preloads, aliases)
        if records == self._written:
            return
        manifest = {"version": VERSION, "boot": self._boot, "models": records}
        draft = self._manifest.with_suffix(".draft")
        try:
            async with aiofiles.open(draft, "w", opener=partial(os.open, mode=0o600)) as file:
                await file.write(json.dumps(manifest))
            await aiofiles.os.replace(draft, self._manifest)
            self._written = records
        except OSError as error:
            # Remove the stale manifest, or the next daemon would give a name its old weights.
            with suppress(OSError):
                await aiofiles.os.remove(self._manifest)
            self._written = None
            event("state_not_saved", logging.WARNING, message=str(error))

    async def _read_manifest(self) -> Any:
        async with aiofiles.open(self._manifest, "rb") as file:
            manifest = json.loads(await file.read())
        if manifest["version"] != VERSION:
            raise ValueError(f"it has version {manifest['version']}, not {VERSION}")
        if manifest["boot"] != self._boot:
            raise ValueError("the machine has restarted since it was written")
        return manifest["models"]


def discarded(reason: object) -> None:
    event("state_discarded", logging.WARNING, message=str(reason))


def _records(preloads: Sequence[LoadRequest], aliases: list[Alias]) -> list[dict[str, Any]]:
    records: dict[Model, dict[str, Any]] = {}
    for alias in sorted(aliases, key=lambda alias: alias.model.last_used):
        model = alias.model
        if model.allocation and isinstance(file := model.allocation.segment, FileSegment):
            new = {"file": file.path.name, "stamp": file.stamp, "size": file.size}
            new |= {"facts": vars(model.info), "names": {}, "preloaded": []}
            record = records.setdefault(model, new)
            record["names"][alias.name] = alias.pinned
            if any(map(alias.matches, preloads)):
                record["preloaded"].append(alias.name)
    return list(records.values())


def _adopt(record: dict[str, Any], file: FileSegment) -> Adopted:
    info, table = ModelInfo(**record["facts"]), file.split_table(record["size"])
    model = Model(info=info, tier="host", allocation=_allocation(file, info.bytes, table))
    return Adopted(model, dict(record["names"]), list(record["preloaded"]))


def _allocation(file: FileSegment, nbytes: int, table: bytes = b"") -> Allocation:
    return Allocation(device=HOST, nbytes=nbytes, size=file.size, segment=file, table=table)
