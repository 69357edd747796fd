"""What a real registry holds: artifacts, images and indexes."""

import json
import random
import tarfile
import warnings

import pytest
import torch

import streamer
from streamer.errors import (
    BudgetError,
    FormatError,
    IntegrityError,
    NotFoundError,
    OptionError,
    SourceError,
    StreamerWarning,
)
from streamer.sources import locate
from streamer.sources.oci import source as oci
from streamer.urls import join
from tests.conftest import require_program
from tests.rigs.registries import (
    COMPRESS,
    INDEX,
    MANIFEST,
    TAR,
    TITLE,
    Blob,
    Package,
    as_artifact,
    as_image,
    as_modelpack,
    digest_of,
    files_in,
    layer,
    tar_of,
)
from tests.rigs.tensors import assert_identical, random_blocks, small_model, write, write_sharded

pytestmark = pytest.mark.filterwarnings(
    "error::streamer.errors.StreamerWarning", "ignore:.*slow pass"
)


def blob_bytes(front):
    return sum(len(it.body) for it in front.answers if "/blobs/" in it.path)


def resolutions(front, tag="v1"):
    return [it for it in front.answers if it.path.endswith(f"/manifests/{tag}")]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_files_pushed_by_oras(registry, front, repository, model, tensors, tmp_path):
    require_program("oras")
    url = front.to(registry.oras("push", f"{repository}:latest", *files_in(model), cwd=model))
    bare = url.removesuffix(":latest")
    for source in (url, bare, join(bare, "model.safetensors.index.json")):
        front.answers.clear()
        assert_identical(streamer.load(source, verify=True), tensors)
        assert len(resolutions(front, "latest")) == 1
    assert files_in(streamer.download(bare, tmp_path / "copy", verify=True)).items() >= (
        files_in(model).items()
    )


def test_a_folder_pushed_by_oras(registry, repository, model, tensors):
    require_program("oras")
    url = registry.oras("push", f"{repository}:v1", model.name, cwd=model.parent)
    for source in (url, f"{url}/{model.name}"):
        with pytest.warns(StreamerWarning, match="gzip layer.*oras push REFERENCE FILE") as caught:
            assert_identical(streamer.load(source, verify=True), tensors)
        assert len(caught) == 1


@pytest.mark.parametrize("kind", ["raw", "tar", "tar+gzip", "tar+zstd"])
def test_modelpack(push, model, tensors, kind):
    url = push(as_modelpack(model, kind))
    for verify in (False, True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_identical(streamer.load(url, verify=verify), tensors)
        assert ["one slow pass" in str(it.message) for it in caught] == [True] * ("+" in kind)


def test_dockers_artifact_names_its_shards_by_their_order(push, model, tensors, tmp_path):
    files, kind = files_in(model), "application/vnd.docker.ai."
    shards = [Blob(it, kind + "safetensors") for at, it in files.items() if at.endswith("tensors")]
    configs = tar_of({path: it for path, it in files.items() if path.endswith(".json")})
    layers = [*shards, Blob(configs, kind + "vllm.config.tar"), Blob(b"Free", kind + "license")]
    url = push(Package(layers, kind + "model.config.v0.1+json"))
    assert_identical(streamer.load(url, verify=True), tensors)
    copied = files_in(streamer.download(url, tmp_path / "copy"))
    assert copied.items() >= (files | {"LICENSE": b"Free"}).items()


def test_plain_files_under_an_images_config(push, model, tensors):
    assert_identical(streamer.load(push(Package(as_artifact(model).layers))), tensors)


@pytest.mark.parametrize("pack", [as_artifact, as_image])
def test_only_the_wanted_bytes_are_fetched(push, front, tmp_path, pack):
    write(tensors := random_blocks(8, 1 << 20), tmp_path / "m/model.safetensors")
    url = push(pack(tmp_path / "m"))
    assert_identical(streamer.load(url, include=["t05"]), {"t05": tensors["t05"]})
    assert blob_bytes(front) < 1.25 * (1 << 20)


@pytest.mark.parametrize("kind", ["+gzip", "+zstd", "modelpack"])
def test_a_compressed_layer_is_fetched_once(push, front, tmp_path, kind, monkeypatch):
    write_sharded(tensors := random_blocks(4, 1 << 20), folder := tmp_path / "m", 2)
    if kind == "modelpack":  # These need no disk.
        package = as_modelpack(folder, "tar+zstd")
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    else:
        package = as_image(folder, "models/", kind)
    config = streamer.Config(chunk_bytes=128 << 10)
    assert_identical(streamer.load(push(package), config=config), tensors)
    assert blob_bytes(front) == sum(len(it.data) for it in package.layers)


def test_no_room_for_a_compressed_layer(push, model, tmp_path, monkeypatch):
    url = push(as_image(model, "models/", "+gzip"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(BudgetError, match="set TMPDIR"):
        streamer.load(url)


@pytest.mark.parametrize("compression", ["", "+gzip"])
def test_a_warm_cache_asks_only_for_the_manifest(
    push, front, model, tensors, tmp_path, compression
):
    url, config = push(as_image(model, "models/", compression)), streamer.Config(cache_dir=tmp_path)
    streamer.load(url, config=config)
    front.answers.clear()
    assert_identical(streamer.load(url, config=config), tensors)
    assert front.answers == resolutions(front)
    assert_identical(streamer.load(url, config=config, verify=True), tensors)
    write_sharded(newer := small_model(1), model)
    push(as_image(model, "models/", compression))
    assert_identical(streamer.load(url, config=config), newer)
    front.meddle = lambda answer: answer.refuse(502)
    with pytest.warns(StreamerWarning, match="the cached copy is used"):
        assert_identical(streamer.load(url, config=config), newer)


def test_a_tag_that_moves_is_not_followed(push, model, tensors):
    url = push(first := as_artifact(model))
    folder = streamer.model_folder(url)
    with streamer.open(url) as checkpoint:
        write_sharded(newer := small_model(1), model)
        push(as_artifact(model))
        assert_identical(dict(checkpoint.stream(checkpoint.info.tensors)), tensors)
    assert_identical(streamer.load(url), newer)
    digest = digest_of(first.manifest)
    for pinned in (folder, f"{url}@{digest}", f"{url.removesuffix(':v1')}@{digest}"):
        assert_identical(streamer.load(pinned), tensors)


@pytest.mark.parametrize("with_cache", [False, True])
@pytest.mark.parametrize("pack", [as_artifact, as_image])
def test_verify_finds_a_damaged_blob(registry, push, tmp_path, pack, with_cache):
    write(small_model(random.getrandbits(60)), tmp_path / "m/model.safetensors")
    url, data = push(package := pack(tmp_path / "m")), package.layers[-1].data
    config = streamer.Config(cache_dir=tmp_path / "cache" if with_cache else None)
    registry.stored(data).write_bytes(flipped(data, len(data) // 2))
    streamer.load(url, config=config)
    registry.stored(data).write_bytes(data if with_cache else flipped(data, len(data) // 2))
    with pytest.raises(IntegrityError, match="SHA-256"):
        streamer.load(url, verify=True, config=config)
    registry.stored(data).write_bytes(data)
    streamer.load(url, verify=True, config=config)


@pytest.mark.parametrize("kind", ["+zstd", "modelpack"])
def test_a_compressed_layer_is_always_checked(registry, push, tmp_path, kind):
    noise = torch.frombuffer(bytearray(random.randbytes(1 << 20)), dtype=torch.uint8)
    write({"w": noise}, (folder := tmp_path / "m") / "model.safetensors")
    package = (
        as_modelpack(folder, "tar+zstd") if kind == "modelpack" else as_image(folder, "", kind)
    )
    url, data = push(package), package.layers[-1].data
    registry.stored(data).write_bytes(flipped(data, 600_000))
    with pytest.raises(IntegrityError, match="SHA-256"):
        streamer.load(url)


@pytest.mark.parametrize(
    ("place", "fault", "kind", "words"),
    [
        (
            "manifests",
            lambda it: it.replace(b"config.json", b"CONFIG.json"),
            IntegrityError,
            "digest",
        ),
        ("config.json", lambda it: it.replace(b"llama", b"gemma"), IntegrityError, "SHA-256"),
        ("config.json", None, SourceError, "lacks the blob"),
    ],
)
def test_a_registry_that_gives_other_bytes(push, front, model, place, fault, kind, words):
    url, config = push(as_artifact(model)), digest_of((model / "config.json").read_bytes())

    def meddle(answer):
        if (config if place == "config.json" else place) in answer.path:
            answer.body = fault(answer.body) if fault else b""
            answer.status = answer.status if fault else 404

    front.meddle = meddle
    with pytest.raises(kind, match=words):
        streamer.load(url)


@pytest.mark.parametrize("kind", ["raw", "tar"])
def test_a_tokenizer_is_always_checked(registry, push, model, tmp_path, kind):
    (model / "tokenizer.json").write_text(json.dumps(random.randbytes(100_000).hex()))
    url, data = push(package := as_modelpack(model, kind)), package.layers[-1].data
    registry.stored(data).write_bytes(flipped(data, 150_000))
    with pytest.raises(IntegrityError, match="SHA-256"):
        streamer.download(url, tmp_path / "copy", config=streamer.Config(cache_dir=tmp_path / "c"))


def test_a_registry_without_ranges(push, front, registry, model, tensors):
    for package in (as_artifact(model), as_image(model, "models/")):
        blobs = {digest_of(it.data): it.data for it in package.layers}
        front.meddle = lambda answer, blobs=blobs: (
            (data := blobs.get(answer.path.rpartition("/")[2])) and answer.refuse(200, data)
        )
        assert_identical(streamer.load(push(package), verify=True), tensors)


def test_faults_are_retried(push, front, model, tensors, sleeps):
    chance = random.Random(0)

    def meddle(answer):
        if (roll := chance.random()) < 0.15:
            answer.refuse(chance.choice([429, 500, 503]))
        elif roll < 0.4:
            answer.cut = chance.randrange(len(answer.body))

    front.meddle = meddle
    for package in (as_artifact(model), as_image(model), as_modelpack(model, "tar")):
        assert_identical(streamer.load(push(package), verify=True), tensors)
    assert sleeps


def test_later_layers_win(push, model, tensors, tmp_path):
    files, stale = files_in(model, "models/"), write(small_model(1), tmp_path / "old").read_bytes()
    first, second, third = (path for path in files if path.endswith(".safetensors"))
    layers = [
        layer({"models/stale/model.safetensors": stale, "blobs/two": files[second]}, "+gzip"),
        layer({"models/model.safetensors": stale, first: stale, "models/.wh..wh..opq": b""}),
        layer(
            {"./" + path: it for path, it in files.items() if path not in (second, third)}
            | {"models/.wh.model.safetensors": b"", second: (tarfile.SYMTYPE, "/blobs/two")}
            | {"tmp/three": files[third], third: (tarfile.LNKTYPE, "tmp/three")},
            "+zstd",
        ),
        layer({".wh.tmp": b"", "latest": (tarfile.SYMTYPE, "../../models")}),
    ]
    url = push(Package(layers))
    for source in (url, f"{url}/models", f"{url}/latest/"):
        assert_identical(streamer.load(source, verify=True), tensors)
    with pytest.raises(NotFoundError):
        streamer.load(f"{url}/tmp/three")


def test_an_image_with_two_models_names_them(push, model, tensors):
    url = push(Package([layer(files_in(model, "models/a/") | files_in(model, "models/b/"))]))
    with pytest.raises(NotFoundError, match="'a/', 'b/'"):
        streamer.load(url)
    for path in ("a", "models/b"):
        assert_identical(streamer.load(f"{url}/{path}"), tensors)


def test_a_model_among_the_systems_files(push, checkpoint, tensors):
    url = push(Package([layer({"usr/share/m/weights.bin": checkpoint.read_bytes()}, "+gzip")]))
    assert_identical(streamer.load(f"{url}/usr/share/m/weights.bin", verify=True), tensors)


def test_a_large_compressed_base_is_warned_of(push, model, tensors, monkeypatch):
    url = push(Package([layer({"bin/sh": b"#!"}, "+gzip"), layer(files_in(model, "models/"))]))
    with warnings.catch_warnings(action="error", category=StreamerWarning):
        assert_identical(streamer.load(url), tensors)
    monkeypatch.setattr(oci, "_NOTICEABLE_BYTES", 10)
    with pytest.warns(StreamerWarning, match="of compressed layers"):
        streamer.load(url)


def test_a_layer_of_many_gzip_members(push, job):
    """As eStargz writes it."""
    data = tar_of({"a": b"one", "b": b"two"})
    members = b"".join(COMPRESS["+gzip"](data[at : at + 700]) for at in range(0, len(data), 700))
    assert locate(job, push(Package([Blob(members)]))).child("b").open().head == b"two"


def test_many_small_files_take_few_requests(push, front, job):
    url = push(Package([layer({f"f/{n}": bytes(600) for n in range(2000)}, "")]))
    assert len(locate(job, f"{url}/f").children()) == 2000
    assert len(front.answers) <= 8


def test_an_index(registry, repository, push, model, tensors, monkeypatch):
    def entry(package, system, machine):
        push(package, machine)
        platform = {"platform": {"os": system, "architecture": machine}}
        return Blob(package.manifest, MANIFEST).descriptor | platform

    def index(*entries):
        data = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).encode()
        return registry.put_manifest(repository, data, INDEX)

    right, wrong = as_image(model, "models/"), Package([layer({"a": b""})])
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    attestation, arm = entry(wrong, "unknown", "unknown"), entry(wrong, "linux", "arm64")
    assert_identical(streamer.load(index(arm, entry(right, "linux", "amd64"))), tensors)
    other = entry(right, "linux", "s390x")
    assert_identical(streamer.load(index(attestation, other)), tensors)
    with pytest.raises(
        FormatError, match=f"name one by its digest.*{other['digest']} .linux/s390x"
    ):
        streamer.load(index(arm, other))


def test_two_layers_with_one_name(push):
    layers = [Blob(data, TAR, {TITLE: "model.safetensors"}) for data in (b"a", b"b")]
    with pytest.raises(FormatError, match="two layers with the file"):
        streamer.load(push(Package(layers, "application/vnd.oci.empty.v1+json")))


def test_a_missing_tag_is_asked_for_once(push, front, model):
    with pytest.raises(NotFoundError, match=r":v2 does not exist.*MANIFEST_UNKNOWN"):
        streamer.load(push(as_artifact(model)).replace(":v1", ":v2"))
    assert len(front.answers) == 1


@pytest.mark.parametrize(
    "rest",
    ["", "/", "/Upper", "/a//b", "/../a", "/a:", "/a:-", "/a@sha256:0", "/a:v1/../b", "/a?b"],
)
def test_a_bad_reference(rest):
    with pytest.raises(OptionError, match="oci://registry/repository:tag"):
        streamer.load(f"oci://127.0.0.1:1{rest}")


def test_a_channel(push, tmp_path):
    with streamer.Publisher(tmp_path / "channel") as publisher:
        for seed in (1, 2):
            publisher.publish(small_model(seed))
    url = push(as_artifact(tmp_path / "channel"))
    assert_identical(streamer.load(url), small_model(2))
    assert_identical(streamer.load(url, version=1), small_model(1))
