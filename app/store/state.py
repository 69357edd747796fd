"""`--state-dir`: host models as files that the next daemon adopts.

Each model is one file, written once, and so is each set of small files. `models.json` lists those
that are whole, with their names, and is replaced atomically. A file that it does not list is
half-written or unloaded. Version 1 had no small files, history or followed names.
"""

import asyncio
import fcntl
import json
import logging
import os
import secrets
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import aiofiles
import aiofiles.os

from streamer.devices import HOST
from streamer.errors import DaemonError
from streamer.formats.channel.head import Published
from streamer.resident.segments import FileSegment
from streamer.units import MiB
from streamer.urls import scheme_of

from ..logs import event
from ..schema import LoadRequest, Reach
from .budget import Allocation
from .follow import Follow
from .history import Entry, History
from .model import Alias, Files, Model, ModelInfo
from .refreshes import Refreshes

VERSION = 2
_FILES = "streamer-*.weights"
_RESERVED_BYTES = MiB  # For the tensor tables and the manifest.


class Adopted(NamedTuple):
    model: Model
    names: dict[str, bool]
    """Whether each is pinned."""
    preloaded: list[str]
    """The names that a `--preload` flag stood for."""


_Name = tuple[Model, Allocation, str, bool, bool, Files | None, str | None]
_NAME = attrgetter("model", "model.allocation", "name", "pinned", "kept", "files", "model.digest")
"""An alias at one moment."""
_Followed = tuple[str, LoadRequest, bool, Published | None]
_FOLLOWED = attrgetter("name", "request", "flagged", "skipped")
_Entry = tuple[_Name, ...]


class StateDir:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._manifest = folder / "models.json"
        self.refreshes = Refreshes()
        self.history = History()
        self.follows: dict[str, Follow] = {}
        self.files: dict[tuple[Model, str], Files] = {}
        """What `read` found: the small files of each model's names. Empty it once it is used."""
        self.kept: dict[str, Model] = {}
        """Likewise, each name's previous version."""
        self._histories: dict[tuple[str, tuple[Entry, ...]], str] = {}
        self._written: object = None
        self._records: dict[_Entry, str] = {}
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
                    self._adopt_names(record, adopted[-1].model, files)
                else:
                    discarded(f"{record['file']} has changed or is gone")
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            discarded(f"{self._manifest}: {error}")
        return adopted, [_allocation(file, file.allocated()) for file in files.values()]

    async def write(self, preloads: Sequence[LoadRequest], aliases: Iterable[Alias]) -> None:
        """Replace the manifest, if it has changed. Calls must not overlap."""
        ready = filter(attrgetter("model.allocation"), aliases)
        by_use = sorted(ready, key=attrgetter("model.last_used"))
        names, follows = list(map(_NAME, by_use)), list(map(_FOLLOWED, self.follows.values()))
        state = names, self.refreshes.stamps, dict(self.history.entries), follows
        if state == self._written:
            return
        manifest = await asyncio.to_thread(self._encode, preloads, *state)
        draft = self._manifest.with_suffix(".draft")
        try:
            async with aiofiles.open(draft, "w", opener=partial(os.open, mode=0o600)) as file:
                await file.write(manifest)
            await aiofiles.os.replace(draft, self._manifest)
            self._written = state
        except OSError as error:
            # Remove the stale manifest, or the next daemon would give a name its old weights.
            with suppress(OSError):
                await aiofiles.os.remove(self._manifest)
            self._written = None
            event("state_not_saved", logging.WARNING, message=str(error))

    def _encode(
        self,
        preloads: Sequence[LoadRequest],
        names: list[_Name],
        stamps: dict[str, int],
        history: dict[str, tuple[Entry, ...]],
        follows: list[_Followed],
    ) -> str:
        """Only the records and the histories that have changed are encoded again."""
        by_model: dict[Model, list[_Name]] = {}
        for name in names:
            by_model.setdefault(name[0], []).append(name)
        known = self._records
        entries = map(tuple, by_model.values())
        self._records = {it: known.get(it) or _record(preloads, it) for it in entries}
        self._histories = {it: self._histories.get(it) or _history(*it) for it in history.items()}
        head = {"version": VERSION, "boot": self._boot, "refreshed": stamps}
        text = json.dumps(head | {"follows": [_followed(*it) for it in follows]})[:-1]
        text += f', "history": {{{", ".join(self._histories.values())}}}'
        return f'{text}, "models": [{", ".join(filter(None, self._records.values()))}]}}'

    def _adopt_names(
        self, record: dict[str, Any], model: Model, segments: dict[str, FileSegment]
    ) -> None:
        self.kept |= dict.fromkeys(record.get("kept", ()), model)
        for it in record.get("files", ()):
            if (file := segments.get(it["file"])) is None or file.stamp != it["stamp"]:
                discarded(f"{it['file']}, the small files of {it['names']}, has changed or is gone")
                continue
            allocation = _allocation(file, it["size"], table=file.split_table(it["size"]))
            files = Files(allocation=allocation, digest=it["digest"], code=it["code"])
            self.files |= {(model, name): files for name in it["names"]}
            del segments[it["file"]]

    async def _read_manifest(self) -> Any:
        async with aiofiles.open(self._manifest, "rb") as file:
            manifest = json.loads(await file.read())
        if manifest["version"] == 1:
            manifest = _migrate(manifest)
        if manifest["version"] != VERSION:
            raise ValueError(f"it has version {manifest['version']}, not {VERSION}")
        if manifest["boot"] != self._boot:
            raise ValueError("the machine has restarted since it was written")
        self.refreshes.stamps = {k: int(v) for k, v in dict(manifest.get("refreshed", {})).items()}
        for name, entries in manifest["history"].items():
            self.history.entries[name] = tuple(
                Entry(**it | {"info": ModelInfo(**it["info"])}) for it in entries
            )
        for it in manifest["follows"]:
            request = LoadRequest(**it["request"])
            if reach := it.get("reach"):
                request = request.within(Reach(reach[0], tuple(reach[1])))
            follow = Follow(name=it["name"], request=request, order=0, flagged=it["flagged"])
            follow.skipped = follow.newest = it["skipped"] and Published(*it["skipped"])
            self.follows[follow.name] = follow
        return manifest["models"]


def _migrate(manifest: dict[str, Any]) -> dict[str, Any]:
    """From version 1, which does not say whether a web server's versions were weak."""
    for facts in (record["facts"] for record in manifest["models"]):
        sources = [facts["source"]] if isinstance(facts["source"], str) else facts["source"]
        facts["weak"] = any(scheme_of(it) in ("http", "https") for it in sources)
        facts["options"] = {"device": facts["device"], "verify": facts["verified"]}
    return manifest | {"version": 2, "history": {}, "follows": []}


def discarded(reason: object) -> None:
    event("state_discarded", logging.WARNING, message=str(reason))


def _record(preloads: Sequence[LoadRequest], entry: _Entry) -> str:
    """One model as JSON, or nothing if it is not in a file."""
    model, allocation, *_, digest = entry[0]
    if not isinstance(file := allocation.segment, FileSegment):
        return ""
    names = {name: pinned for _, _, name, pinned, kept, _, _ in entry if not kept}
    aliases = (Alias(name=name, model=model, order=0) for name in names)
    preloaded = [alias.name for alias in aliases if any(map(alias.matches, preloads))]
    files = [
        _place(segment)
        | {"digest": it.digest, "code": it.code, "names": [n[2] for n in entry if n[5] is it]}
        for it in {name[5] for name in entry}
        if it and isinstance(segment := it.allocation.segment, FileSegment)
    ]
    record = {"facts": vars(model.info), "digest": digest, "names": names, "preloaded": preloaded}
    previous = [name for _, _, name, _, kept, _, _ in entry if kept]
    return json.dumps(_place(file) | record | {"kept": previous, "files": files})


def _place(file: FileSegment) -> dict[str, object]:
    return {"file": file.path.name, "stamp": file.stamp, "size": file.size}


def _history(name: str, entries: tuple[Entry, ...]) -> str:
    return json.dumps({name: [vars(it) | {"info": vars(it.info)} for it in entries]})[1:-1]


def _followed(
    name: str, request: LoadRequest, flagged: bool, skipped: Published | None
) -> dict[str, object]:
    fields = request.options | {"source": request.redacted, "name": name, "code": request.code}
    fields |= {"read_timeout": request.read_timeout, "retries": request.retries, "follow": True}
    record = {"name": name, "request": fields, "flagged": flagged, "skipped": skipped}
    return record | {"reach": request.reach}


def _adopt(record: dict[str, Any], file: FileSegment) -> Adopted:
    info, table = ModelInfo(**record["facts"]), file.split_table(record["size"])
    allocation = _allocation(file, info.bytes, table)
    model = Model(info=info, tier="host", allocation=allocation, digest=record.get("digest"))
    return Adopted(model, dict(record["names"]), list(record["preloaded"]))


def _allocation(file: FileSegment, nbytes: int, table: bytes = b"") -> Allocation:
    return Allocation(device=HOST, nbytes=nbytes, size=file.size, segment=file, table=table)
