"""Fetching one version of a model's folder. Its files are copied, and never run."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from streamer.errors import DeniedError, FormatError, IntegrityError, NotFoundError, quote
from streamer.formats.index import Index
from streamer.formats.safetensors import header
from streamer.formats.safetensors import reader as safetensors
from streamer.protocol.client import DaemonClient
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import Location, Source, is_web_page
from streamer.sources.cache import Locator
from streamer.sources.http.source import HttpSource
from streamer.spec import LoadSpec
from streamer.units import MiB
from streamer.urls import scheme_of

from .channels import newest_version
from .folder_files import (
    CONFIGS,
    LARGEST_BYTES,
    WHOLE_MODEL,
    Pin,
    digest,
    is_model,
    is_plain_path,
    public,
)
from .folder_files import FolderFiles as FolderFiles
from .listing import MOST_FILES, USUAL_NAMES, folder_of, list_tree, named_by
from .markers import Holder as Holder
from .markers import read_contents
from .markers import write_folder as write_folder
from .resolver import resolve
from .stand_ins import SCHEME, StandInLocation, find_stand_ins

if TYPE_CHECKING:
    from streamer.planning.selection import Target

_SMALL_BYTES = 16 * MiB
_MAGIC_BYTES = 64
_DEEPEST = 3
_CONCURRENCY = 32
_MOST_FETCHES = 4
_SIDE_FILE = re.compile(r"\w[\w .+-]*\.(json|txt|jinja|model(\.v\w+)?|spm|tiktoken|codes|vocab)")
_CODE = re.compile(r"\w[\w.-]*\.py")
# A subfolder is a part of the model if it has one of these, or weights.
_PART = re.compile(r".*config\.json|params\.json|tokenizer.*|vocab.*|.*\.(jinja|py)")
# A trainer's own, and exports for other runtimes.
_NOT_A_PART = re.compile(
    r"\..*|__pycache__|runs|logs?|wandb|(last-)?checkpoints?([_-]?\d+)?|global_step\d+"
    r"|onnx|openvino|coreml|gguf|.*\.mlpackage"
)
# A module of sentence-transformers. vLLM reads its weights itself, and goes on if it cannot.
_MODULE = re.compile(r"[1-9]\d*_\w+/.*")


async def fetch_folder(
    job: Job,
    sources: Sequence[str],
    index: Index | Sequence[Index] | None = None,
    *,
    held: "Sequence[Target] | None" = None,
    code: bool = False,
    version: int | None = None,
    via: DaemonClient | None = None,
) -> FolderFiles:
    """The folder that `sources` name or lie in. With `index`, it is of those weights' version.

    A pipeline has several indexes. `held` is what a load takes of its index, if it selects or
    casts. A failure stops `job`, so give a child of it where the weights are to load anyway.
    """
    indexes = [index] if isinstance(index, Index) else index or []
    # A daemon that is published to gives its own name for the source.
    is_upload = indexes and indexes[0].side_files and scheme_of(sources[0]) == SCHEME
    place = None if is_upload else (await find_stand_ins(job, sources[:1], via))[0]
    if not indexes and (sources[1:] or (version and not place)):
        indexes = [await resolve(job, sources, LoadSpec(version=version), headers_only=True)]
    loaded = {file.name: file for each in indexes for file in each.files}
    if indexes and indexes[0].side_files and not place:
        sides = await job.run(indexes[0].side_files)
        files = FolderFiles(name=public(sources[0]), files=sides, pins={}, origins={})
        paths = dict.fromkeys(loaded, "")
    elif place:
        files, here = await job.run(_of_stand_in, place), place.stand_in.local_names
        paths = {name: _path_in(place.folder.name, here.get(name, name)) for name in loaded}
        if files.joined and not sources[1:]:
            paths = {name: path or WHOLE_MODEL for name, path in paths.items()}
    else:
        try:
            files, paths = await _of_store(job, sources, loaded, code)
        except (NotFoundError, DeniedError):
            if indexes or job.stopped or not (version := await _newest(job, sources[0])):
                raise
            return await fetch_folder(job, sources, code=code, version=version)
    if not all(paths.values()) and (sources[1:] or not place):
        files = await job.run(files.joining, sources, indexes[0])
        paths = dict.fromkeys(paths, WHOLE_MODEL)
    files = files if code else files.without_code()
    return await job.run(_with_load, files, indexes, held, paths) if indexes else files


async def _newest(job: Job, source: str) -> int | None:
    """`None` if it is no channel."""
    with suppress(NotFoundError, DeniedError):
        return (await newest_version(job, source)).version
    return None


def require_config(folder: str, names: Collection[str]) -> None:
    if not any(name in names for name in CONFIGS):
        raise NotFoundError(
            f"{folder} has no config.json; name a model's folder, or a file within it"
        )


def _with_load(
    files: FolderFiles,
    indexes: Sequence[Index],
    held: "Sequence[Target] | None",
    paths: Mapping[str, str],
) -> FolderFiles:
    """Note which tensors the load takes from each file. `paths` gives a file's, by its name."""
    stored = [entry for index in indexes for entry in index.entries]
    entries = stored if held is None else [it.entry for it in held]
    tensors = {paths[file.name]: list[str]() for index in indexes for file in index.files}
    if tensors.keys() <= files.pins.keys():
        for entry in entries:
            tensors[paths.get(entry.source.name) or next(reversed(tensors))].append(entry.name)
        total = len(stored)
    else:  # They came from a holder, and the folder says which file each is of.
        names, total = {entry.name for entry in entries}, sum(map(len, files.held.values()))
        tensors = {path: [it for it in own if it in names] for path, own in files.held.items()}
    cast = next((it.dtype.name for it in held or () if it.dtype is not it.entry.dtype), None)
    partial, metadata = len(entries) < total, {} if indexes[1:] else indexes[0].metadata
    return replace(files, held=tensors, cast=cast, partial=partial, metadata=metadata)


def _of_stand_in(place: StandInLocation) -> FolderFiles:
    stand_in = place.stand_in
    files = stand_in.files
    if scheme_of(stand_in.root.name) is None:
        files = replace(files, files=read_contents(Path(stand_in.root.name)))
    return files.within(place.folder.path)


async def _of_store(
    job: Job, sources: Sequence[str], pinned: Mapping[str, Source], code: bool
) -> tuple[FolderFiles, dict[str, str]]:
    locator = Locator(job, sources, "side files")
    first = await job.run(locator.locate, sources[0])
    folder = await job.run(first.parent if first.name in pinned else partial(folder_of, first))
    paths = {name: _path_in(folder.name, name) for name in pinned}
    locations = [await job.run(locator.locate, it) for it in sources if folder is not first]
    named = {_path_in(folder.name, it.name): it for it in locations}
    if "" in named or "" in paths.values() or (sources[1:] and not named):
        named, paths = {}, dict.fromkeys(paths, "")  # The folder is not all that is loaded.
    loaded = {paths[name]: file for name, file in pinned.items() if paths[name]}
    for _ in range(_MOST_FETCHES):
        fetch = _Fetch(job, folder, code, named, loaded)
        if await fetch.run():
            break
    else:
        raise IntegrityError(
            f"the config and tokenizer files of {folder.name} keep changing as they are read; load "
            "it again once it has been written"
        )
    await locator.remember()
    pins = fetch.pins()
    named = {path: location for path, location in named.items() if path in pins}
    origins = {"": folder.name} | {path: location.name for path, location in named.items()}
    if scheme_of(folder.name) == "hf":
        from streamer.sources.hub.source import at_commit

        origins = {path: at_commit(job, name) for path, name in origins.items()}
    files = FolderFiles(
        name=folder.name, source=public(sources[0]), files=fetch.data, pins=pins, origins=origins
    )
    if named and list(named) != _usual_choice(fetch.data):
        shards = [it for path in named for it in named_by(path, fetch.data[path], guess=False)]
        files = files.standing_for(list(named), {*named, *shards, *paths.values()})
    elif named:
        files = replace(files, origins={"": origins[""]})
    return files.signed(sources), paths


def _usual_choice(paths: Collection[str]) -> list[str]:
    with suppress(FormatError, NotFoundError):
        return layouts.choose_files("", [path for path in paths if "/" not in path], None)
    return []


def _path_in(folder: str, name: str) -> str:
    """Empty if the file is not in the folder."""
    prefix = folder.rstrip("/") + "/"
    path = posixpath.normpath(name[len(prefix) :].lstrip("/")) if name.startswith(prefix) else ""
    path = unquote(path) if scheme_of(name) in ("http", "https") else path
    return path if is_plain_path(path) else ""


@dataclass
class _Fetch:
    """One pass over a folder."""

    job: Job
    folder: Location
    code: bool
    named: Mapping[str, Location]
    """The files that the sources name."""
    loaded: Mapping[str, Source]
    """The files that a load has open."""
    opened: dict[str, Source] = field(default_factory=dict)
    data: dict[str, bytes] = field(default_factory=dict)
    guess: bool = False
    denial: Exception | None = None

    async def run(self) -> bool:
        """Whether all the files were there together, at one moment."""
        job, listed = self.job, await self._list()
        self.guess = listed is None
        tried, paths = set[str](), {*(listed or USUAL_NAMES), *self.named, *self.loaded}
        while paths and len(tried) < MOST_FILES:
            found = await job.map(self._open, sorted(paths), _CONCURRENCY)
            if self.denial:
                raise self.denial
            if None in found:
                return False
            require_config(self.folder.name, self.data)
            tried |= paths
            paths = {path for each in found for path in each or ()} - tried
            paths = {path for path in paths if self._wants(path)}
        await job.map(partial(self._read_weights, self._small()), self._weights(), _CONCURRENCY)
        self.data = dict(sorted(self.data.items()))
        if scheme_of(self.folder.name) == "hf":  # A job reads one commit.
            return True
        current = await job.map(self._is_current, self.opened, _CONCURRENCY)
        return all(current) and (self.guess or await self._list() == listed)

    def pins(self) -> dict[str, Pin]:
        return {
            path: Pin(file.size, file.version, digest(file.head), digest(self.data[path]))
            for path, file in sorted(self.opened.items())
            if self._is_weights(path)
        }

    async def _list(self) -> list[str] | None:
        def enter(path: str, beside: list[str]) -> bool:
            if path.count("/") == 1:  # A file may lie in any folder, so do not walk just any.
                require_config(self.folder.name, beside)
            return path.count("/") <= _DEEPEST and not _NOT_A_PART.fullmatch(path.split("/")[-2])

        if (paths := await list_tree(self.job, self.folder, enter)) is None:
            return None
        require_config(self.folder.name, paths)
        places = [posixpath.split(path) for path in paths if self._wants(path)]
        parts = {at for at, name in places if _PART.fullmatch(name) or layouts.is_weights(name)}
        return [posixpath.join(at, name) for at, name in places if not at or at in parts]

    def _wants(self, path: str) -> bool:
        name = posixpath.basename(path)
        is_code = self.code and _CODE.fullmatch(name)
        return bool(is_code or _SIDE_FILE.fullmatch(name) or layouts.is_weights(name))

    def _is_weights(self, path: str) -> bool:
        """Or an index."""
        name = posixpath.basename(path)
        if path in self.loaded or layouts.is_weights(name):
            return True
        return path in self.named and not _SIDE_FILE.fullmatch(name)

    def _weights(self) -> list[str]:
        return sorted(self.opened.keys() - self.data.keys())

    def _small(self) -> set[str]:
        """The files of weights to keep whole. A model's own are left for its load to fetch."""
        small, room = set[str](), LARGEST_BYTES
        for path in sorted(self._weights(), key=lambda it: not _MODULE.fullmatch(it)):
            size, name = self.opened[path].size, posixpath.basename(path)
            group = layouts.group_of(name, None)
            is_shard = group is None or group.shards is not None
            is_own = path in self.loaded or path in self.named or (path == name and is_model(name))
            fits = size <= room and (size <= _SMALL_BYTES or _MODULE.fullmatch(path))
            if fits and not (is_own or is_shard):
                small.add(path)
                room -= size
        return small

    def _location(self, path: str) -> Location:
        return self.named.get(path) or self.folder.child(path)

    def _open(self, path: str) -> list[str] | None:
        """Read a file, unless it is weights. Gives those that it names, or `None` if it changed."""
        try:
            file = self.loaded.get(path) or self._location(path).open()
        except (NotFoundError, DeniedError) as error:
            # S3 denies a missing key to whoever may not list. For config.json, report the denial.
            denied = isinstance(error, DeniedError) and path == CONFIGS[0]
            if denied:
                self.denial = error
            elif path in self.named or not (self.guess or self._is_weights(path)):
                raise
            elif not self.guess:
                self.job.warn(f"{quote(path)} is left out of the model's folder, since {error}")
            return []
        if self.guess and is_web_page(file.head):
            return []
        self.opened[path] = file
        if self._is_weights(path) and not path.endswith(".json"):
            return []
        if file.size > LARGEST_BYTES:
            raise FormatError(
                f"{file.name} has {file.size} bytes, above the {LARGEST_BYTES} allowed for a "
                "config or tokenizer file; move it out of the model's folder"
            )
        if not self._keep(path, file.size):
            return None
        return named_by(path, self.data[path], guess=self.guess)

    def _read_weights(self, small: set[str], path: str) -> None:
        file = self.opened[path]
        header_bytes = 8 + int.from_bytes(file.head[:8], "little")
        if path in small or file.size == len(file.head):
            self._keep(path, file.size)
        elif safetensors.matches(file.head) and header_bytes <= min(
            file.size, header.MAX_HEADER_BYTES
        ):
            self._keep(path, header_bytes)
        else:  # Other formats spread their headers over the file. This much tells which it is.
            self._keep(path, _MAGIC_BYTES)

    def _keep(self, path: str, nbytes: int) -> bool:
        self.job.claim_memory(self.opened[path].name, 2 * nbytes)
        with suppress(IntegrityError):
            self.data[path] = self.opened[path].read(0, nbytes)
        return path in self.data or self._changed(path)

    def _is_current(self, path: str) -> bool:
        file = self.opened[path]
        with suppress(IntegrityError, NotFoundError):
            if isinstance(file, HttpSource) and file.version and file.size:
                with file.reader(0, 1) as reader:  # Each request checks the version.
                    reader.fill([memoryview(bytearray(1))])
                return path in self.data
            now = self._location(path).open()
            if (now.size, now.version, now.head) == (file.size, file.version, file.head):
                kept = self.data.get(path)
                # The disk cache fetches again what it doubts, such as JSON that does not parse.
                is_sure = now.version and not self.job.config.cache_dir
                if kept is not None and (is_sure or now.read(0, len(kept)) == kept):
                    return True
        return self._changed(path)

    def _changed(self, path: str) -> bool:
        if path in self.loaded:
            raise IntegrityError(
                f"{self.loaded[path].name} changed after it was opened, so the config beside it "
                "may be another version's; load it again",
                source=self.loaded[path].name,
            )
        return False
