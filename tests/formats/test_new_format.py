"""A format that is only registered works everywhere, with tensors in pieces in several files."""

import hashlib
import logging
import os
from pathlib import Path

import pytest
import torch

import streamer
from streamer import formats
from streamer.devices import HOST
from streamer.resident.filling import model_id
from streamer.resolve.resolver import resolve
from streamer.runtime.guard import Guard
from streamer.runtime.job import open_job
from streamer.sources import layouts
from streamer.sources.local import FileSource
from streamer.spec import LoadSpec
from tests.formats import toy
from tests.rigs.tensors import assert_identical, cast, random_tensor
from tests.writers.readers import each_format, read

TENSORS = {
    "matrix": random_tensor((301, 130), torch.float32),
    "bytes": torch.arange(7, dtype=torch.uint8),
    "cube": random_tensor((6, 5, 4), torch.bfloat16),
    "scalar": torch.tensor(3),
    "empty": torch.empty(0, 4),
    "vector": random_tensor((1001,), torch.float64),
}
FILES = ["model.toy", "part0.raw", "part1.raw", "part2.raw"]


@pytest.fixture(scope="module", autouse=True)
def registered():
    tables = [(it, list(it)) for it in (formats.FORMATS, layouts.WEIGHT_SUFFIXES, layouts._USUAL)]
    formats.register(toy)
    yield
    for table, before in tables:
        table[:] = before


@pytest.fixture
def path(tmp_path):
    return toy.write(TENSORS, tmp_path / "model.toy")


def test_from_a_file_a_folder_and_http(path, origin):
    for source in (path, path.parent, f"{origin.url}/model.toy", f"{origin.url}/"):
        assert_identical(streamer.load(source), TENSORS)


def test_a_folder_is_searched_for_its_suffix_and_the_choice_is_logged(path, caplog):
    path.rename(path.with_name("other.toy"))
    with caplog.at_level(logging.DEBUG, "streamer.resolve.discover"):
        assert_identical(streamer.load(path.parent), TENSORS)
    assert "other.toy', since" in caplog.text


def test_stream_cast_and_mmap(path):
    small = streamer.Config(staging_bytes=64 << 10)
    assert_identical(dict(streamer.stream(path, config=small)), TENSORS)
    assert_identical(streamer.load(path, dtype="fp16"), cast(TENSORS, torch.float16))
    assert_identical(streamer.load(path, mmap=True), TENSORS)


@pytest.mark.parametrize("rank", range(3))
def test_shard(path, rank):
    dims = {"matrix": 1, "cube": 0}
    expected = TENSORS | {name: TENSORS[name].chunk(3, dim)[rank] for name, dim in dims.items()}
    assert_identical(streamer.load(path, shard=streamer.Shard(rank, 3, dims)), expected)


def test_open_with_slices(path):
    slices = (slice(100, 200), slice(60, 70))
    with streamer.open(path) as checkpoint:
        part, whole = checkpoint.read([streamer.Read("matrix", slices=slices), "cube"])
    assert_identical(
        {"a": part, "b": whole}, {"a": TENSORS["matrix"][slices], "b": TENSORS["cube"]}
    )


def test_inspect_and_verify(path):
    found, verified = streamer.inspect(path), streamer.verify(path)
    assert (found.format, [Path(file).name for file in found.files]) == ("toy", FILES)
    assert found.tensors["matrix"].shape == (301, 130)
    assert found.bytes == sum(tensor.nbytes for tensor in TENSORS.values())
    assert {name for names in verified.unchecked.values() for name in names} == set(TENSORS)


@each_format
@pytest.mark.parametrize(("dtype", "staging"), [(None, 8192), (torch.float16, 256 << 20)])
def test_convert(path, suffix, dtype, staging):
    new, config = path.with_suffix(suffix), streamer.Config(staging_bytes=staging)
    streamer.convert(path, new, dtype=dtype, verify=False, config=config)
    assert_identical(read(new), cast(TENSORS, dtype) if dtype else TENSORS)


def test_the_stores_digests_cover_the_siblings(path, monkeypatch):
    digests = {str(it): hashlib.sha256(it.read_bytes()).digest() for it in path.parent.iterdir()}
    monkeypatch.setattr(FileSource, "sha256", property(lambda file: digests[file.name]))
    assert streamer.verify(path).checksums == {"SHA-256": 4}
    assert_identical(streamer.load(path, verify=True), TENSORS)
    assert streamer.convert(path, path.with_name("good.safetensors")).verified
    assert_identical(read(path.with_name("good.safetensors")), TENSORS)
    with path.with_name("part1.raw").open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(streamer.IntegrityError, match=r"part1\.raw"):
        streamer.convert(path, path.with_name("bad.safetensors"))
    assert not path.with_name("bad.safetensors").exists()


def test_siblings_are_pinned(path):
    with streamer.open(path) as checkpoint:
        with path.with_name("part1.raw").open("ab") as file:
            file.write(b"more")
        with pytest.raises(streamer.IntegrityError, match=r"part1\.raw"):
            checkpoint.read(["matrix"])


def test_siblings_are_cached(path, origin, tmp_path_factory):
    config = streamer.Config(cache_dir=tmp_path_factory.mktemp("cache"), retries=0)
    streamer.load(f"{origin.url}/model.toy", config=config)

    def fail(answer):
        answer.status = 503

    origin.meddle = fail
    with pytest.warns(streamer.StreamerWarning, match="is down"):
        assert_identical(streamer.load(f"{origin.url}/model.toy", config=config), TENSORS)


async def test_siblings_are_guarded_and_part_of_the_model_id(path):
    asked = []

    class Recording(Guard):
        def check_opened(self, path, fd):
            asked.append(Path(path).name)

    async def identify():
        async with open_job(streamer.Config(), Recording()) as job:
            return model_id(await resolve(job, [str(path)], LoadSpec()), LoadSpec(), HOST.name)

    before = await identify()
    assert sorted(asked) == FILES
    assert await identify() == before
    os.utime(path.with_name("part2.raw"), (0, 0))
    assert await identify() != before


def test_a_sibling_must_exist_inside_the_folder(path):
    path.with_name("part1.raw").unlink()
    with pytest.raises(streamer.NotFoundError, match=r"part1\.raw"):
        streamer.load(path)
    path.write_text(path.read_text().replace("part1.raw", "../part1.raw"))
    with pytest.raises(streamer.FormatError, match="within its folder"):
        streamer.load(path)
