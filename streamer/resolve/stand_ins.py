"""Sources that stand for others: a folder with a marker, and `streamer://NAME`.

Their own files decide which weights are meant. Those then come from the holder, or else from the
origin, in the version that was pinned.
"""

import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from streamer.errors import (
    ConflictError,
    DeniedError,
    IntegrityError,
    NotAllowedError,
    NotFoundError,
    OptionError,
    SourceError,
    UnknownModelError,
    quote,
    require_type,
)
from streamer.formats.index import Index
from streamer.protocol.client import BlockingClient, DaemonClient
from streamer.runtime.job import Job
from streamer.sources import local_path
from streamer.sources.base import Location, Source
from streamer.sources.cache import Locator
from streamer.sources.local import LocalLocation
from streamer.sources.memory import MemoryLocation
from streamer.spec import LoadSpec
from streamer.urls import scheme_of

from .folder_files import LARGEST_BYTES, MARKER, MARKERS, WHOLE_MODEL, FolderFiles, digest
from .held import index_held
from .markers import Holder, read_marker

SCHEME = "streamer"
_ATTEMPTS = 3


@dataclass(eq=False)
class StandIn:
    job: Job
    root: Location
    """Its own files."""
    files: FolderFiles
    holder: Holder | None
    local_names: dict[str, str] = field(default_factory=dict)
    """What each file that was opened at the origin is called here."""
    attached: dict[str, Index] = field(default_factory=dict)
    """By id."""

    def __post_init__(self) -> None:
        self.locator = Locator(self.job, list(self.files.origins.values()), "stand-in")

    def own(self, path: str) -> Location:
        return self.root.child(path) if path else self.root

    def path_of(self, name: str) -> str:
        return name.removeprefix(self.root.name.rstrip("/")).strip("/")

    def outdated(self, name: str) -> IntegrityError:
        return IntegrityError(
            f"{name} is no longer the version that {self.root.name} stands for; make that folder "
            "again, and start again from its new config",
            source=name,
        )

    def is_current(self) -> bool:
        """Whether a folder on the disk still stands for the same version. It blocks."""
        now, then = _marked(self.job, self.root.name), self.files
        return now is not None and now.files.pins == then.pins and now.files.version == then.version

    def is_intact(self, path: str, file: Source) -> bool:
        """False for a file that someone has saved here since, which is then read as it is."""
        pin = self.files.pins.get(path)
        fits = pin is not None and file.size <= LARGEST_BYTES
        return fits and digest(file.read(0, file.size)) == self.files.pins[path].kept

    def open(self, path: str) -> Source:
        """The file itself, or the one that it is the header of."""
        file, pin, origins = self.own(path).open(), self.files.pins.get(path), self.files.origins
        is_whole = pin is None or file.size == pin.size or path.endswith(".json")
        if pin is None or is_whole or not self.is_intact(path, file):
            return file
        if not origins:
            raise SourceError(
                f"{file.name} is a header alone, and the daemon does not hold its tensors; have "
                "the daemon load that file or its folder, under a name of its own"
            )
        origin = self.locator.locate(origins.get(path, origins[""]))
        real = (origin if path in origins else origin.child(path)).open()
        if (real.size, real.version, digest(real.head)) != pin[:3]:
            raise self.outdated(real.name)
        if real.version is None and not self.local_names:
            self.job.warn(
                f"{real.name} has no version, so only its size and its first bytes show that it is "
                f"the file that {self.root.name} stands for; serve it with an ETag"
            )
        self.local_names[real.name] = file.name
        return real


class StandInLocation(Location):
    """A file or a folder within a stand-in. Opening a header gives the whole file."""

    def __init__(self, stand_in: StandIn, path: str) -> None:
        self.stand_in, self.path = stand_in, path.strip("/")
        self.name = stand_in.own(self.path).name

    @property
    def folder(self) -> "StandInLocation":
        """Itself, or the folder that it is a file of."""
        is_file = self.path in self.stand_in.files.files or os.path.isfile(self.name)
        return self.parent() if is_file else self

    def is_whole_model(self) -> bool:
        """Whether it stands for all that the sources of a `joined` folder give. It blocks."""
        stand_in = self.stand_in
        if self.path not in ("", WHOLE_MODEL) or not stand_in.files.origins:
            return False
        return stand_in.is_intact(WHOLE_MODEL, stand_in.own(WHOLE_MODEL).open())

    def open(self) -> Source:
        return self.stand_in.open(self.path)

    def children(self) -> list[str] | None:
        names = self.stand_in.own(self.path).children()
        return names and [name for name in names if name not in MARKERS]

    def child(self, path: str) -> "StandInLocation":
        return StandInLocation(self.stand_in, f"{self.path}/{path}")

    def parent(self) -> "StandInLocation":
        return StandInLocation(self.stand_in, posixpath.dirname(self.path))


async def find_stand_ins(
    job: Job,
    sources: Sequence[str],
    via: DaemonClient | None = None,
    spec: LoadSpec | None = None,
    *,
    version: int | None = None,
) -> list[StandInLocation | None]:
    """Where each source lies in a stand-in, if it does. A job sees one version of each.

    `spec` says that weights will be read, so a name's are attached with its files, before it can
    move. Without it, `version` chooses among a name's.
    """
    version = spec.version if spec else version
    known: dict[str, StandIn | None] = job.shared(StandIn, dict)
    for name in (split_name(source)[0] for source in sources if scheme_of(source) == SCHEME):
        if (root := f"{SCHEME}://{name}/") not in known:
            job.guard.check_url(root, root)
            known[root] = await _named(job, via or DaemonClient(), name, version, bool(spec))

    def find(source: str) -> StandInLocation | None:
        if scheme_of(source) == SCHEME:
            name, path = split_name(source)
            stand_in = known[f"{SCHEME}://{name}/"]
            return StandInLocation(stand_in, path) if stand_in else None
        if scheme_of(source) in (None, "file"):
            real = PurePath("/")
            with suppress(ValueError, OSError):  # Opening the path will report it.
                real = PurePath(os.path.realpath(local_path(source)))
            for folder in map(str, (real, *real.parents)):
                if folder not in known:
                    known[folder] = _marked(job, folder)
                if stand_in := known[folder]:
                    if version not in (None, stand_in.files.version):
                        raise OptionError(
                            f"{folder} stands for one version of {stand_in.files.name}; to choose "
                            "another, name that source"
                        )
                    return StandInLocation(stand_in, stand_in.path_of(str(real)))
        return None

    if all(scheme_of(source) not in (None, "file") for source in sources):
        return list(map(find, sources))
    return await job.run(lambda: list(map(find, sources)))


def parse_via(via: BlockingClient | DaemonClient | None) -> DaemonClient | None:
    require_type(via, (BlockingClient, DaemonClient), "via must be a streamer.Client")
    return via._async if isinstance(via, BlockingClient) else via


def held_id(index: Index) -> str:
    """The id of the model that a resident index is of."""
    return index.files[0].name.rpartition(" ")[2]


def split_name(source: str) -> tuple[str, str]:
    """The name in `streamer://NAME//PATH`, and the path. No name holds `//`."""
    name, _, path = source.partition("://")[2].partition("//")
    if not name.strip("/"):
        raise OptionError(f"{quote(source)} names no model; write {SCHEME}://NAME")
    return name.rstrip("/"), path


async def _named(
    job: Job, client: DaemonClient, name: str, version: int | None, attach: bool
) -> StandIn:
    async def attempt() -> StandIn:
        model, encoded = await client._files(await id_of_version(client, name, version))
        files = FolderFiles(name="", files={}, pins={}, origins={})
        if encoded is not None:
            files = await job.run(lambda: FolderFiles.decode(encoded).as_held())
        files = replace(files, name=f"{SCHEME}://{name}", origins={})
        root = MemoryLocation(f"{files.name}/", files.files)
        attached = {model: await index_held(job, client, model, model)} if attach else {}
        return StandIn(job, root, files, Holder.of(client, model), attached=attached)

    for _ in range(_ATTEMPTS - 1):
        with suppress(UnknownModelError, ConflictError):  # The name may move between two calls.
            return await attempt()
    return await attempt()


async def id_of_version(client: DaemonClient, name: str, version: int | None) -> str:
    """The name itself if there is no `version`."""
    if version is None:
        return name
    for move in reversed(await client.history(name)):
        if move.version == version and move.resident:
            return move.id
    raise NotFoundError(
        f"the daemon does not hold version {version} of {quote(name)}; load it from its channel"
    )


def _marked(job: Job, folder: str) -> StandIn | None:
    if not os.path.isfile(os.path.join(folder, MARKER)):
        return None
    root, opened = LocalLocation(job, folder), list[Source]()
    # Other users cannot read the secrets, and a daemon may not be allowed the marker.
    with suppress(NotFoundError, DeniedError, NotAllowedError):
        opened += (root.child(name).open() for name in MARKERS)
    if opened:
        job.claim_memory(opened[0].name, 12 * sum(file.size for file in opened))
    found = read_marker(opened[0], opened[1] if opened[1:] else None) if opened else None
    return StandIn(job, root, *found) if found else None
