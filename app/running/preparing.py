"""Making the folder that a command starts from, and setting the fetch going beside it."""

import asyncio
import os
import re
import socket
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from streamer.errors import DaemonError, SourceError, StreamerWarning
from streamer.protocol.client import LoadFields
from streamer.resolve.folder import FolderFiles, Holder, fetch_folder, has_config, write_folder
from streamer.resolve.folder_files import digest
from streamer.resolve.resolver import resolve
from streamer.resolve.stand_ins import SCHEME, find_stand_ins
from streamer.runtime.job import Job, open_job
from streamer.urls import scheme_of

from .command import count_ranks, reads_consolidated
from .janitor import Janitor
from .parts import Part, find_parts
from .readers import Readers
from .settings import RunSettings

if TYPE_CHECKING:
    from .holding import Holding

_HEAD_START_SECONDS = 0.25
_LONGEST_SOCKET_PATH = 100
_Described = tuple[FolderFiles, Mapping[str, list[str]]]
"""A folder, and by name the files of each model that is held for it."""


@dataclass
class Preparation:
    settings: RunSettings
    janitor: Janitor
    folder: Future[Path] = field(default_factory=Future)
    started: threading.Event = field(default_factory=threading.Event)
    """Set it once the command runs."""
    _held_id: str = ""
    """The id of the daemon's model, if the source is a name."""

    async def run(self) -> None:
        """Give `folder` its result, and then serve the command's processes for good."""
        settings, self._listener = self.settings, socket.socket(socket.AF_UNIX)
        with self._listener:  # If this fails, clients are refused, and so read the origin.
            self._listener.bind(address := _socket_path(self.janitor.folder))
            self._listener.listen(1024)
            async with open_job(settings.config) as job:
                files, models = await self._describe(job)
            if not has_config(files.files):
                message = f"{files.name} has no config.json that can be read, which engines need"
                warnings.warn(message, StreamerWarning, stacklevel=1)
            # Engines guess at some things from the name of a model's folder.
            label = re.sub(r"[^\w.-]+", "-", files.name.rstrip("/").rpartition("/")[2], flags=re.A)
            label = label[:64].strip(".-") or "model"
            holder = Holder(models, socket=address, verify=settings.spec.verify)
            await asyncio.to_thread(write_folder, self.janitor.folder / label, files, holder)
            # vLLM keys its compiled graphs by the model's path, so a new path costs a compilation.
            version = _version_of(files, self._held_id)
            self.folder.set_result(
                (self.janitor.link(version) if version else self.janitor.folder) / label
            )
            del files, job
            await self._serving

    async def _describe(self, job: Job) -> _Described:
        settings, source = self.settings, self.settings.source
        if scheme_of(source) == SCHEME:
            return await self._of_name(job, source, let_go=True)
        try:
            async with (child := job.child(job.config)).running():
                consolidated = reads_consolidated(settings.command)
                found = await find_parts(child, source, settings.spec, consolidated)
        except SourceError:  # Only the daemon may have the credentials, or the mount.
            if settings.daemon:
                with suppress(DaemonError, SourceError):
                    return await self._through_daemon(job)
            raise
        parts = dict(zip(self._names(len(found)), found, strict=True))
        self._hold(lambda holding: holding.fetch(parts), let_go=True)
        indexes = [it.index for it in found]
        files = await fetch_folder(job, [source], indexes, code=settings.code, bare=True)
        if settings.spec.variant and not any(part.subfolder for part in found):
            files = files.as_held()  # So that the command need not name the variant.
        return files, {name: _files_of(part, files) for name, part in parts.items()}

    async def _through_daemon(self, job: Job) -> _Described:
        """With no origin to reload from, the daemon holds the model until the command ends."""
        settings, spec, [name] = self.settings, self.settings.spec, self._names(1)
        fields = LoadFields(name=name, device="cpu", wait=False, code=settings.code)
        fields |= LoadFields(variant=spec.variant, version=spec.version, key=spec.key)
        fields |= LoadFields(verify=spec.verify, refresh=settings.config.refresh)
        await settings.client._load(settings.source, fields, attaching=False)
        return await self._of_name(job, f"{SCHEME}://{name}", let_go=False)

    async def _of_name(self, job: Job, source: str, let_go: bool) -> _Described:
        settings, [name] = self.settings, self._names(1)
        version = settings.spec.version if let_go else None  # Our own name has no other.
        [place] = await find_stand_ins(job, [source], settings.client, version=version)
        assert place and place.stand_in.holder
        if let_go and (settings.spec.variant or settings.spec.verify):  # The name must meet them.
            await resolve(job, [source], settings.spec, headers_only=True, via=settings.client)
        [model] = [self._held_id] = place.stand_in.holder.models
        self._hold(lambda holding: holding.keep(name, model), let_go)
        return await fetch_folder(job, [source], code=settings.code), {name: []}

    def _names(self, count: int) -> list[str]:
        names = [f"run-{self.janitor.folder.name[-8:]}-{os.getpid()}-{n}" for n in range(count)]
        if self.settings.daemon or scheme_of(self.settings.source) == SCHEME:
            self.janitor.note(names=names)
        return names

    def _hold(self, begin: Callable[["Holding"], None], let_go: bool) -> None:
        async def hold() -> None:
            # The command comes first, since its start takes longest. Slow files hold up no fetch.
            await asyncio.to_thread(self.started.wait, _HEAD_START_SECONDS)
            module = await asyncio.to_thread(import_module, ".holding", __package__)
            readers = Readers(self.settings.linger, count_ranks(self.settings.command))
            begin(holding := module.Holding(self.settings, readers))
            await holding.serve(self._listener, let_go)

        self._serving = asyncio.create_task(hold())


def _version_of(files: FolderFiles, held_id: str) -> str | None:
    """A digest of all that the folder stands for. `None` if its weights could change unnoticed."""
    if not (held_id or (files.pins and all(pin.version for pin in files.pins.values()))):
        return None
    contents = sorted((path, digest(data)) for path, data in files.files.items())
    facts = files.name, held_id, files.version, sorted(files.chosen), sorted(files.pins.items())
    return digest(ascii((os.getuid(), facts, contents)).encode())[:20]


def _files_of(part: Part, files: FolderFiles) -> list[str]:
    return [path for path in files.held if path.startswith(part.subfolder)]


def _socket_path(folder: Path) -> str:
    if len(os.fsencode(path := folder / ".socket")) <= _LONGEST_SOCKET_PATH:
        return str(path)
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}/{path.name}"
