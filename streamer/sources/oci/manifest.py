"""Manifests and image indexes: which blobs a reference stands for, and what each one is."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from streamer.errors import FormatError, quote, quote_all
from streamer.units import MiB

from .names import DIGEST

MAX_MANIFEST_BYTES = 4 * MiB  # What registries accept.
MAX_LAYERS = 10_000
MAX_INDEX_DEPTH = 4

MEDIA_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)

_IMAGE_CONFIGS = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
_IMAGE_LAYER = re.compile(r"application/vnd\.(oci\.image\.layer|docker\.image\.rootfs)\.")
_TAR = re.compile(r"[.+]tar([.+](gzip|zstd))?$")
_EMPTY = "application/vnd.oci.empty.v1+json"
_TITLE, _FILEPATH = "org.opencontainers.image.title", "org.cncf.model.filepath"
_UNPACK = "io.deis.oras.content.unpack"
# Docker's first model artifacts name no files, so its tools name them by their types.
_DOCKER_FILES = {
    "application/vnd.docker.ai.safetensors": ("model", ".safetensors"),
    "application/vnd.docker.ai.gguf.v3": ("model", ".gguf"),
    "application/vnd.docker.ai.chat.template.jinja": ("chat_template", ".jinja"),
    "application/vnd.docker.ai.license": ("LICENSE", ""),
}


class Layer(NamedTuple):
    digest: str
    size: int
    path: str | None
    """The file that it is or, for an archive, that it says it holds."""
    is_archive: bool

    @property
    def sha256(self) -> bytes:
        return bytes.fromhex(self.digest.partition(":")[2])

    @property
    def short_name(self) -> str:
        return self.digest[:19]


class Manifest(NamedTuple):
    layers: list[Layer]
    is_image: bool
    """Its layers are changes to a file system, rather than a model's files."""


def parse_manifest(name: str, data: bytes, architecture: str) -> Manifest | str:
    """For an index, the digest of the manifest to read in its place."""
    if len(data) > MAX_MANIFEST_BYTES:
        raise past_limit(name, "the size of its manifest", MAX_MANIFEST_BYTES)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise _invalid(name, "it is not JSON") from None
    if _field(name, document, "schemaVersion", int) != 2:
        raise _invalid(name, "its schemaVersion is not 2")
    if ("manifests" in document) == ("layers" in document):
        raise _invalid(name, "it must have either layers or manifests")
    entries = _field(name, document, "layers" if "layers" in document else "manifests", list)
    if len(entries) > MAX_LAYERS:
        raise past_limit(name, "the number of its manifest's entries", MAX_LAYERS)
    if "manifests" in document:
        return _choose(name, entries, architecture)
    config_type = _field(name, _field(name, document, "config", dict), "mediaType", str)
    is_image = config_type in _IMAGE_CONFIGS and not document.get("artifactType")
    return Manifest(_layers(name, entries, is_image), is_image)


def past_limit(name: str, what: str, limit: int) -> FormatError:
    return FormatError(
        f"{name}: {what} is above the limit of {limit}; publish the model's files alone, with "
        "`oras push`"
    )


def _choose(name: str, entries: list[Any], architecture: str) -> str:
    platforms = {}
    for entry in entries:
        platform = _field(name, entry, "platform", dict)
        system, machine = (_field(name, platform, key, str) for key in ("os", "architecture"))
        if system != "unknown":  # That marks an attestation.
            platforms[_digest(name, entry)] = f"{system}/{machine}"
    own = [digest for digest, it in platforms.items() if it == f"linux/{architecture}"]
    if len(choices := own or list(platforms)) == 1:
        return choices[0]
    listed = quote_all([f"@{digest} ({platforms[digest]})" for digest in choices])
    raise FormatError(
        f"{name} is an index with {len(own)} manifests for linux/{architecture}; name one by its "
        f"digest: {listed or 'it has none'}"
    )


def _layers(name: str, entries: list[Any], is_image: bool) -> list[Layer]:
    layers, unnamed = list[Layer](), list[tuple[int, str]]()
    for entry in entries:
        kind, size = _field(name, entry, "mediaType", str), _field(name, entry, "size", int)
        notes = _field(name, entry, "annotations", dict)
        path = _field(name, notes, _FILEPATH, str) or _field(name, notes, _TITLE, str) or None
        if not 0 <= size < 1 << 62:
            raise _invalid(name, f"a layer has the size {quote(size)}")
        if kind.endswith("+encrypted"):
            raise FormatError(f"{name} has encrypted layers ({quote(kind)}); publish it decrypted")
        if _IMAGE_LAYER.match(kind):  # `oras push` gives this type to plain files too.
            is_archive = is_image or not path or notes.get(_UNPACK) == "true"
        else:
            is_archive = bool(_TAR.search(kind)) or notes.get(_UNPACK) == "true"
        if not (path or is_archive):
            if kind == _EMPTY:
                continue
            unnamed.append((len(layers), kind))
        layers.append(Layer(_digest(name, entry), size, path, is_archive))
    totals, seen = Counter(kind for _, kind in unnamed), Counter[str]()
    for number, kind in unnamed:
        seen[kind] += 1
        stem, suffix = _DOCKER_FILES.get(kind, (None, ""))
        shard = f"-{seen[kind]:05}-of-{totals[kind]:05}" if totals[kind] > 1 else ""
        path = f"{stem}{shard}{suffix}" if stem else layers[number].digest.replace(":", "-")
        layers[number] = layers[number]._replace(path=path)
    return layers


def _digest(name: str, entry: object) -> str:
    digest: str = _field(name, entry, "digest", str)
    if not DIGEST.fullmatch(digest):
        raise _invalid(name, f"the digest {quote(digest, 40)} is no SHA-256")
    return digest


def _field(name: str, parent: object, key: str, kind: type) -> Any:
    """A member of an object. One that is absent or null is empty."""
    if not isinstance(parent, dict):
        raise _invalid(name, f"what should hold {key} is no object")
    value = parent.get(key)
    if value is not None and type(value) is not kind:
        raise _invalid(name, f"its {key} is {quote(value, 40)}")
    return kind() if value is None else value


def _invalid(name: str, fault: str) -> FormatError:
    return FormatError(f"{name} has a manifest that cannot be read: {fault}; push it again")
