"""`STREAMER_FILL_HUB_CACHE=1`, checked with huggingface_hub's own readers."""

import errno
import hashlib
import os
import tempfile

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import WeakFileLock

import streamer
from streamer import Config
from streamer.errors import IntegrityError, StreamerWarning
from streamer.units import KiB, MiB
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical, random_tensor, write, write_sharded

REPO = "hf://org/repo"
RANGES = Config(chunk_bytes=256 * KiB, readers=4)

pytestmark = pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")


def weights(seed=0):
    sizes = {"a": 2 * MiB, "b": 2 * MiB, "c": MiB + 1, "small": 100 * KiB}
    return {n: random_tensor((size,), torch.uint8, seed + size) for n, size in sizes.items()}


@pytest.fixture
def tensors():
    return weights()


@pytest.fixture
def model(hub, tensors):
    return write(tensors, hub.commit() / "model.safetensors")


@pytest.fixture(autouse=True)
def cache(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMER_FILL_HUB_CACHE", "1")
    return tmp_path / "hf" / "hub"


def blobs(cache):
    return sorted(blob.name for blob in cache.glob("*/blobs/*"))


def digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def cached(cache, name):
    path = huggingface_hub.hf_hub_download("org/repo", name, cache_dir=cache, local_files_only=True)
    with open(path, "rb") as file:
        return file.read()


def load_offline(source=REPO):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        return streamer.load(source)


@pytest.mark.parametrize("options", [{}, {"verify": True}])
def test_one_pass_fills_it_for_every_reader(hub, tensors, cache, options):
    write_sharded(tensors, folder := hub.commit())
    (folder / "config.json").write_text("{}")
    (folder / "README.md").write_text("Not read.")
    assert_identical(streamer.load(REPO, config=RANGES, **options), tensors)
    shards = list(folder.glob("*.safetensors"))
    # A load reads the first 64 KiB of a file twice, with or without the cache.
    assert hub.cdn.served <= sum(shard.stat().st_size + 64 * KiB for shard in shards)
    for file in [*shards, *folder.glob("*.json")]:
        assert cached(cache, file.name) == file.read_bytes()
    scan = huggingface_hub.scan_cache_dir(cache)
    assert not scan.warnings and [repo.nb_files for repo in scan.repos] == [len(blobs(cache))]
    snapshot = huggingface_hub.snapshot_download("org/repo", cache_dir=cache, local_files_only=True)
    hub.cdn.answers.clear()
    for got in (streamer.load(snapshot), load_offline(), streamer.load(REPO)):
        assert_identical(got, tensors)
    assert not hub.cdn.answers


def test_a_torch_archive_with_a_name_of_its_own(hub, tensors, cache):
    (folder := hub.commit() / "sub").mkdir()
    torch.save(tensors, folder / "custom.pt")
    assert_identical(streamer.load(f"{REPO}/sub", config=RANGES), tensors)
    assert cached(cache, "sub/custom.pt") == (folder / "custom.pt").read_bytes()
    assert_identical(load_offline(f"{REPO}/sub"), tensors)


def test_a_model_of_which_one_file_is_kept_does_not_load_offline(hub, tensors):
    folder = hub.commit()
    for name in "ab":
        write({name: tensors[name]}, folder / f"{name}.safetensors")
    streamer.load(REPO, include=["a"])
    with pytest.raises(streamer.SourceError, match=r"b\.safetensors is not in the local Hub cache"):
        load_offline()


def test_a_little_that_is_skipped_is_fetched_and_much_is_not(hub, model, cache):
    streamer.inspect(REPO)
    streamer.load(REPO, include=["a"])
    assert not blobs(cache) and hub.cdn.served < 3 * MiB
    streamer.load(REPO, exclude=["small"])
    assert blobs(cache) == [digest(model)]


def test_the_end_of_a_file_is_not_fetched_for_the_cache_and_again_for_the_load(hub, model, tensors):
    with streamer.open(REPO) as checkpoint:
        got = {name: checkpoint.read([name])[0] for name in tensors}
    assert_identical(got, tensors)
    assert hub.cdn.served <= model.stat().st_size + 64 * KiB


def test_wrong_bytes_fail_the_load_and_are_not_kept(hub, model, tensors, cache):
    hub.cdn.meddle = lambda a: a.start > MiB and setattr(a, "body", bytes(len(a.body)))
    with pytest.raises(IntegrityError, match="fails its SHA-256"):
        streamer.load(REPO, config=RANGES)
    assert not blobs(cache)
    hub.cdn.meddle = lambda answer: None
    streamer.load(REPO)
    assert_identical(load_offline(), tensors)


@pytest.mark.parametrize("fault", ["no folder", "disk fills"])
def test_a_failure_to_write_is_one_warning(hub, tensors, cache, monkeypatch, fault):
    write_sharded(tensors, hub.commit(), shards=2)
    pwritev = os.pwritev

    def fill_up(fd, buffers, offset):
        if offset > MiB:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwritev(fd, buffers, offset)

    if fault == "no folder":
        cache.parent.touch()
    else:
        monkeypatch.setattr(os, "pwritev", fill_up)
    with pytest.warns(StreamerWarning, match="is not filled.*HF_HUB_CACHE") as caught:
        assert_identical(streamer.load(REPO, config=RANGES), tensors)
    assert len(caught) == 1 and not [name for name in blobs(cache) if len(name) != 40]


def test_a_cache_in_memory_gives_way_to_the_weights(model, tensors, monkeypatch):
    monkeypatch.setattr("streamer.sources.hub.cache_writer.spare_memory", lambda: 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("HF_HUB_CACHE", folder)
        with pytest.warns(StreamerWarning, match="tmpfs"):
            assert_identical(streamer.load(REPO), tensors)


def test_the_branch_moves_once_its_weights_are_whole(hub, model, tensors):
    streamer.load(REPO)
    write(tensors, hub.commit() / "model.safetensors")
    hub.cdn.answers.clear()
    streamer.load(REPO)
    assert_identical(load_offline(f"{REPO}@{hub.refs['main']}"), tensors)
    assert not hub.cdn.answers
    write_sharded(weights(seed=1), hub.commit())
    streamer.load(REPO, include=["b"])
    assert_identical(load_offline(), tensors)
    streamer.load(REPO)
    assert_identical(load_offline(), weights(seed=1))


def test_a_blob_that_huggingface_hub_has_locked_is_left_to_it(model, tensors, cache):
    (locks := cache / ".locks" / "models--org--repo").mkdir(parents=True)
    with WeakFileLock(locks / f"{digest(model)}.lock"):
        assert_identical(streamer.load(REPO), tensors)
    assert not blobs(cache)


def test_of_two_loads_the_first_to_read_weights_writes(model, tensors, cache):
    with streamer.open(REPO), streamer.open(REPO) as writing:
        writing.read(["a"])
        assert_identical(streamer.load(REPO), tensors)
        assert blobs(cache) == [f"{digest(model)}.streamer.incomplete"]
        writing.read(["b", "c"])
        assert blobs(cache) == [digest(model)]
    assert_identical(load_offline(), tensors)


def test_with_the_disk_cache_too(model, tensors, tmp_path):
    assert_identical(streamer.load(REPO, config=Config(cache_dir=tmp_path / "cache")), tensors)
    assert_identical(load_offline(), tensors)


def test_a_daemon_that_is_killed_leaves_no_blob_and_the_next_fills_it(hub, cache, start):
    model = write({"w": torch.ones(5 * MiB)}, hub.commit() / "model.safetensors")  # Two ranges.

    def hold_the_end(answer):
        if answer.start + len(answer.body) == model.stat().st_size:
            answer.cut, answer.then = 0, "resume"

    hub.cdn.meddle = hold_the_end
    daemon, client = start()
    client.load(REPO, device="cpu", wait=False)
    wait_until(lambda: [name for name in blobs(cache) if ".streamer." in name])
    daemon.process.kill()
    daemon.process.wait()
    assert blobs(cache) == [f"{digest(model)}.streamer.incomplete"]
    assert not list(cache.glob("*/snapshots")) and not list(cache.glob("*/refs"))
    hub.cdn.meddle = lambda answer: None
    start()[1].load(REPO, device="cpu")
    assert blobs(cache) == [digest(model)]
    assert cached(cache, model.name) == model.read_bytes()
