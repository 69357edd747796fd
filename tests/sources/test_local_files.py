"""Local files that are written, moved or linked while they load, or that are very many."""

import os
import resource
import shutil
import signal
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch

import streamer
from streamer.errors import IntegrityError, NotFoundError
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.local import kernel, stamps, watching
from streamer.sources.local import source as local
from streamer.units import MiB
from streamer_app.loading.allow import AllowGuard
from tests.rigs.tensors import assert_identical, write, write_sharded

LATE = "layers.3.weight"


@pytest.fixture(autouse=True)
def brief_watch(monkeypatch):
    monkeypatch.setattr(local, "_QUIET_PAUSES", 3)


@pytest.fixture
def job():
    with closing(Job(streamer.Config())) as job:
        yield job


@pytest.fixture
def zeros(tmp_path):
    return write({"w": torch.zeros(32 * MiB, dtype=torch.uint8)}, tmp_path / "zeros")


def flip_last_byte(path, keep_times=False):
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    if keep_times:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("leases", [True, False], ids=["own file", "another user's"])
def test_a_write_that_began_before_the_load_is_not_mixed_in(zeros, leases, monkeypatch):
    if not leases:
        monkeypatch.setattr(stamps, "has_writer", lambda fd: None)
    start = zeros.stat().st_size - 32 * MiB

    def overwrite(data):
        with zeros.open("r+b") as file:
            os.pwrite(file.fileno(), data, start)

    for value in (1, 2, 3):
        os.utime(zeros, (1, 1))
        writer = threading.Thread(target=overwrite, args=[bytes([value]) * 32 * MiB])
        writer.start()
        while zeros.stat().st_mtime == 1:
            pass
        with closing(Job(streamer.Config())) as job:
            source = locate(job, str(zeros)).open()
            assert source.read(source.size - 1, 1)[0] == value
        writer.join()


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"dtype": "float64"}])
def test_a_mapped_writer_is_caught_though_the_times_stay(checkpoint, options):
    mapped = np.memmap(checkpoint, np.uint8, "r+")
    mapped[:] = mapped  # Only the first write to a page stamps the file.
    with streamer.open(checkpoint, **options) as opened:
        mapped[-1] ^= 1
        with pytest.raises(IntegrityError, match="was written to during the load"):
            dict(opened.stream(opened.info.tensors))


def test_a_finished_file_that_is_held_open_loads_but_has_no_version(checkpoint, tensors, job):
    with checkpoint.open("r+b"):
        assert_identical(streamer.load(checkpoint), tensors)
        assert locate(job, str(checkpoint)).open().version is None
    assert locate(job, str(checkpoint)).open().version


def test_the_daemon_does_not_keep_what_a_mapped_writer_changes(client, tmp_path):
    path = write({"w": torch.zeros(MiB, dtype=torch.uint8)}, tmp_path / "m")
    mapped = np.memmap(path, np.uint8, "r+")
    for value in (1, 2):
        mapped[-1] = value
        assert streamer.load(path, via=client)["w"][-1] == value


def test_a_writer_that_closes_the_file_is_waited_for(checkpoint, job, monkeypatch):
    with checkpoint.open("ab") as file:
        sleep = job.sleep

        def finish(seconds):
            if seconds == local._PAUSE_SECONDS:
                file.write(b"end")
                file.close()
            sleep(seconds)

        monkeypatch.setattr(job, "sleep", finish)
        source = locate(job, str(checkpoint)).open()
    assert source.version and source.read(source.size - 3, 3) == b"end"


def test_a_file_just_saved_is_read_plainly_and_keeps_its_version(tmp_path, tensors, job):
    path = write(tensors, tmp_path / "m")
    first = locate(job, str(path)).open()
    assert first.fd is not None
    assert time.clock_gettime_ns(stamps._FILE_CLOCK) > path.stat().st_ctime_ns
    assert first.version and locate(job, str(path)).open().version == first.version


def test_asking_for_a_lease_leaves_none_and_sends_no_sigio(checkpoint):
    caught, done = [], threading.Event()

    def keep_opening():
        while not done.is_set():
            os.close(os.open(checkpoint, os.O_WRONLY))

    previous = signal.signal(signal.SIGIO, lambda *_: caught.append(1))
    writer = threading.Thread(target=keep_opening)
    try:
        with checkpoint.open("rb") as file:
            writer.start()
            for _ in range(20_000):
                kernel.has_writer(file.fileno())
            done.set()
            writer.join()
            assert kernel.has_writer(file.fileno()) is False
            os.close(os.open(checkpoint, os.O_WRONLY | os.O_NONBLOCK))  # A lease would refuse it.
    finally:
        done.set()
        signal.signal(signal.SIGIO, previous)
    assert not caught


CHANGES = {
    "chmod": lambda path: path.chmod(0o660),
    "chown": lambda path: os.chown(path, -1, 1234),
    "chmod to the same mode": lambda path: path.chmod(path.stat().st_mode),
    "chown to the same owner": lambda path: os.chown(path, os.getuid(), path.stat().st_gid),
    "mv": lambda path: path.rename(path.with_name("moved")),
    "link": lambda path: os.link(path, path.with_name("linked")),
    "rm": lambda path: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_attributes_is_no_write(checkpoint, tensors, change):
    if change == "chown" and os.geteuid():
        pytest.skip("only root may give a file any group")
    with streamer.open(checkpoint) as opened:
        time.sleep(0.02)  # File times are coarse.
        CHANGES[change](checkpoint)
        assert_identical(dict(opened.stream(tensors)), tensors)


def test_a_rewrite_that_restores_the_times_is_caught_after_a_chmod(checkpoint):
    with streamer.open(checkpoint) as opened:
        checkpoint.chmod(0o660)
        opened.read([LATE])
        time.sleep(0.02)  # File times are coarse.
        flip_last_byte(checkpoint, keep_times=True)
        with pytest.raises(IntegrityError, match="only its ctime has changed"):
            opened.read([LATE])


def test_and_along_with_one(checkpoint):
    with streamer.open(checkpoint) as opened:
        flip_last_byte(checkpoint, keep_times=True)
        checkpoint.chmod(0o600)
        with pytest.raises(IntegrityError, match="was written to"):
            opened.read([LATE])


def test_without_inotify_that_is_caught_if_the_first_bytes_differ(zeros, monkeypatch):
    monkeypatch.setattr(watching.FileWatch, "changes", lambda _: (False, False))
    before = zeros.stat()
    with streamer.open(zeros) as opened:
        with zeros.open("r+b") as file:
            os.pwrite(file.fileno(), b"\1", 1000)
        os.utime(zeros, ns=(before.st_atime_ns, before.st_mtime_ns))
        zeros.chmod(0o600)
        with pytest.raises(IntegrityError, match="was written to"):
            opened.read(["w"])


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".tensors"])
@pytest.mark.parametrize("mmap", [False, True])
def test_mapping_verifies_the_same_tensors_as_reading(tmp_path, suffix, mmap):
    tensors = {name: torch.full((100_000,), ord(name), dtype=torch.uint8) for name in "abc"}
    streamer.save(tensors, path := tmp_path / f"m{suffix}")
    path.write_bytes(path.read_bytes().replace(b"b" * 50_000, b"b" * 49_999 + b"!", 1))
    got = streamer.load(path, mmap=mmap, verify=True, include=["a", "c"])
    assert_identical(got, {name: tensors[name] for name in "ac"})
    with pytest.raises(IntegrityError, match="tensor 'b' fails"):
        streamer.load(path, mmap=mmap, verify=True, include=["b"])


@contextmanager
def descriptor_limit(most):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, before[1]))
    try:
        yield
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == most
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_more_shards_than_descriptors(tmp_path):
    tensors = {f"t{n}": torch.full((4,), n) for n in range(1100)}
    write_sharded(tensors, tmp_path / "m", shards=1100)
    with descriptor_limit(1024):
        assert_identical(streamer.load(tmp_path / "m"), tensors)


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"dtype": "float64"}])
@pytest.mark.parametrize("change", ["chmod", "replace", "rewrite", "rm"])
def test_a_file_that_is_not_kept_open_is_still_pinned(tmp_path, monkeypatch, options, change):
    monkeypatch.setattr(local, "is_scarce", lambda fd: True)
    path = write({"w": torch.ones(50_000)}, tmp_path / "m")
    with streamer.open(path, **options) as opened:
        if change == "chmod":
            path.chmod(0o600)
            assert opened.read(["w"])[0].sum() == 50_000
            return
        if change == "replace":
            os.replace(shutil.copy2(path, tmp_path / "new"), path)
        path.unlink() if change == "rm" else flip_last_byte(path, keep_times=True)
        with pytest.raises(IntegrityError, match="during the load"):
            opened.read(["w"])


@pytest.mark.parametrize("target", ["../../blobs/gone", "link"], ids=["gone", "loop"])
@pytest.mark.parametrize("path", ["link", "link/model.safetensors"])
def test_a_broken_link_says_where_it_points(tmp_path, target, path):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(NotFoundError, match=f"is a broken symbolic link to '{target}'") as raised:
        streamer.load(tmp_path / path)
    assert "check the path" not in str(raised.value)


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_a_snapshot_whose_blobs_are_gone(tmp_path, name):
    for file in (name, "config.json"):
        (tmp_path / file).symlink_to("../../blobs/gone")
    with pytest.raises(NotFoundError, match=f"{name} is a broken symbolic link"):
        streamer.load(tmp_path)


def test_a_guard_keeps_a_link_s_target_secret(tmp_path):
    (tmp_path / "link").symlink_to("secret")
    job = Job(streamer.Config(), AllowGuard([str(tmp_path)]))
    with pytest.raises(NotFoundError, match="is a broken symbolic link; "):
        locate(job, str(tmp_path / "link")).open()


def test_a_broken_link_is_named_as_a_shard_and_as_a_folder(tmp_path, tensors):
    shard = write_sharded(tensors, tmp_path / "m").with_name("model-00002-of-00003.safetensors")
    shard.unlink()
    for link, source in {shard: "m", tmp_path / "folder": "folder/"}.items():
        link.symlink_to("gone")
        with pytest.raises(NotFoundError, match="is a broken symbolic link to 'gone'"):
            streamer.load(f"{tmp_path}/{source}")


def test_more_shards_in_the_hub_s_cache_than_descriptors(tmp_path, monkeypatch):
    commit, tensors = "c" * 40, {f"t{n}": torch.full((4,), n) for n in range(1100)}
    write_sharded(tensors, tmp_path / "models--o--r" / "snapshots" / commit, shards=1100)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with descriptor_limit(1024):
        assert_identical(streamer.load(f"hf://o/r@{commit}"), tensors)
