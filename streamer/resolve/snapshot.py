"""Reading a model's small files and headers, and checking that they were all there together."""

import posixpath
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from streamer.errors import DeniedError, FormatError, IntegrityError, NotFoundError, quote
from streamer.formats.distributed.names import FIRST_FILES
from streamer.formats.safetensors import header
from streamer.formats.safetensors import reader as safetensors
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import Location, Source, is_web_page
from streamer.sources.http.source import HttpSource
from streamer.units import MiB
from streamer.urls import scheme_of

from .folder_files import (
    CONFIGS,
    LARGEST_BYTES,
    Pin,
    digest,
    is_model,
)
from .listing import MOST_FILES, USUAL_NAMES, list_tree, named_by

_SMALL_BYTES = 16 * MiB
_MAGIC_BYTES = 64
_DEEPEST = 3
_CONCURRENCY = 32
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


def _is_of_weights(name: str) -> bool:
    return layouts.is_weights(name) or name in FIRST_FILES


def has_config(names: Collection[str]) -> bool:
    return any(name in names for name in CONFIGS)


def require_config(folder: str, names: Collection[str]) -> None:
    if not has_config(names):
        raise NotFoundError(
            f"{folder} has no config.json; name a model's folder, or a file within it"
        )


@dataclass
class Snapshot:
    """One pass over a folder."""

    job: Job
    folder: Location
    code: bool
    named: Mapping[str, Location]
    """The files that the sources name."""
    loaded: Mapping[str, Source]
    """The files that a load has open."""
    bare: bool = False
    """Whether weights will do without a config."""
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
            self._is_model(self.data)
            tried |= paths
            paths = {path for each in found for path in each or ()} - tried
            paths = {path for path in paths if self._wants(path)}
        await job.map(partial(self._read_weights, self._small()), self._weights(), _CONCURRENCY)
        self.data = dict(sorted(self.data.items()))
        if scheme_of(self.folder.name) in ("hf", "oci"):  # A job reads one commit or digest.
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
            if path.count("/") == 1 and not self._is_model(beside):
                return False  # A file may lie in any folder, so do not walk just any.
            return path.count("/") <= _DEEPEST and not _NOT_A_PART.fullmatch(path.split("/")[-2])

        if (paths := await list_tree(self.job, self.folder, enter)) is None:
            return None
        if not self._is_model(paths) and self.named:
            return sorted(self.named)  # What lies beside it is not its own.
        places = [posixpath.split(path) for path in paths if self._wants(path)]
        parts = {at for at, name in places if _PART.fullmatch(name) or layouts.is_weights(name)}
        return [posixpath.join(at, name) for at, name in places if not at or at in parts]

    def _is_model(self, names: Collection[str]) -> bool:
        if not self.bare:
            require_config(self.folder.name, names)
        return has_config(names)

    def _wants(self, path: str) -> bool:
        name = posixpath.basename(path)
        is_code = self.code and _CODE.fullmatch(name)
        return bool(is_code or _SIDE_FILE.fullmatch(name) or _is_of_weights(name))

    def _is_weights(self, path: str) -> bool:
        """Or an index."""
        name = posixpath.basename(path)
        if path in self.loaded or _is_of_weights(name):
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
            if denied and not (self.bare and self.guess):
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
