"""What an attached client gets, and what it can and cannot do to others."""

import asyncio
import fcntl
import hashlib
import json
import mmap
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import streamer
from streamer.protocol import attach as wire
from streamer.runtime.bridge import run_blocking
from tests.rigs.daemons import MiB, holder
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical, cast, small_model, write


def grant_of(client, name):
    return run_blocking(client._async._grant(name, None))


def test_tensors_are_views_of_the_daemons_memory(client, checkpoint, tensors):
    client.load(checkpoint, name="m")
    got = client.attach("m")
    assert type(got) is dict
    assert_identical(got, tensors)
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    shared = [
        range(*(int(end, 16) for end in line[0].split("-")))
        for line in maps
        if "/memfd:streamer-model" in line
    ]
    for tensor in got.values():
        assert any(tensor.data_ptr() in span for span in shared)
        assert tensor.data_ptr() % 64 == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_options_apply(client, checkpoint, tensors):
    client.load(checkpoint, name="m", dtype=torch.bfloat16, include="layers.*", exclude=["*.gate"])
    wanted = {n: t for n, t in tensors.items() if n.endswith((".weight", ".bias"))}
    assert_identical(client.attach("m"), cast(wanted, torch.bfloat16))


@pytest.mark.parametrize("content", [{}, {"empty": torch.empty(0, 3)}], ids=["none", "empty"])
def test_a_model_without_bytes(client, tmp_path, content):
    client.load(write(content, tmp_path / "m.safetensors"), name="m")
    assert_identical(client.attach("m"), content)


def test_writes_reach_no_one_else(client, checkpoint, tensors):
    client.load(checkpoint, name="m")
    bystander, writer = client.attach("m"), client.attach("m")
    for tensor in writer.values():
        tensor.fill_(1)
    assert writer["layers.0.weight"].eq(1).all()
    assert_identical(bystander, tensors)
    assert_identical(client.attach("m"), tensors)


def test_the_descriptor_is_sealed(client, checkpoint):
    client.load(checkpoint, name="m")
    grant = grant_of(client, "m")
    assert not os.get_inheritable(grant.fd)
    assert fcntl.fcntl(grant.fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SEAL
    for change in (
        lambda: os.pwrite(grant.fd, b"x", 0),
        lambda: os.ftruncate(grant.fd, 0),
        lambda: mmap.mmap(grant.fd, 4096, mmap.MAP_SHARED),
    ):
        with pytest.raises(PermissionError):
            change()


def test_the_lease_ends_with_the_last_tensor(daemon, checkpoint, tensors):
    with streamer.Client(daemon.url) as client:
        client.load(checkpoint, name="m")
        row = client.attach("m")["layers.1.weight"][3]
    assert client.status("m").clients == 1
    assert daemon.call("DELETE", "/models/m")[0] == 409
    assert torch.equal(row, tensors["layers.1.weight"][3])
    del row
    wait_until(lambda: client.status("m").clients == 0)
    client.unload("m")


def test_the_lease_ends_with_a_killed_client(daemon, client, checkpoint):
    client.load(checkpoint, name="m")
    with holder(daemon, "m") as attached:
        assert attached and client.status("m").clients == 1
    wait_until(lambda: client.status("m").clients == 0)


def test_tensors_survive_a_forced_unload(client, checkpoint, tensors):
    client.load(checkpoint, name="m")
    got = client.attach("m")
    client.unload("m", force=True)
    assert client.models() == []
    assert_identical(got, tensors)


def test_tensors_survive_the_daemons_death(start, checkpoint, tensors):
    daemon, client = start()
    client.load(checkpoint, name="m")
    got = client.attach("m")
    daemon.process.kill()
    daemon.process.wait()
    assert_identical(got, tensors)
    with pytest.raises(streamer.DaemonError, match="no daemon answers"):
        client.attach("m")


def test_an_id_guards_against_other_weights(client, checkpoint):
    old = client.load(checkpoint, name="m")
    new = client.load(write(small_model(1), checkpoint), name="m")
    with pytest.raises(streamer.DaemonError, match=f"{new.id}.*{old.id}"):
        client.attach("m", id=old.id)
    assert_identical(client.attach("m", id=new.id), small_model(1))
    with pytest.raises(streamer.DaemonError, match="no model is called"):
        client.attach(old.id)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_an_error(client, checkpoint):
    client.load(checkpoint, name="m")
    with pytest.raises(streamer.StreamerError, match="cannot load to cuda"):
        client.attach("m", device="cuda")


async def test_a_kept_error_keeps_no_lease(client, checkpoint):
    client.load(checkpoint, name="m")
    with pytest.raises(streamer.StreamerError) as blocking:
        client.attach("m", device="tpu")
    with pytest.raises(streamer.StreamerError) as awaited:
        await client._async.attach("m", device="tpu")
    wait_until(lambda: client.status("m").clients == 0)
    assert blocking.value.code == awaited.value.code == "bad_option"


async def test_the_async_client(daemon, origin, checkpoint, tensors):
    origin.hold_tensors()
    async with streamer.AsyncClient(daemon.url) as client:
        begun = await client.load(f"{origin.url}/{checkpoint.name}", name="m", wait=False)
        # Attaching waits for the load, without blocking the loop, and can be given up.
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.attach("m"), 0.1)
        attaching = asyncio.create_task(client.attach("m", id=begun.id))
        assert (await client.status("m")).state == "loading"
        origin.gate.set()
        assert_identical(await attaching, tensors)
        await client.unload("m", force=True)
        assert await client.models() == []


def test_the_socket_refuses_nonsense_and_goes_on(daemon, client, checkpoint, tensors):
    client.load(checkpoint, name="m")
    requests = [[], {"name": 5}, {"name": "m", "protocol": 99}]
    frames = [wire.frame(json.dumps(request).encode()) for request in requests]
    for message in (*frames, wire.frame(b"[" * 9000), wire.frame(b"\xff"), b"no frame"):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(daemon.call("GET", "/healthz")[1]["socket"])
            connection.sendall(message)
            reply, fds, _, _ = socket.recv_fds(connection, MiB, 1)
        assert (json.loads(reply[8:])["code"], fds) == ("daemon", [])
    assert_identical(client.attach("m"), tensors)


_OTHER_CONTAINER = """
import hashlib, os, sys, streamer, streamer.resident.attach, torch
streamer.Client(sys.argv[1]).models()  # The other user may not be able to read what this imports.
os.setgroups([]); os.setgid(12345); os.setuid(12345)
tensor = streamer.Client(sys.argv[1], socket="/mnt/attach.sock").attach("m")["w"]
print(os.getpid(), os.getuid(), hashlib.sha256(tensor.numpy()).hexdigest())
"""


@pytest.mark.parametrize("store", ["memfd", "state-dir"])
def test_another_user_in_other_namespaces_attaches(start, sized, tmp_path, store):
    unshare = ["unshare", "--pid", "--fork", "--ipc", "--mount-proc"]
    if os.geteuid() or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs root, and the right to make namespaces")
    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o755)
    state = ["--state-dir", tmp_path / "state"] * (store == "state-dir")
    small_shm = 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"'
    program = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        small_shm,
        "sh",
        sys.executable,
        "-m",
        "streamer_app",
    ]
    daemon, client = start("--socket", shared / "attach.sock", *state, program=program)
    path, tensors = sized("m", 3)
    client.load(path, name="m")
    # It sees the folder at another path. Neither side's /dev/shm could hold the model.
    mounts = f'mount --bind "$0" /mnt && {small_shm}'
    python = [sys.executable, "-c", _OTHER_CONTAINER, daemon.url]
    done = subprocess.run(
        [*unshare, "sh", "-c", mounts, shared, *python], capture_output=True, text=True
    )
    digest = hashlib.sha256(tensors["w"].numpy()).hexdigest()
    assert done.stdout.split() == ["1", "12345", digest], done.stderr


@pytest.mark.parametrize("cached", [True, False])
def test_a_large_file_arrives_whole_from_the_page_cache_and_past_it(cached, client, tmp_path):
    tensors = {f"small.{n}": torch.randn(70_001) for n in range(20)}
    tensors |= {f"large.{n}": torch.randn((6 << 20) + n) for n in range(3)}
    torch.save(tensors, path := tmp_path / "model.pt")
    with path.open("rb") as file:
        if not cached:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    client.load(path, name="large", device="cpu", verify=True)
    assert_identical(client.attach("large"), tensors)
