"""Seeds for the parsers of manifests and layers, and what must hold for any input. See fuzz/."""

import json
import tarfile
from contextlib import closing

from streamer.errors import FormatError, IntegrityError
from streamer.sources.memory import MemoryLocation
from streamer.sources.oci.manifest import Layer, Manifest, parse_manifest
from streamer.sources.oci.streams import LayerStream, compression_of
from streamer.sources.oci.tar import BLOCK, Kind, Limits, Member, list_members
from streamer.sources.oci.tree import Entry, Tree
from tests.rigs import registries
from tests.rigs.registries import Blob, Package, digest_of, tar_of

FILES = {
    "models/": None,
    "models/model.safetensors": b"weights",
    f"models/{'é' * 60}/config.json": b"{}",
    "models/.wh.old": b"",
    "etc/.wh..wh..opq": b"",
    "models/same": (tarfile.LNKTYPE, "models/model.safetensors"),
    "latest": (tarfile.SYMTYPE, "./" * 60 + "../models"),
}
TARS = [
    tar_of(FILES, it).rstrip(b"\0") + bytes(1024) for it in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)
]
PACKED = [registries.COMPRESS[kind](TARS[0]) for kind in ("+gzip", "+zstd")]
_LAYERS = [
    Blob(b"a", notes={registries.TITLE: "a/model.safetensors"}),
    Blob(b"b", "application/vnd.cncf.model.weight.v1.raw", {registries.FILEPATH: "a/b"}),
    Blob(b"c", "application/vnd.docker.ai.safetensors"),
    Blob(b"d"),
]
_ENTRY = Blob(b"").descriptor | {"platform": {"os": "linux", "architecture": "amd64"}}
MANIFESTS = [
    Package(_LAYERS, "other").manifest,
    json.dumps({"schemaVersion": 2, "manifests": [_ENTRY, Blob(b"e").descriptor]}).encode(),
]


def sealed(data):
    """With a valid checksum in each header, so that a mutant gets past that."""
    blocks = [bytearray(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
    for block in blocks:
        if len(block) == BLOCK and block[257:262] == b"ustar":
            block[148:156] = b"%06o\0 " % (sum(block) - sum(block[148:156]) + 256)
    return b"".join(blocks)


def members_of(data):
    return list(list_members("input", lambda at, n: data[at : at + n], len(data), Limits("input")))


def tree_of(*listings, is_image=True):
    layers = [(Layer(str(n), 0, None, True), members) for n, members in enumerate(listings)]
    return Tree("input", layers, is_image, Limits("input"))


def read_layer(data):
    """The refusal, or `None` once every file has been read. Any other error escapes."""
    blob = MemoryLocation("", {"blob": data}, "blob").open()
    layer, members = Layer(digest_of(data), len(data), None, True), []
    try:
        with closing(LayerStream("input", layer, blob, lambda: None)) as stream:
            for member in stream.members(Limits("input")):
                assert sum(map(len, stream.pieces(member.offset, member.size))) == member.size
                members.append(member)
            stream.finish()
        if not compression_of(data):
            assert members == members_of(data)
        _walk(tree_of(members, members))
    except (FormatError, IntegrityError) as error:
        assert not isinstance(error, IntegrityError)  # The digest is right.
        return error
    return None


def read_manifest(data):
    try:
        if isinstance(manifest := parse_manifest("input", data, "amd64"), Manifest):
            files = [[Member(it.path, Kind.FILE)] for it in manifest.layers if not it.is_archive]
            _walk(tree_of(*files, is_image=manifest.is_image))
    except FormatError as error:
        return error
    return None


def _walk(tree, path="", depth=3):
    for name in tree.children(path):
        assert name.removesuffix("/") not in ("", ".", "..") and "/" not in name[:-1]
        if not name.endswith("/"):
            assert isinstance(tree.find(path + name), Entry | None)
        elif depth:
            _walk(tree, path + name, depth - 1)
