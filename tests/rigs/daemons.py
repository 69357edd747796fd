"""Ways to watch a daemon, hold its models and empty it."""

import gc
import json
import subprocess
import sys
from contextlib import contextmanager

import psutil
import safetensors.torch
import torch

import streamer
from streamer.resolve.folder import FolderFiles
from streamer.runtime.bridge import run_blocking
from tests.rigs.processes import ROOT, wait_until
from tests.rigs.tensors import random_tensor, write

MiB = 1 << 20

# Holds a lease and a mapping as the SDK does, without the time that importing torch takes.
_HOLDER = """
import mmap, sys, streamer
from streamer.runtime.bridge import run_blocking
grant = run_blocking(streamer.AsyncClient(sys.argv[1])._grant(sys.argv[2], None))
mapping = mmap.mmap(grant.fd, 0, mmap.MAP_PRIVATE)
print("attached", flush=True)
sys.stdin.read()
"""


@contextmanager
def holder(daemon, name):
    """Another process that is attached to a host model. It ends by `kill -9`."""
    command = [sys.executable, "-c", _HOLDER, daemon.url, name]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, cwd=ROOT
    ) as process:
        try:
            yield process.stdout.readline() == "attached\n"
        finally:
            process.kill()


def emptied(daemon):
    """Unload everything, and wait for the memory."""
    client = streamer.Client(daemon.url)
    for model_id in {model.id for model in client.models()}:
        client.unload(model_id, force=True)

    def is_empty():
        return not any(tier and tier["used"] for tier in daemon.call("GET", "/memory")[1].values())

    if not is_empty():
        gc.collect()
        wait_until(is_empty)
    return client


def used(daemon, tier="host"):
    return daemon.call("GET", "/memory")[1][tier]["used"]


def names(client):
    return sorted(model.name for model in client.models())


def events(daemon, *kinds):
    """The log's lines of these kinds, in order."""
    lines = map(json.loads, daemon.log.read_text().splitlines())
    return [line for line in lines if line["event"] in kinds]


def write_lookalike(path, seed, blocks=1):
    """Writes tensors that depend on `seed`, in a file whose size and first 64 KiB do not."""
    tensors = {
        f"t{n:02}": random_tensor((4 * MiB,), torch.uint8, 99 * seed + n) for n in range(blocks)
    }
    tensors["head"] = torch.zeros(1 << 16)  # The writer puts wider types first.
    write(tensors, path)
    return tensors


def footprint(daemon):
    process = psutil.Process(daemon.process.pid)
    return process.num_fds(), process.num_threads()


def settled_footprint(daemon):
    """The open descriptors and threads, once the connections of earlier requests have closed."""
    process = psutil.Process(daemon.process.pid)
    wait_until(lambda: all(it.status == "LISTEN" for it in process.net_connections("tcp")))
    return footprint(daemon)


def weights_of(daemon, name):
    """A resident model's tensors, with no lease that could keep it from being freed."""
    status, body = daemon.call("GET", f"/models/{name}/model.safetensors")
    assert status == 200, body
    return safetensors.torch.load(body)


def files_of(client, name):
    """A name's small files by path, without the headers that stand for its weights."""
    _, data = run_blocking(client._async._files(name))
    folder = data and FolderFiles.decode(data)
    return data and {path: it for path, it in folder.files.items() if path not in folder.pins}


def write_model(folder, seed, mebibytes=1, **files):
    """A folder with weights and a config that depend on `seed`. Returns the tensors."""
    tensors = {"w": random_tensor((mebibytes * MiB,), torch.uint8, seed)}
    write(tensors, folder / "model.safetensors")
    for name, data in (config_of(seed) | files).items():
        (folder / name).write_bytes(data)
    return tensors


def config_of(seed):
    return {"config.json": json.dumps({"seed": seed}).encode()}


def metric(daemon, sample):
    lines = daemon.call("GET", "/metrics")[1].decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"{sample} "))


def kill(daemon):
    daemon.process.kill()
    daemon.process.wait()
