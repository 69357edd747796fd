"""What the cache keeps, and what a fault in it costs."""

import errno
import os
import random
import shutil
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import streamer
from streamer.errors import IntegrityError, OptionError, SourceError, StreamerWarning
from streamer.runtime.job import Job
from streamer.sources.base import PROBE_BYTES
from streamer.sources.cache import Locator, store
from streamer.sources.cache import source as cached
from streamer.sources.cache.extents import Extents
from streamer.units import KiB, MiB
from tests.rigs.tensors import assert_identical, cast, small_model, write, write_sharded
from tests.sources.cache.rig import disk_bytes, extents, fetched, model


@pytest.fixture
def weights():
    return model()


@pytest.fixture
def url(weights, origin, tmp_path):
    write(weights, tmp_path / "m.safetensors")
    return f"{origin.url}/m.safetensors"


def test_a_second_load_fetches_nothing(load, url, weights, origin, tmp_path):
    assert_identical(load(url), weights)
    assert fetched(origin) == (tmp_path / "m.safetensors").stat().st_size - PROBE_BYTES
    assert_identical(load(url, config={"chunk_bytes": 300 * KiB}), weights)
    assert fetched(origin) == 0


def test_the_file_s_bytes_are_kept_not_the_caller_s(load, origin, checkpoint, tensors):
    url = f"{origin.url}/{checkpoint.name}"
    assert_identical(load(url, dtype=torch.float16), cast(tensors, torch.float16))
    load(url, transform=lambda _, tensor: tensor.zero_())
    assert_identical(load(url), tensors)


def test_any_ranges_in_any_order(origin, tmp_path, cache):
    chance = random.Random(1)
    data = chance.randbytes(9 * MiB)
    (tmp_path / "f").write_bytes(data)
    for _ in range(4):
        job = Job(streamer.Config(cache_dir=cache))
        source = Locator(job, [origin.url]).locate(f"{origin.url}/f").open()
        for _ in range(40):
            sizes = [chance.choice([0, 1, 77, 5000, 300_000]) for _ in range(chance.randint(1, 9))]
            sizes += [3] * chance.choice([1, 1500])
            views = [memoryview(bytearray(size)) for size in sizes]
            start = chance.randrange(len(data) - sum(sizes))
            with source.reader(start, sum(sizes)) as reader:
                reader.fill(views[:3])
                reader.fill(views[3:])
            assert b"".join(views) == data[start : start + sum(sizes)]
        job.close()
    assert fetched(origin) + PROBE_BYTES == sum(path.stat().st_size for path in extents(cache))


def test_a_broken_load_resumes(load, url, weights, origin, cache):
    origin.meddle = lambda answer: answer.start > 6 * MiB and answer.refuse(400)
    with pytest.raises(SourceError):
        load(url, config={"readers": 1, "chunk_bytes": MiB})
    first = fetched(origin)
    origin.meddle = lambda answer: None
    assert_identical(load(url), weights)
    assert first >= 5 * MiB and first + fetched(origin) < 12 * MiB


def test_new_weights_of_equal_size_are_fetched(load, url, tmp_path):
    load(url)
    os.replace(write(model(1), tmp_path / "new"), tmp_path / "m.safetensors")
    assert_identical(load(url), model(1))


def test_a_file_without_a_version_is_not_kept(load, url, weights, origin, cache):
    origin.meddle = lambda answer: answer.headers.pop("ETag", None)
    assert_identical(load(url), weights)
    assert not extents(cache)


def test_local_files_leave_it_alone(load, checkpoint, cache):
    load(checkpoint)
    assert not cache.exists()


def test_a_server_without_ranges_is_read_once(load, url, weights, origin, tmp_path, cache):
    def whole(answer):
        answer.status, answer.body = 200, (tmp_path / "m.safetensors").read_bytes()
        del answer.headers["Content-Range"]

    origin.meddle = whole
    load(url)
    for path in extents(cache)[1::2]:
        path.unlink()
    for requests in (3, 1):  # Opening it takes one, and opening it to read a gap another.
        origin.answers.clear()
        assert_identical(load(url), weights)
        assert len(origin.answers) == requests


def test_loads_at_once_share_one_fetch(load, url, weights, origin):
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(load, [url] * 4):
            assert_identical(got, weights)
    assert fetched(origin) < 12 * MiB


def test_a_stuck_load_holds_up_no_other(load, url, weights, origin):
    origin.hold_tensors()
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(load, url, config={"readers": 1})
        while not any(answer.start for answer in origin.answers):
            time.sleep(0.01)
        origin.meddle = lambda answer: None
        assert_identical(load(url, config={"timeout": 0.5, "retries": 20}), weights)
        origin.gate.set()
        assert_identical(stuck.result(), weights)


@pytest.mark.parametrize("number", [0, 1, -1])
def test_a_flipped_bit_costs_one_extent(load, url, weights, origin, cache, number):
    load(url)
    fetched(origin)
    data = bytearray(extents(cache)[number].read_bytes())
    data[len(data) // 2] ^= 1
    extents(cache)[number].write_bytes(data)
    with pytest.warns(StreamerWarning, match="is damaged"):
        assert_identical(load(url), weights)
    assert fetched(origin) <= len(data)
    assert_identical(load(url), weights)
    assert fetched(origin) == 0


def test_another_model_s_extents_do_not_pass(load, url, weights, origin, tmp_path, cache):
    load(url)
    mine = extents(cache)
    write(model(1), tmp_path / "other.safetensors")
    load(f"{origin.url}/other.safetensors")
    theirs = set(extents(cache)) - set(mine)
    shutil.rmtree(mine[0].parent)
    shutil.copytree(theirs.pop().parent, mine[0].parent)
    with pytest.warns(StreamerWarning, match="is damaged"):
        assert_identical(load(url), weights)


@pytest.mark.parametrize("harm", ["empty", "halve", "garble", "remove", "folder"])
def test_every_file_harmed(load, url, weights, cache, harm):
    load(url)
    for path in [path for path in cache.rglob("*") if path.is_file()]:
        size = path.stat().st_size
        if harm in ("remove", "folder"):
            path.unlink()
            if harm == "folder":
                path.mkdir()
        elif harm == "garble":
            path.write_bytes(random.Random(0).randbytes(size))
        else:
            os.truncate(path, size // 2 if harm == "halve" else 0)
    with warnings.catch_warnings(action="ignore"):
        assert_identical(load(url), weights)


def test_the_folder_may_vanish_in_mid_load(load, url, weights, origin, cache):
    origin.meddle = lambda answer: answer.start and shutil.rmtree(cache, ignore_errors=True)
    with pytest.warns(StreamerWarning, match="cannot be written"):
        assert_identical(load(url), weights)


def test_bytes_that_failed_verification_are_dropped(load, weights, origin, tmp_path):
    torch.save(weights, tmp_path / "v.pt")

    def corrupt(answer):
        if len(answer.body) > MiB:
            answer.body = answer.body[:MiB] + b"oops" + answer.body[MiB + 4 :]

    origin.meddle = corrupt
    with pytest.raises(IntegrityError):
        load(f"{origin.url}/v.pt", verify=True)
    origin.meddle = lambda answer: None
    assert_identical(load(f"{origin.url}/v.pt", verify=True), weights)


@pytest.mark.parametrize("blamed", ["m", None])
def test_a_failed_check_drops_the_file_at_fault_and_no_other(origin, tmp_path, cache, blamed):
    """An error from another rank has no source, and drops every file of the load."""
    urls = [f"{origin.url}/m", f"{origin.url}/m2"]
    job = Job(streamer.Config(cache_dir=cache))
    locator = Locator(job, urls)
    for name, url in zip(["m", "m2"], urls, strict=True):
        (tmp_path / name).write_bytes(name.encode())
        locator.locate(url).open()
    job.abort(IntegrityError(f"{urls[1]} is mentioned", source=blamed and urls[0]))
    job.close()
    sizes = sorted(path.parent.name.partition("-")[2] for path in cache.rglob("spoiled"))
    assert sizes == (["1"] if blamed else ["1", "2"])


@pytest.mark.parametrize("short", [False, True])
def test_a_full_disk_costs_only_the_cache(load, url, weights, origin, cache, monkeypatch, short):
    real, calls = os.writev, iter(range(1000))

    def writev(fd, views):
        if next(calls) < 3:
            return real(fd, views)
        if short:
            return os.write(fd, views[0][:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", writev)
        with pytest.warns(StreamerWarning, match="cannot be written") as caught:
            assert_identical(load(url), weights)
    assert len(caught) == 1 and len(extents(cache)) == 3
    assert_identical(load(url), weights)


def test_an_unusable_folder_costs_only_the_cache(load, url, weights, cache):
    cache.write_text("a file")
    with pytest.warns(StreamerWarning, match="cannot be written"):
        assert_identical(load(url), weights)


def test_a_held_lock_costs_only_the_cache(load, url, weights, cache, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_SECONDS", 0.05)
    other = store.CacheStore(Job(streamer.Config()), cache)
    with other._locked(), pytest.warns(StreamerWarning, match="held its lock"):
        assert_identical(load(url), weights)


def test_a_slow_disk_is_left_behind(load, url, weights, cache, monkeypatch):
    real = Extents.write
    monkeypatch.setattr(cached, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(Extents, "write", lambda *given: (time.sleep(0.2), real(*given)))
    with pytest.warns(StreamerWarning, match="is slower than"):
        assert_identical(load(url, config={"readers": 1, "chunk_bytes": 256 * KiB}), weights)
    assert len(extents(cache)) < 24  # Of 48.


def test_the_least_recently_used_goes_first(load, origin, tmp_path, cache):
    def fetches(name):
        load(f"{origin.url}/{name}", config={"cache_bytes": 14 * MiB})
        assert disk_bytes(cache) <= 14 * MiB
        time.sleep(0.02)  # File times are coarse.
        return fetched(origin) > 0

    for seed, name in enumerate("abc"):
        write(model(seed, mib=6), tmp_path / name)
    assert "".join(name for name in "abacab" if fetches(name)) == "abcb"


def test_a_lowered_bound_applies_without_a_write(load, origin, tmp_path, cache):
    for seed, name in enumerate("ab"):
        write(model(seed, mib=6), tmp_path / name)
        load(f"{origin.url}/{name}")
    fetched(origin)
    load(f"{origin.url}/a", config={"cache_bytes": 7 * MiB})
    assert disk_bytes(cache) <= 7 * MiB and not fetched(origin)


@pytest.mark.parametrize("mode", [0o2770, 0o750])
def test_the_group_may_write_where_it_may_write_the_folder(load, url, cache, mode):
    cache.mkdir()
    cache.chmod(mode)
    umask = os.umask(0o022)
    try:
        load(url)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o7777) for path in cache.rglob("*")}
    assert modes == {(True, mode), (False, mode & 0o660)}


def test_a_model_above_the_bound_still_loads(load, origin, tmp_path, cache, weights):
    write_sharded(weights, tmp_path / "m")
    for _ in range(2):
        with pytest.warns(StreamerWarning, match="no more room within its 9.0 MiB"):
            assert_identical(load(f"{origin.url}/m/", config={"cache_bytes": 9 * MiB}), weights)
        assert 0 < disk_bytes(cache) <= 9 * MiB


def test_neither_a_header_nor_an_oversized_file_evicts(load, url, origin, tmp_path, cache):
    config = {"cache_bytes": 13 * MiB}
    load(url, config=config)
    write(model(1), tmp_path / "same")
    write(model(1, mib=15), tmp_path / "large")
    streamer.inspect(f"{origin.url}/same", config=streamer.Config(cache_dir=cache, **config))
    with pytest.warns(StreamerWarning, match="no more room"):
        load(f"{origin.url}/large", config=config)
    fetched(origin)
    load(url, config=config)
    assert fetched(origin) == 0


def test_other_formats_and_files_are_left_alone(load, url, cache):
    foreign = [cache / "v2" / f"{'0' * 32}-9" / "claim", cache / "v1" / "notes"]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    with pytest.warns(StreamerWarning, match="no more room"):
        load(url, config={"cache_bytes": 1})
    assert [path.read_text() for path in foreign] == ["mine", "mine"]


def test_no_secret_is_stored_and_a_new_signature_hits(load, origin, tmp_path, cache):
    write_sharded(small_model(), tmp_path / "m")
    base = origin.url.replace("//", "//me:SECRET1@")
    load(f"{base}/m/?token=SECRET2&X-Amz-Signature=SECRET3")
    for path in cache.rglob("*"):
        assert "SECRET" not in str(path) and not path.stat().st_mode & 0o007
        assert path.is_dir() or b"SECRET" not in path.read_bytes()
    fetched(origin)
    load(f"{base}/m/?token=SECRET2&X-Amz-Signature=OTHER")
    assert fetched(origin) == 0


def test_nothing_stays_open(load, url, cache):
    load(url)
    load(url)
    assert not [file for file in psutil.Process().open_files() if str(cache) in file.path]
    assert not [thread for thread in threading.enumerate() if thread.name == "streamer-worker"]


@pytest.mark.parametrize(
    "settings",
    [
        {"cache_dir": ""},
        {"cache_dir": 3},
        {"cache_dir": "s3://bucket/cache"},
        {"cache_bytes": 5},
        {"cache_dir": "x", "cache_bytes": 0},
        {"cache_dir": "x", "cache_bytes": "8G"},
        {"gds": "yes"},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(OptionError, match=list(settings)[-1]):
        streamer.Config(**settings)
