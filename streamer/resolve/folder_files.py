"""Pure: one version of a model's folder, with each large file of weights as its header alone."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from streamer.dtypes import CASTABLE, DTYPES, DType, after_cast
from streamer.errors import FormatError
from streamer.formats.distributed.names import DATA_SUFFIX, is_member
from streamer.formats.index import Index
from streamer.formats.safetensors import checksums, header, reader
from streamer.sources import is_for_fsspec, layouts
from streamer.units import MiB
from streamer.urls import join, redact, scheme_of, split_store, without_logins

from .manifests import stays_inside

T = TypeVar("T")

FORMAT = 1
WHOLE_MODEL = "model.safetensors"
LARGEST_BYTES = 256 * MiB
MARKERS = MARKER, SECRETS = ".streamer-folder.json", ".streamer-secrets.json"
CONFIGS = ("config.json", "params.json", "adapter_config.json", "model_index.json", "modules.json")
"""A folder is a model's if it has one of these."""


class Pin(NamedTuple):
    """The version of a file of weights or an index, at its origin."""

    size: int
    version: str | None
    head: str
    """The `digest` of its first 64 KiB."""
    kept: str
    """The `digest` of what the folder has in its place."""


@dataclass(frozen=True, kw_only=True)
class FolderFiles:
    """Paths are relative to the folder, with `/` between their parts."""

    name: str
    """The folder's path or URL, as messages show it."""
    source: str = ""
    """What it was fetched for, as that was written but with no secret."""
    files: Mapping[str, bytes] = field(repr=False)
    pins: Mapping[str, Pin]
    origins: Mapping[str, str] = field(repr=False)
    """The source of the folder, at `""`, and of each file that was named. They may be signed."""
    chosen: Sequence[str] = ()
    """The files that the folder stands for, if the naming rules might choose others."""
    held: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The files of the load that these were fetched with, each with the tensors that it took."""
    cast: str | None = None
    """The dtype that the load cast to, if that changed any tensor."""
    partial: bool = False
    """The load left tensors out."""
    metadata: dict[str, str] = field(default_factory=dict)
    joined: bool = False
    """One header stands for all the tensors, and `origins` are the sources that give them."""
    version: int | None = None
    """Which of a channel's versions those are."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.files.values()))

    @property
    def has_side_files(self) -> bool:
        """Whether it has anything besides weights and their indexes."""
        return not self.files.keys() <= self.pins.keys()

    @property
    def describes_held(self) -> bool:
        """Whether the held tensors are the ones that the headers describe. See `as_held`."""
        return bool(self.held) and not (self.cast or self.partial)

    def facts(self) -> dict[str, Any]:
        """All but the files, for JSON and with no secret."""
        origins = {path: public(url) for path, url in self.origins.items()}
        facts = vars(self) | {"format": FORMAT, "origins": origins}
        del facts["files"]
        return facts

    @classmethod
    def from_facts(cls, facts: dict[str, Any], files: Mapping[str, bytes]) -> Self:
        """Raises `ValueError`, `KeyError`, `TypeError` or `AttributeError` if they are damaged."""
        if facts["format"] != FORMAT:
            raise ValueError(f"its format is {facts['format']!r}, and only {FORMAT} is known")
        if not all(map(is_plain_path, [*files, *facts["pins"], *facts["chosen"]])):
            raise ValueError("it names a file outside its folder")
        return cls(
            name=str(facts["name"]),
            source=str(facts["source"]),
            files=files,
            pins={path: Pin(*pin) for path, pin in facts["pins"].items()},
            origins={path: str(url) for path, url in facts["origins"].items()},
            chosen=tuple(facts["chosen"]),
            held={path: list(names) for path, names in facts["held"].items()},
            cast=facts["cast"] and DTYPES[facts["cast"]].name,
            partial=bool(facts["partial"]),
            metadata=dict(facts["metadata"]),
            joined=bool(facts["joined"]),
            version=facts["version"] and int(facts["version"]),
        )

    def encode(self) -> bytes:
        """A line of JSON, and then the files end to end. Equal records give equal bytes."""
        sizes = {path: len(self.files[path]) for path in sorted(self.files)}
        line = json.dumps(self.facts() | {"sizes": sizes}).encode()
        return b"".join([line, b"\n", *map(self.files.__getitem__, sizes)])

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            position = data.index(b"\n") + 1
            facts, files = json.loads(data[:position]), {}
            for path, size in facts.get("sizes", {}).items():
                files[path], position = data[position : position + size], position + size
            record = cls.from_facts(facts, files)
            if position != len(data):
                raise ValueError(f"it has {len(data)} bytes, and calls for {position}")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise FormatError(
                f"the record of a model's files cannot be read ({error}); load the model again, "
                "with one release of streamer on both sides"
            ) from None
        return record

    def signed(self, sources: Sequence[str]) -> Self:
        """With the credentials and the queries of the sources that it was fetched for."""
        own = {public(source): source for source in sources}

        def sign(url: str) -> str:
            if is_for_fsspec(url) and public(url) not in own:
                (root, key), signed_root = split_store(url), split_store(sources[0])[0]
                return f"{signed_root}/{key}" if root == public(signed_root) else url
            if public(url) in own or not (_is_web(url) and _is_web(sources[0])):
                return own.get(public(url), url)
            return urlsplit(sources[0])._replace(path=urlsplit(url).path).geturl()

        return replace(self, origins={path: sign(url) for path, url in self.origins.items()})

    def without_code(self) -> Self:
        return self._with({path: it for path, it in self.files.items() if not path.endswith(".py")})

    def joining(self, sources: Sequence[str], index: Index) -> Self:
        """With one header for weights that are no files of this folder, such as a channel's."""
        tensors = [entry[:3] for entry in index.entries if not header.refusal(*entry[:3])]
        head = _framed(tensors, {})
        size = len(head) + sum(entry.nbytes for entry in index.entries)
        sides = {
            path: data
            for path, data in self.files.items()
            if is_plain_path(path)
            and (path not in self.pins or self._is_addition(path))
            and not is_member(path)
        }
        return replace(
            self,
            source=public(sources[0]),
            files=sides | {WHOLE_MODEL: head},
            pins={WHOLE_MODEL: Pin(size, identity_of(index), digest(head), digest(head))},
            origins={str(number or ""): source for number, source in enumerate(sources)},
            chosen=(),
            joined=True,
            version=index.version,
        )

    def within(self, subfolder: str) -> Self:
        if not subfolder:
            return self

        def inside(by_path: Mapping[str, T]) -> dict[str, T]:
            paths = (path for path in by_path if path.startswith(f"{subfolder}/"))
            return {path[len(subfolder) + 1 :]: by_path[path] for path in paths}

        root = {"": join(self.origins[""], subfolder)} if self.origins else {}
        return type(self)(
            name=f"{self.name.rstrip('/')}/{subfolder}",
            source=public(root.get("", "")),
            files=inside(self.files),
            pins=inside(self.pins),
            origins=root | inside(self.origins),
        )

    def standing_for(self, chosen: Sequence[str], needed: Collection[str]) -> Self:
        """Without the other models at its top, since engines read every header that is there."""
        files = {
            path: data
            for path, data in self.files.items()
            if "/" in path or path not in self.pins or path in needed or self._is_addition(path)
        }
        return replace(self._with(files), chosen=tuple(chosen))

    def as_held(self) -> Self:
        """The folder of the tensors that are held: their layout alone, as selected and cast."""
        if not self.held:
            return self
        files, held = dict(self.files), dict(self.held)
        if not self.describes_held:
            cast = DTYPES[self.cast] if self.cast else None
            names = {name for names in held.values() for name in names}
            for path, own in self.held.items():
                if path.endswith(".json"):
                    files[path] = _index_of(files[path], names)
                elif not own:
                    del files[path], held[path]
                elif reader.matches(files[path]):
                    files[path] = _header_of(files[path], set(own), cast)
            if cast and "config.json" in files:
                files["config.json"] = _config_of(files["config.json"], cast)
        indexes = [path for path in held if path.endswith(".json")]
        chosen = [path for path in self.chosen if path in held] or indexes or list(held)
        described = replace(self._with(files), held=held, cast=None, partial=False)
        return described.standing_for(chosen, held)

    def _is_addition(self, path: str) -> bool:
        """Whether weights are here whole, and are not those of the model itself."""
        return len(self.files[path]) == self.pins[path].size and ("/" in path or not is_model(path))

    def _with(self, files: Mapping[str, bytes]) -> Self:
        pins = {
            path: pin if files[path] is self.files[path] else pin._replace(kept=digest(files[path]))
            for path, pin in self.pins.items()
            if path in files
        }
        return replace(self, files=files, pins=pins)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def identity_of(index: Index) -> str:
    """A digest of the versions of its files."""
    # Which of these are opened depends on `include`. Each save replaces their metadata too.
    files = [it for it in index.files if not it.name.endswith(DATA_SUFFIX)]
    return digest(ascii([(it.size, it.version, digest(it.head)) for it in files]).encode())


def public(source: str) -> str:
    """Without its secrets. Except on the web, `?` is part of a key."""
    if is_for_fsspec(source):
        return without_logins(source)
    return redact(source) if _is_web(source) else source


def is_plain_path(path: str) -> bool:
    """Whether it lies within its folder, and cannot be taken for a marker."""
    return stays_inside(path) and not any(part in (".", *MARKERS) for part in path.split("/"))


def is_model(name: str) -> bool:
    """Whether a file has the name of a whole model or of its shard, and not of an addition."""
    group = layouts.group_of(name, None)
    return group is not None and group.names_a_model and not group.is_adapter


def _is_web(source: str) -> bool:
    return scheme_of(source) in ("http", "https")


def _index_of(data: bytes, names: Collection[str]) -> bytes:
    shards = {name: it for name, it in json.loads(data)["weight_map"].items() if name in names}
    return json.dumps({"metadata": {}, "weight_map": shards}, indent=2).encode()


def _header_of(data: bytes, names: Collection[str], cast: DType | None) -> bytes:
    fields = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = fields.pop("__metadata__", None) or {}
    metadata.pop(checksums.KEY, None)
    tensors = []
    for name, it in fields.items():
        if name in names:
            if it["dtype"] == "F4":  # torch packs two values into each element.
                it["shape"][-1] //= 2
            dtype = after_cast(DTYPES[header.TORCH_NAMES[it["dtype"]]], cast)
            tensors.append((name, dtype, tuple(it["shape"])))
    return _framed(tensors, metadata)


def _framed(tensors: Sequence[header.Description], metadata: Mapping[str, str]) -> bytes:
    text = header.encode(tensors, metadata)[0]
    return bytes(header.framed(text, len(text) + -len(text) % 8))


def _config_of(data: bytes, cast: DType) -> bytes:
    """Engines take their dtype from the config, and would cast the weights back."""
    floats = [dtype.name for dtype in CASTABLE]

    def recast(fields: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key in ("dtype", "torch_dtype") if fields.get(key) in floats]
        return fields | dict.fromkeys(keys, cast.name)

    with suppress(ValueError, RecursionError):  # A broken config is for its reader to report.
        data = json.dumps(json.loads(data, object_hook=recast), indent=2).encode()
    return data
