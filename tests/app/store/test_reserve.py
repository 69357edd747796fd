"""`--reserve`: memory that is ready before a load, and that never stands in its way."""

import os
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
import torch

import streamer
from streamer.runtime.bridge import run_blocking
from tests.rigs.cgroups import memory_limit
from tests.rigs.daemons import MiB, names
from tests.rigs.processes import start_daemon, wait_until
from tests.rigs.tensors import assert_identical, write, write_sparse


@pytest.fixture(scope="module", params=["memfd", "state-dir"])
def reserving(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reserve")
    with TemporaryDirectory(dir="/dev/shm") as state:
        flags = ["--host-memory", "24MiB", "--reserve", "10MiB"]
        flags += ["--state-dir", state] if request.param == "state-dir" else []
        with start_daemon(folder, *flags) as running:
            yield running
            wait_for_reserve(running, 10)
        assert not list(Path(state).glob("*.weights"))


@pytest.fixture
def daemon(reserving):
    wait_for_reserve(reserving, 10)
    yield reserving
    for model in (client := streamer.Client(reserving.url)).models():
        client.unload(model.name, force=True)


def host(daemon):
    return daemon.call("GET", "/memory")[1]["host"]


def wait_for_reserve(daemon, mebibytes):
    wait_until(lambda: host(daemon)["reserve"] == mebibytes * MiB)


def segments(daemon):
    """The bytes that each segment of the daemon's has taken, by its inode."""
    found = {}
    for fd in os.scandir(f"/proc/{daemon.process.pid}/fd"):
        try:
            if "streamer-model" in (name := os.readlink(fd)) or ".weights" in name:
                found[os.stat(fd).st_ino] = os.stat(fd).st_blocks * 512
        except FileNotFoundError:
            pass
    return found


def segment_of(daemon, name):
    """Its inode, and all its bytes."""
    grant = run_blocking(streamer.AsyncClient(daemon.url)._grant(name, None))
    status = os.fstat(grant.fd)
    return status.st_ino, os.pread(grant.fd, status.st_size, 0)


@pytest.mark.parametrize("mebibytes", [3, 10, 13])
def test_a_load_of_any_size_takes_the_memory_that_is_ready(daemon, client, sized, mebibytes):
    wait_until(lambda: list(segments(daemon).values()) == [10 * MiB])
    [ready] = segments(daemon)
    assert host(daemon) == {"budget": 24 * MiB, "used": 10 * MiB, "reserve": 10 * MiB}
    path, tensors = sized("m", mebibytes)
    client.load(path, name="m")
    assert segment_of(daemon, "m")[0] == ready
    assert segments(daemon)[ready] < (mebibytes + 1) * MiB
    assert_identical(client.attach("m"), tensors)
    wait_for_reserve(daemon, 10)
    assert host(daemon)["used"] == (mebibytes + 10) * MiB


def test_a_tiny_model_leaves_it(daemon, client, tmp_path):
    wait_until(lambda: len(segments(daemon)) == 1)
    [ready] = segments(daemon)
    client.load(write({"w": torch.ones(8)}, tmp_path / "m.safetensors"), name="m")
    assert segment_of(daemon, "m")[0] != ready and ready in segments(daemon)


def test_it_evicts_nothing_and_keeps_nothing_out(daemon, client, sized, tmp_path):
    for name, mebibytes, left in [("a", 8, 10), ("b", 8, 8), ("c", 6, 2)]:
        client.load(sized(name, mebibytes)[0], name=name)
        wait_for_reserve(daemon, left)
    client.load(write({"w": torch.ones(8)}, tmp_path / "m.safetensors"), name="d")
    assert host(daemon) == {"budget": 24 * MiB, "used": 22 * MiB + 32, "reserve": 0}
    assert names(client) == ["a", "b", "c", "d"]


def test_clients_keep_their_bytes_and_padding_is_zero(daemon, client, tmp_path):
    chance, held = random.Random(0), []
    for value in range(0xF1, 0xF6):
        sizes = [chance.randrange(1, MiB) for _ in range(4)]
        tensors = {str(n): torch.full([n], value, dtype=torch.uint8) for n in sizes}
        wait_for_reserve(daemon, 10)
        client.load(write(tensors, tmp_path / f"{value}.safetensors"), name="m")
        everything = segment_of(daemon, "m")[1]
        weights = everything[: everything.rindex(value) + 1]  # A state file's table comes after.
        assert set(weights) == {0, value} and weights.count(value) == sum(sizes)
        held.append((client.attach("m"), tensors))
        client.unload("m", force=True)
    for attached, tensors in held:
        assert_identical(attached, tensors)


def test_a_followed_channel_takes_it(daemon, client, sized, tmp_path):
    tensors = sized("m", 3)[1]
    with streamer.Publisher(tmp_path / "channel") as publisher:
        publisher.publish(tensors)
        client.load(tmp_path / "channel", name="m", follow=True)
        first = segment_of(daemon, "m")[0]
        ready = wait_until(lambda: {k for k, it in segments(daemon).items() if it == 10 * MiB})
        tensors["w"][::1000] += 1
        version = publisher.publish(tensors)
    wait_until(lambda: client.status("m").version == version)
    assert segment_of(daemon, "m")[0] in ready - {first}
    assert_identical(client.attach("m"), tensors)


def test_a_reserve_larger_than_the_container_is_never_killed(tmp_path):
    with memory_limit(600 * MiB) as group:
        program = group.command(sys.executable, "-m", "streamer_app")
        flags = ("--host-memory", "4GiB", "--reserve", "4GiB")
        with start_daemon(tmp_path, *flags, program=program) as daemon:
            wait_until(lambda: host(daemon)["reserve"] > 150 * MiB)
            for name in "abc":
                streamer.Client(daemon.url).load(write_sparse(tmp_path / name, [100 * MiB]))
            assert psutil.pid_exists(daemon.process.pid) and host(daemon)["used"] < 400 * MiB
        assert group.kills == 0
