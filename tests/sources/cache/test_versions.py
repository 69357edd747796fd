"""The cache never joins two versions, and never keeps a bad reply for good."""

import json
import os

import pytest
import torch

import streamer
from streamer.errors import IntegrityError, SourceError, StreamerWarning
from streamer.sources.base import PROBE_BYTES
from streamer.units import MiB
from tests.rigs.origin import start_origin
from tests.rigs.tensors import assert_identical, write, write_sharded
from tests.sources.cache.rig import UniqueTags, fetched, go_down


def twin(number):
    """Every version has the same size and the same first 64 KiB, in one file or in two shards."""
    frozen = {f"a{n}": torch.zeros(1 << 15) for n in range(2)}
    return frozen | {f"b{n}": torch.full((1 << 17,), float(number)) for n in range(2)}


def publish(number, path):
    if path.suffix == ".pt":
        torch.save(twin(number), path)
    elif path.suffix:
        write(twin(number), path)
    else:
        write_sharded(twin(number), path, shards=2)
    for file in [path, *path.glob("*")]:
        os.utime(file, (1, 1))


@pytest.fixture
def fixed(origin):
    """An origin whose ETag never changes, as nginx's does not for one size and time."""
    origin.meddle = lambda answer: answer.headers.update(ETag='"1-140000"')
    return origin


@pytest.mark.parametrize("name", ["m.safetensors", "shards"])
def test_a_part_of_one_version_is_not_completed_from_the_next(load, nginx, tmp_path, name):
    url = f"{nginx.url}/{(tmp_path / name).relative_to(nginx.root)}"
    publish(1, tmp_path / name)
    load(url, include=["?0"])
    publish(2, tmp_path / name)
    for _ in range(2):
        assert_identical(load(url), twin(2))


@pytest.mark.parametrize("name", ["m.safetensors", "shards"])
def test_parts_that_two_loads_fetched_are_not_joined(load, fixed, tmp_path, name):
    for number in (0, 1):
        publish(number, tmp_path / name)
        load(f"{fixed.url}/{name}", include=[f"?{number}"])
    assert_identical(load(f"{fixed.url}/{name}"), twin(1))


def test_nor_are_shards_that_were_loaded_alone(load, fixed, tmp_path):
    for number in (1, 2):
        publish(number, tmp_path / "m")
        load(f"{fixed.url}/m/model-0000{number}-of-00002.safetensors")
    assert_identical(load(f"{fixed.url}/m"), twin(2))


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "shards"])
def test_what_one_load_fetched_is_used_again(load, fixed, tmp_path, name):
    publish(1, tmp_path / name)
    for include in (["b0"], None):
        expected = load(f"{fixed.url}/{name}", include=include)
        assert fetched(fixed)
        assert_identical(load(f"{fixed.url}/{name}", include=include), expected)
        assert not fetched(fixed)


@pytest.mark.parametrize("changed", [False, True])
def test_bytes_already_handed_out_are_compared(load, fixed, tmp_path, cache, changed):
    url = f"{fixed.url}/m.safetensors"
    publish(1, tmp_path / "m.safetensors")
    load(url, include=["b0"])
    publish(1 + changed, tmp_path / "m.safetensors")
    with streamer.open(url, config=streamer.Config(cache_dir=cache)) as checkpoint:
        assert checkpoint.read(["b0"])[0][0] == 1
        if changed:
            with pytest.raises(IntegrityError, match="has changed since a part of it was cached"):
                checkpoint.read(["b1"])
        else:
            assert checkpoint.read(["b1"])[0][0] == 1
    assert_identical(load(url), twin(1 + changed))


def test_a_reader_of_the_old_version_keeps_it(load, fixed, tmp_path, cache):
    url = f"{fixed.url}/m.safetensors"
    publish(1, tmp_path / "m.safetensors")
    load(url, include=["b*"])
    with streamer.open(url, config=streamer.Config(cache_dir=cache)) as checkpoint:
        publish(2, tmp_path / "m.safetensors")
        assert_identical(load(url), twin(2))
        assert [it[0] for it in checkpoint.read(["b0", "b1"])] == [1, 1]
    assert_identical(load(url), twin(2))


def test_loads_that_overlap_still_split_the_fetching(load, origin, tmp_path, cache):
    url = f"{origin.url}/m.safetensors"
    publish(1, tmp_path / "m.safetensors")
    with streamer.open(url, config=streamer.Config(cache_dir=cache)) as checkpoint:
        checkpoint.read(["b0"])
        assert_identical(load(url), twin(1))
    assert fetched(origin) == (tmp_path / "m.safetensors").stat().st_size - PROBE_BYTES


def test_refresh_reads_the_origin_and_replaces_the_copy(load, fixed, tmp_path):
    url = f"{fixed.url}/m"
    publish(1, tmp_path / "m")
    load(url)
    publish(2, tmp_path / "m")
    assert_identical(load(url), twin(1))
    assert_identical(load(url, config={"refresh": True}), twin(2))
    fetched(fixed)
    assert_identical(load(url), twin(2))
    assert not fetched(fixed)
    go_down(fixed)
    with pytest.raises(SourceError, match="503"):
        load(url, config={"refresh": True})


def garble(origin, old, new):
    def meddle(answer):
        if answer.start:
            answer.body = answer.body.replace(old, new)

    origin.meddle = meddle


PADDING = {"padding": "x" * 2 * PROBE_BYTES}
SMALL = {"first": torch.ones(4), "last": torch.ones(5)}


@pytest.fixture(params=[None, UniqueTags], ids=["weak", "unique"])
def either(request, tmp_path):
    with start_origin(tmp_path, request.param) as origin:
        yield origin


def opened(url, config):
    with streamer.open(url, config=config) as checkpoint:
        return dict(checkpoint.stream(["last"]))


def filtered(url, config):
    return streamer.load(url, include=["last"], config=config)


@pytest.mark.parametrize("call", [filtered, opened])
@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("m.safetensors", b'"last":{', b'"last":['),
        ("m.safetensors", b'"last"', b'"lost"'),
        ("m", b'"weight_map":', b'"weight_map";'),
        ("m", b"00002-of", b"00007-of"),
        ("m", b'"transformers_weights": "m', b'"transformers_weights": "/'),
    ],
    ids=["header", "tensor's name", "index", "shard's name", "config"],
)
def test_one_bad_reply_does_not_stick(either, tmp_path, cache, call, path, old, new):
    write(SMALL, tmp_path / "m.safetensors", PADDING)
    index = write_sharded(SMALL, tmp_path / "m", shards=2)
    index.write_text(json.dumps(PADDING | json.loads(index.read_text())))
    index.with_name("config.json").write_text(
        json.dumps(PADDING | {"transformers_weights": index.name})
    )
    config = streamer.Config(cache_dir=cache)
    garble(either, old, new)
    with pytest.raises(streamer.StreamerError):
        call(f"{either.url}/{path}", config)
    either.meddle = lambda answer: None
    assert_identical(call(f"{either.url}/{path}", config), {"last": SMALL["last"]})


def test_nor_does_a_config_that_another_library_parses(origin, tmp_path, cache):
    (tmp_path / "config.json").write_text(json.dumps(PADDING | {"layers": 2}))
    options = {"root": tmp_path / "root", "config": streamer.Config(cache_dir=cache)}
    garble(origin, b'"layers":', b'"layers";')
    streamer.model_folder(f"{origin.url}/", **options)
    origin.meddle = lambda answer: None
    folder = streamer.model_folder(f"{origin.url}/", **options)
    assert json.loads((folder / "config.json").read_text())["layers"] == 2


def test_a_mistyped_name_costs_the_cache_nothing(load, either, tmp_path):
    url, tensors = f"{either.url}/m", {"w": torch.ones(MiB // 4)}
    write(tensors, tmp_path / "m", PADDING)
    load(url)
    with pytest.raises(streamer.OptionError):
        load(url, include=["typo"])
    go_down(either)
    with pytest.warns(StreamerWarning, match="the cached copy is used"):
        assert_identical(load(url), tensors)
    either.meddle = lambda answer: None
    for most in (2 * PROBE_BYTES, 0):  # The header is compared once.
        fetched(either)
        assert_identical(load(url), tensors)
        assert fetched(either) <= most


def publish_pair(number, folder, first_bytes):
    """The first shard shows which version it is, and the second does not."""
    shards = {"first": torch.full((first_bytes // 4,), float(number))}
    shards["second"] = torch.cat([torch.zeros(PROBE_BYTES), torch.full((8,), float(number))])
    folder.mkdir(exist_ok=True)
    for name, tensor in shards.items():
        write({name: tensor}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in shards}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    return shards


@pytest.mark.parametrize("first_bytes", [64, 4 * PROBE_BYTES], ids=["small", "rolled back"])
def test_a_shard_that_shows_a_change_is_not_joined_with_one_that_hides_it(
    load, nginx, tmp_path, first_bytes
):
    url = f"{nginx.url}/{(tmp_path / 'm').relative_to(nginx.root)}"
    for number in (1, 2, 1):
        expected = publish_pair(number, tmp_path / "m", first_bytes)
        assert_identical(load(url), expected)
