"""Each kind of source, and each flag that chooses among its weights, through `streamer run`."""

import subprocess

import pytest

import streamer
from tests.rigs.processes import free_port
from tests.rigs.tensors import assert_identical, small_model, write
from tests.sources.conftest import hub  # noqa: F401 (a fixture)

from .conftest import RUN


def assert_held(running, expected, warning=""):
    with streamer.open(running.folder) as checkpoint:
        assert checkpoint.info.format == "resident"
        assert_identical(dict(checkpoint.stream(checkpoint.info.tensors)), expected)
    errors = running.finish()
    assert warning in errors if warning else not errors


def test_s3_with_a_variant_and_a_daemon_that_is_down(run, minio, model):
    write(half := small_model(1), model / "model.fp16.safetensors")
    down = f"http://127.0.0.1:{free_port()}"
    running = run(minio.upload(model, "run"), "--variant", "fp16", "--url", down)
    assert_held(running, half, "fetching without the daemon")


@pytest.mark.filterwarnings("ignore:.*no checksum")
def test_the_hub_is_read_at_one_commit(run, hub, tensors):  # noqa: F811
    write(tensors, (first := hub.commit()) / "model.safetensors")
    (first / "config.json").write_text("{}")
    running = run(f"hf://{hub.id}")
    with streamer.open(running.folder):  # It waits for the fetch to begin.
        write(small_model(1), hub.commit() / "model.safetensors")
        assert_identical(streamer.load(running.folder, verify=True), tensors)  # From the Hub.
    assert_held(running, tensors)


@pytest.mark.parametrize("with_daemon", [False, True])
def test_a_channel(run, origin, tmp_path, with_daemon, request):
    (config := tmp_path / "files/config.json").parent.mkdir()
    config.write_text("{}")
    with streamer.Publisher(tmp_path / "channel", files=config.parent) as publisher:
        versions = [publisher.publish(small_model(seed)) for seed in (1, 2)]
        flags = ["--url", request.getfixturevalue("daemon").url] if with_daemon else []
        older = run(f"{origin.url}/channel", "--version", versions[0], *flags)
        newest = run(tmp_path / "channel", *flags)
        publisher.publish(small_model(3))
    assert_held(older, small_model(1))
    assert_held(newest, small_model(2))


def test_an_encrypted_file_in_any_folder(run, tmp_path, tensors):
    streamer.save(tensors, path := tmp_path / "mine.tensors", key="secret")
    (tmp_path / "private.json").write_text("{}")
    write(small_model(1), tmp_path / "model.safetensors")
    running = run(path, "--key", "secret")
    assert [it.name for it in running.folder.glob("[!.]*")] == ["mine.tensors"]
    assert_held(running, tensors, "no config.json")


def test_a_folder_without_a_config(run, origin, model, tensors, tmp_path):
    (model / "config.json").rename(model / "vocab.json")
    cached = f"{origin.url}/llama", "--cache-dir", tmp_path / "cache"
    running = run(*cached)
    assert (running.folder / "vocab.json").exists()
    assert_held(running, tensors, "no config.json")
    for flags, is_read in ([], False), (["--refresh"], True):
        origin.answers.clear()
        assert_held(run(*cached, *flags), tensors, "no config.json")
        assert any(it.start for it in origin.answers) == is_read


def test_a_file_whose_link_grants_nothing_else(run, origin, tmp_path, tensors):
    write(tensors, tmp_path / "mine.safetensors")
    origin.meddle = lambda it: it.path.startswith("/mine.safetensors") or it.refuse(403)
    assert_held(run(f"{origin.url}/mine.safetensors?sig=1"), tensors, "no config.json")


def test_a_name_with_weights_alone(run, daemon, client, checkpoint, tensors):
    client.load(checkpoint, name="bare", device="cpu")
    assert_held(run("streamer://bare", "--url", daemon.url), tensors, "no config.json")


def test_a_name_cannot_give_another_variant(daemon, client, model):
    client.load(model, name="prod", device="cpu")
    words = ["streamer://prod", "--url", daemon.url, "--variant", "fp16", "--", "echo", "{}"]
    done = subprocess.run([*RUN, *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and "fp16" in done.stderr


def test_a_version_keeps_its_path_for_vllms_compile_cache(run, model):
    first, overlapping = run(model), run(model)
    assert first.folder != overlapping.folder
    first.process.kill()
    first.wait_until_nothing_is_left()
    again = run(model)
    assert again.folder == first.folder
    again.finish()
    overlapping.finish()
    shard = min(model.glob("*.safetensors"))
    write({name: it.clone() for name, it in streamer.load(shard).items()}, model / "new")
    (model / "new").replace(shard)
    assert run(model).folder not in (first.folder, overlapping.folder)
