"""Manifests, tar and the tree of files: against other readers, past their limits, and mutated."""

import io
import json
import random
import subprocess
import tarfile

import pytest
import zstandard

from streamer.errors import FormatError
from streamer.sources.oci import tar
from streamer.sources.oci.manifest import MAX_LAYERS, MAX_MANIFEST_BYTES
from streamer.sources.oci.tar import Kind, Limits, Member, list_members
from streamer.sources.oci.tree import Entry
from tests.conftest import require_program
from tests.rigs.registries import Blob, Package, tar_of

from .mutation import (
    MANIFESTS,
    PACKED,
    TARS,
    members_of,
    read_layer,
    read_manifest,
    sealed,
    tree_of,
)


def header(name="a", format=tarfile.PAX_FORMAT, **fields):
    info = tarfile.TarInfo(name)
    for key, value in fields.items():
        setattr(info, key, value)
    return info.tobuf(format)


def file(path):
    return Member(path, Kind.FILE)


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_any_archive_is_listed_as_tarfile_lists_it(format):
    chance, longest = random.Random(format), 24 if format == tarfile.USTAR_FORMAT else 200

    def path():
        parts = ("".join(chance.choices("ab é=\n", k=chance.randint(1, longest))) for _ in range(3))
        return "/".join(parts)

    for _ in range(30):
        files = {}
        for _ in range(chance.randrange(8)):
            link = (
                chance.choice([tarfile.SYMTYPE, tarfile.LNKTYPE]),
                path()[: 2 * longest].strip("/"),
            )
            data = chance.randbytes(chance.choice([0, 1, 511, 512, 513]))
            files[path()] = chance.choice([data, data, None, link])
        with tarfile.open(fileobj=io.BytesIO(data := tar_of(files, format))) as archive:
            expected = [(it.name, it.offset_data, it.size, it.linkname) for it in archive]
        assert [(it.path.rstrip("/"), *it[2:]) for it in members_of(data)] == expected


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_file_of_more_than_8_gib(format):
    first, size = header("large", format, size=9 << 30), 9 << 30
    after = len(first) + size

    def read(offset, nbytes):
        return (first[offset:] if offset < after else header("next")[offset - after :])[:nbytes]

    members = list_members("input", read, after + 512, Limits("input"))
    assert [(it.path, it.size) for it in members] == [("large", size), ("next", 0)]


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_file_is_never_taken_for_its_stored_bytes(tmp_path, format):
    with (tmp_path / "holes").open("wb") as holes:
        for at in range(30):
            holes.seek(at << 16)
            holes.write(b"x")
    (tmp_path / "next").write_bytes(b"x")
    command = [require_program("tar"), "-cS", "--hole-detection=raw", "-H", format, "holes", "next"]
    members = members_of(subprocess.check_output(command, cwd=tmp_path))
    assert [it[:2] for it in members] == [("holes", Kind.SPARSE), ("next", Kind.FILE)]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (header() + b"?" * 512, "no tar header at byte 512"),
        (header() + header()[:100], "no tar header at byte 512"),
        (header() + bytes(512) + header(".wh.a"), "goes on after an empty header"),
        (header(size=600) + bytes(512), "'a' ends at byte 1112"),
        (header("é")[:1024], "ends within a header"),
        (header(pax_headers={"size": "-1"}), "no valid size"),
        (header(type=b"x", size=5) + b"0 a=b".ljust(512, b"\0") + header(), "extended header"),
        (header(type=b"x", size=2 << 20), "limit of 1048576"),
        (header(type=b"L") * 9 + header(), "limit of 8"),
        (header("a" * 4097), "limit of 4096"),
        (header("../a"), "leads out of its layer"),
        (header(type=tarfile.LNKTYPE, linkname="b"), "leads to no file"),
        (zstandard.compress(header(size=1 << 30)), "compression is above the limit of 1100"),
        (zstandard.compress(header(size=600)), "ends within a file"),
        (PACKED[0][:-40], "cannot be unpacked"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_layer(data, words):
    assert words in str(read_layer(data))


def test_the_limits_are_for_all_layers_together(monkeypatch):
    monkeypatch.setattr(tar, "MAX_ENTRIES", 100)
    monkeypatch.setattr(tar, "MAX_HEADER_BYTES", 10_000)
    limits, endless = Limits("input"), lambda at, nbytes: header()
    first = list_members("input", endless, 1 << 60, limits)
    assert [next(first) for _ in range(100)]
    with pytest.raises(FormatError, match="files and folders is above the limit of 100"):
        next(list_members("input", endless, 1 << 60, limits))
    assert "limit of 100;" in str(read_layer(header("a/" * 200 + "b")))
    assert "limit of 10000" in str(read_layer(header("a" * 4000) * 3))


def manifest_with(**fields):
    document = json.loads(Package([Blob(b"a")]).manifest)
    return json.dumps(document | {"layers": [document["layers"][0] | fields]}).encode()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" " * (MAX_MANIFEST_BYTES + 1), "limit of 4194304"),
        (b'{"schemaVersion": 2, "layers": [%s0]}' % (b"0," * MAX_LAYERS), "limit of 10000"),
        (b"[" * 100_000, "not JSON"),
        (b'{"schemaVersion": 1, "fsLayers": []}', "schemaVersion"),
        (b'{"schemaVersion": 2, "layers": [], "manifests": []}', "either"),
        (manifest_with(digest="sha256:../../other"), "no SHA-256"),
        (manifest_with(size=-1), "size"),
        (manifest_with(size=True), "size"),
        (manifest_with(mediaType="application/vnd.oci.image.layer.v1.tar+encrypted"), "encrypted"),
        (
            manifest_with(mediaType="a", annotations={"org.cncf.model.filepath": "../a"}),
            "leads out",
        ),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_manifest(data, words):
    assert words in str(read_manifest(data))


def test_layers_add_up_as_a_plain_model_of_them_does():
    chance = random.Random(0)
    for _ in range(300):
        layers, expected = [], {}
        for number in range(4):
            paths = ["/".join(chance.choices("ab", k=chance.randint(1, 3))) for _ in range(4)]
            hidden, members = paths.pop(), list(map(file, paths))
            if chance.random() < 0.5:
                *folder, name = hidden.split("/")
                whiteout = chance.choice([f".wh.{name}", ".wh..wh..opq"])
                members.insert(chance.randint(0, 3), file("/".join([*folder, whiteout])))
                gone = "".join(f"{it}/" for it in folder + [name] * ("opq" not in whiteout))
                expected = {p: n for p, n in expected.items() if not _overlap(f"{p}/", gone)}
            for path in paths:
                expected = {p: n for p, n in expected.items() if not _overlap(f"{p}/", f"{path}/")}
                expected[path] = str(number)
            layers.append(members)
        assert dict(_files(tree_of(*layers), "")) == expected


def _overlap(first, second):
    return first.startswith(second) or second.startswith(first)


def _files(tree, folder):
    for path in (folder + name for name in tree.children(folder)):
        if path.endswith("/"):
            yield from _files(tree, path)
        else:
            yield path, tree.find(path).layer.digest


def test_links_that_lead_nowhere():
    links = {"loop": "loop", "up": "../../../f", "host": "/etc/passwd", "through": "f/x"}
    tree = tree_of([file("f"), *(Member(k, Kind.SYMLINK, target=it) for k, it in links.items())])
    assert [path for path in tree.children("") if isinstance(tree.find(path), Entry)] == ["f", "up"]


@pytest.mark.parametrize(
    ("paths", "at_home"),
    [
        (["models/model.pt", "opt/venv/site-packages/a.pth", "usr/lib/b.bin"], ["model.pt"]),
        (["m/model_index.json", "m/unet/model.safetensors", "x"], ["model_index.json", "unet/"]),
        (["m/a/model.pt", "m/ab/model.safetensors"], ["a/", "ab/"]),
        (["usr/share/m/model.safetensors", "x"], ["model.safetensors"]),
        (["m/.metadata", "m/__0_0.distcp", "x"], [".metadata", "__0_0.distcp"]),
    ],
)
def test_the_models_folder(paths, at_home):
    assert tree_of(list(map(file, paths))).children("") == at_home


@pytest.mark.parametrize(
    ("seeds", "read"),
    [(TARS, lambda it: read_layer(sealed(it))), (PACKED, read_layer), (MANIFESTS, read_manifest)],
    ids=["tar", "compressed", "manifest"],
)
def test_a_mutant_is_read_or_refused(seeds, read):
    chance, refusals = random.Random(0), []
    assert not any(map(read, seeds))
    for _ in range(600):
        data = bytearray(chance.choice(seeds))
        places = [at for at, byte in enumerate(data) if byte]
        for at in chance.sample(places, chance.randint(1, 3)):
            data[at] = chance.choice([*b'0179/.xLKS"\0\x80\xff', chance.randrange(256)])
        refusals.append(read(bytes(data[: chance.choice([None] * 9 + places[::97][-1:])])))
    assert any(refusals) and not all(refusals)
