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
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from streamer.devices import HOST
from streamer.errors import DaemonError
from streamer.resident.segments import FileSegment
from streamer.units import MiB

from ..logs import event
from ..schema import LoadRequest
from .budget import Holding
from .model import Facts, Label, Model

VERSION = 1
_FILES = "streamer-*.weights"
_SPARE = MiB  # For tables and the list.


class Adopted(NamedTuple):
    model: Model
    names: dict[str, bool]
    """Whether each is pinned."""
    preloaded: list[str]
    """The names that a `--preload` flag stood for."""


class Space(NamedTuple):
    total: int
    free: int


class StateDir:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._list = folder / "models.json"
        self._recorded: list[dict[str, Any]] | None = None
        # Nothing is synced to disk, so only the running kernel vouches for these files' bytes.
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)  # Held until exit.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = "another daemon uses it" if isinstance(error, BlockingIOError) else error
            raise DaemonError(f"cannot use {folder}: {cause}; choose another --state-dir") from None

    def space(self) -> Space:
        space = os.statvfs(self._folder)
        if not space.f_blocks:  # A tmpfs without a limit.
            return Space(sys.maxsize, sys.maxsize)
        return Space(space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize - _SPARE)

    def new_segment(self, nbytes: int) -> FileSegment:
        return FileSegment.create(self._folder / _FILES.replace("*", secrets.token_hex(8)), nbytes)

    def adopt(self) -> tuple[list[Adopted], list[Holding]]:
        """The whole models, least recently used first, and the files that are to go."""
        files = {}
        for path in self._folder.glob(_FILES):
            try:
                files[path.name] = FileSegment.reopen(path)
            except OSError as error:
                event("state_discarded", logging.WARNING, message=str(error))
        adopted = list(self._listed(files))
        strays = [
            Holding(device=HOST, nbytes=file.allocated(), size=file.size, segment=file)
            for file in files.values()
        ]
        return adopted, strays

    def record(self, preloads: Sequence[LoadRequest], labels: list[Label]) -> None:
        models = sorted({label.model for label in labels}, key=lambda model: model.last_used)
        records = [
            {
                "file": segment.path.name,
                "stamp": segment.stamp,
                "size": segment.size,
                "facts": asdict(model.facts),
                "names": {label.name: label.pinned for label in labels if label.model is model},
                "preloaded": [
                    label.name
                    for label in labels
                    if label.model is model and any(map(label.answers_to, preloads))
                ],
            }
            for model in models
            if model.holding and isinstance(segment := model.holding.segment, FileSegment)
        ]
        if records == self._recorded:
            return
        draft = self._list.with_suffix(".draft")
        try:
            draft.touch(0o600)
            draft.write_text(
                json.dumps({"version": VERSION, "boot": self._boot, "models": records})
            )
            draft.replace(self._list)
            self._recorded = records
        except OSError as error:
            # With a stale list, the next daemon would put a name back on its old weights.
            with suppress(OSError):
                self._list.unlink()
            self._recorded = None
            event("state_not_saved", logging.WARNING, message=str(error))

    def _listed(self, files: dict[str, FileSegment]) -> Iterator[Adopted]:
        """Takes what it adopts out of `files`."""
        try:
            listing = json.loads(self._list.read_bytes())
            if listing["version"] != VERSION:
                raise ValueError(f"it has version {listing['version']}, not {VERSION}")
            if listing["boot"] != self._boot:
                raise ValueError("the machine has restarted since it was written")
            for record in listing["models"]:
                file = files.get(record["file"])
                if file is None or file.stamp != record["stamp"]:
                    message = f"{record['file']} has changed or is gone"
                    event("state_discarded", logging.WARNING, message=message)
                    continue
                names, preloaded = dict(record["names"]), list(record["preloaded"])
                adopted = Adopted(_model(record, file), names, preloaded)
                del files[record["file"]]
                yield adopted
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError) as error:
            event("state_discarded", logging.WARNING, message=f"{self._list}: {error}")


def _model(record: dict[str, Any], file: FileSegment) -> Model:
    facts = Facts(**record["facts"])
    table = file.split_table(record["size"])
    holding = Holding(device=HOST, nbytes=facts.bytes, size=file.size, segment=file, table=table)
    return Model(facts=facts, tier="host", holding=holding)
