"""The cache with many entries, many shards, few descriptors and little memory."""

import os
import resource
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import torch

import streamer
from streamer.runtime.job import Job
from streamer.sources.cache import store
from streamer.units import KiB, MiB
from tests.rigs.cgroups import memory_limit
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import assert_identical, write_sharded, write_sparse
from tests.sources.cache.rig import disk_bytes, extents, fetched


@pytest.fixture
def claims_read(monkeypatch):
    calls, real = [], store._read_claim
    monkeypatch.setattr(store, "_read_claim", lambda *given: calls.append(1) or real(*given))
    monkeypatch.setattr(store, "_LEDGER_SECONDS", 3600)
    return calls


def shards(count, folder):
    tensors = {f"t{n}": torch.full((20 * KiB,), n, dtype=torch.int32) for n in range(count)}
    write_sharded(tensors, folder, shards=count)
    return tensors


def add_entries(cache, count):
    """As any release writes them."""
    for n in range(count):
        (folder := cache / "v1" / f"{n:032x}-100").mkdir(parents=True)
        (folder / "claim").write_bytes(b"%020d" % 100)


@pytest.mark.parametrize("full", [False, True])
def test_many_shards_are_kept_among_many_entries(load, origin, tmp_path, cache, claims_read, full):
    count, others = (20, 200) if full else (60, 5000)
    add_entries(cache, others)
    tensors = shards(count, tmp_path / "m")
    config = {"cache_bytes": others * (16 * KiB + 100)} if full else {}
    assert_identical(load(f"{origin.url}/m/", config=config), tensors)
    assert len(claims_read) < others + 15 * count
    fetched(origin), claims_read.clear()
    assert_identical(load(f"{origin.url}/m/", config=config), tensors)
    assert not fetched(origin) and len(claims_read) < 2 * count
    claims = [int(path.read_bytes()) + 16 * KiB for path in cache.glob("v1/*/claim")]
    assert sum(claims) <= config["cache_bytes"] if full else len(claims) > count + others


def test_entries_that_another_release_added_are_counted(load, origin, tmp_path, cache):
    shards(2, tmp_path / "m")
    config = {"cache_bytes": MiB}
    load(f"{origin.url}/m/", config=config)
    add_entries(cache, 100)
    os.utime(cache / "v1", (1, 1))  # File times are coarse.
    load(f"{origin.url}/m/", config=config)
    assert len(list(cache.glob("v1/*/claim"))) < MiB // (16 * KiB)


def test_an_entry_is_safe_from_eviction_without_a_descriptor(cache, monkeypatch):
    monkeypatch.setattr(store, "is_scarce", lambda fd: True)
    evictor = store.CacheStore(Job(streamer.Config(cache_dir=cache, cache_bytes=1)), cache)
    with closing(Job(streamer.Config())) as job:
        before = len(os.listdir("/proc/self/fd"))
        entry = store.CacheStore(job, cache).open("0" * 32, 100)
        assert len(os.listdir("/proc/self/fd")) <= before
        evictor.trim()
        assert entry.folder.exists()
    evictor.trim()
    assert not entry.folder.exists()


def test_more_shards_than_descriptors(nginx, tmp_path, cache):
    tensors = shards(300, tmp_path / "m")
    url = f"{nginx.url}/{tmp_path.relative_to(nginx.root)}/m/"
    for file in (tmp_path / "m").iterdir():
        os.utime(file, (1, 1))
    with start_daemon(tmp_path, "--cache-dir", cache) as daemon:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (290, 290))
        client = streamer.Client(daemon.url)
        client.load(url, name="m", device="cpu")
        assert_identical(client.attach("m"), tensors)
    assert len(extents(cache)) > 2 * len(tensors)


def test_a_cache_in_memory_leaves_the_load_its_memory(nginx, tmp_path):
    """The model fits in the limit once, but not twice."""
    os.utime(write_sparse(tmp_path / "m", [10 * MiB] * 35), (1, 1))
    url = f"{nginx.url}/{tmp_path.relative_to(nginx.root)}/m"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as cache, memory_limit(740 * MiB) as group:
        program = group.command(sys.executable, "-m", "streamer_app")
        flags = ("--cache-dir", cache, "--host-memory", "360Mi")
        with start_daemon(tmp_path, *flags, program=program) as daemon:
            with pytest.warns(streamer.StreamerWarning, match="is held in memory"):
                assert streamer.Client(daemon.url).load(url, device="cpu").state == "ready"
            assert 0 < disk_bytes(Path(cache)) < 350 * MiB
