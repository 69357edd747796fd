"""Loading while the origin is down."""

import asyncio
import json
import os
import warnings
from contextlib import nullcontext

import pytest

import streamer
from streamer.errors import (
    DeniedError,
    IntegrityError,
    NotAllowedError,
    NotFoundError,
    SourceError,
    StreamerWarning,
)
from streamer.resolve.resolver import resolve
from streamer.runtime.job import open_job
from streamer.spec import LoadSpec
from streamer_app.loading.allow import AllowGuard
from tests.rigs.origin import start_origin
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import assert_identical, small_model, write, write_sharded
from tests.sources.cache.rig import go_down


def cached_copy():
    return pytest.warns(StreamerWarning, match="is down, so the cached copy is used")


@pytest.fixture
def url(origin, tmp_path, tensors):
    write_sharded(tensors, tmp_path / "m")
    return f"{origin.url}/m/"


def republish(tmp_path, *shards):
    """Give some shards the next model's weights."""
    write_sharded(small_model(1), tmp_path / "next")
    for n in shards:
        name = f"model-{n:05}-of-00003.safetensors"
        os.replace(tmp_path / "next" / name, tmp_path / "m" / name)


@pytest.mark.parametrize("path", ["model.safetensors", "m", "m/", "m/model.safetensors.index.json"])
def test_a_closed_port(load, tmp_path, tensors, checkpoint, path):
    write_sharded(tensors, tmp_path / "m")
    with start_origin(tmp_path) as origin:
        load(f"{origin.url}/{path}")
    with cached_copy() as caught:
        assert_identical(load(f"{origin.url}/{path}"), tensors)
    assert len(caught) == 1


def test_one_question_is_spent_on_it(load, url, origin, tensors):
    load(url)
    go_down(origin, 429, Retry_After=60)
    origin.answers.clear()
    with cached_copy():
        assert_identical(load(url, config={"retries": 7, "deadline": 30}), tensors)
    assert len(origin.answers) == 3


def test_a_silent_server(load, url, origin, tensors):
    load(url)
    origin.meddle = lambda answer: origin.closing.wait(60)
    with cached_copy():
        assert_identical(load(url, config={"retries": 0, "deadline": 20}), tensors)


def test_a_folder_with_a_page(load, url, origin, tensors):
    origin.meddle = lambda a: a.path == "/m" and a.refuse(200, b"<!DOCTYPE html><html>")
    load(url[:-1])
    go_down(origin)
    with cached_copy():
        assert_identical(load(url[:-1]), tensors)


def test_a_bucket_s_listing(load, origin, tmp_path, tensors, monkeypatch):
    names = list(tensors)
    write({name: tensors[name] for name in names[:5]}, tmp_path / "b/m/one.safetensors")
    write({name: tensors[name] for name in names[5:]}, tmp_path / "b/m/two.safetensors")
    keys = "".join(f"<Contents><Key>m/{n}.safetensors</Key></Contents>" for n in ("one", "two"))
    page = f"<ListBucketResult>{keys}</ListBucketResult>".encode()
    origin.meddle = lambda a: "list-type" in a.request.path and a.refuse(200, page)
    monkeypatch.setenv("AWS_ENDPOINT_URL", origin.url)
    load("s3://b/m")
    go_down(origin)
    with cached_copy():
        assert_identical(load("s3://b/m"), tensors)
    # The same name at another service is another model.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{origin.url}/elsewhere")
    with pytest.raises(SourceError, match="503"):
        load("s3://b/m")


@pytest.mark.parametrize(
    ("status", "error"), [(401, DeniedError), (403, DeniedError), (404, NotFoundError)]
)
def test_a_refusal_is_no_outage_and_is_not_forgotten(load, url, origin, status, error):
    load(url)
    go_down(origin, status)
    with pytest.raises(error):
        load(url)
    go_down(origin)
    with pytest.raises(SourceError, match="503"):
        load(url)


def test_only_what_was_kept_loads(load, url, origin, tensors):
    wanted = load(url, include=["layers.0.*"])
    go_down(origin)
    with cached_copy():
        assert_identical(load(url, include=["layers.0.*"]), wanted)
    with cached_copy(), pytest.raises(SourceError, match="503"):
        load(url)


def test_the_newest_version_is_the_one_used(load, url, origin, tmp_path):
    load(url)
    republish(tmp_path, 1, 2, 3)
    load(url)
    go_down(origin)
    with cached_copy():
        assert_identical(load(url), small_model(1))


def test_two_versions_never_mix(load, url, origin, tmp_path):
    warnings.filterwarnings("ignore", "the origin of")
    load(url)
    republish(tmp_path, 1, 2, 3)
    origin.meddle = lambda answer: "00002-of" in answer.path and answer.refuse(503)
    with pytest.raises((SourceError, IntegrityError)):
        load(url)
    go_down(origin)
    with pytest.raises(SourceError):
        load(url)


def test_nor_do_the_files_of_a_list(load, url, origin, tmp_path, tensors):
    files = [f"{url}model-{n:05}-of-00003.safetensors" for n in (1, 2, 3)]
    load(files)
    republish(tmp_path, 1, 2, 3)
    load(files[0])
    go_down(origin)
    with cached_copy():
        assert_identical(load(files), tensors)


def test_an_origin_that_returns_with_other_weights(load, url, origin, tmp_path):
    load(url, include=["steps"])
    republish(tmp_path, 1, 2, 3)
    origin.meddle = lambda answer: answer.path.endswith(".json") and answer.refuse(503)
    with cached_copy(), pytest.raises(IntegrityError, match="no longer the version"):
        load(url)


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize("allowed", ["elsewhere", "m/model.safetensors.index.json"])
def test_the_guard_covers_what_is_cached(load, url, origin, cache, down, allowed):
    warnings.filterwarnings("ignore", "the origin of")
    index = f"{url}model.safetensors.index.json"
    load(index)
    if down:
        go_down(origin)

    async def open_index():
        guard = AllowGuard([f"{origin.url}/{allowed}"])
        async with open_job(streamer.Config(cache_dir=cache), guard) as job:
            await resolve(job, [index], LoadSpec())

    with pytest.raises(NotAllowedError):
        asyncio.run(open_index())


def test_a_daemon_starts_while_its_origin_is_down(url, origin, tmp_path, cache, tensors):
    for down in (False, True):
        with start_daemon(tmp_path, "--cache-dir", cache) as daemon:
            client = streamer.Client(daemon.url)
            with pytest.warns(StreamerWarning, match="may be stale") if down else nullcontext():
                client.load(url, name="m", device="cpu")
            assert_identical(client.attach("m"), tensors)
            assert ("the cached copy is used" in daemon.log.read_text()) == down
        go_down(origin)


def test_a_model_on_the_hub(load, origin, tmp_path, tensors, monkeypatch):
    commit = "c" * 40
    index = write_sharded(tensors, tmp_path / f"o/r/resolve/{commit}")
    api = tmp_path / "api/models/o/r"
    listing = [{"path": path.name, "type": "file"} for path in index.parent.iterdir()]
    for name, page in {"revision/main": {"sha": commit}, f"tree/{commit}": listing}.items():
        (api / name).parent.mkdir(parents=True)
        (api / name).write_text(json.dumps(page))
    handler = origin.RequestHandlerClass
    monkeypatch.setattr(
        handler, "do_HEAD", lambda h: (h.send_response(200), h.end_headers()), False
    )
    monkeypatch.setenv("HF_ENDPOINT", origin.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no-hub-cache"))
    load("hf://o/r")
    go_down(origin)
    with cached_copy():
        assert_identical(load("hf://o/r"), tensors)


def test_a_folder_with_an_empty_side_file(url, origin, tmp_path, cache):
    (tmp_path / "m/config.json").write_text("{}")
    (tmp_path / "m/merges.txt").touch()
    config = streamer.Config(cache_dir=cache, retries=1)
    streamer.model_folder(url, root=tmp_path / "first", config=config)
    go_down(origin)
    with cached_copy():
        folder = streamer.model_folder(url, root=tmp_path / "second", config=config)
    assert {name: (folder / name).read_text() for name in ("config.json", "merges.txt")} == {
        "config.json": "{}",
        "merges.txt": "",
    }
