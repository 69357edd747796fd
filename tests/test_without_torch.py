"""The daemon and the command line, in an environment that has every package but torch."""

import json
import os
import subprocess
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch

import streamer
from tests.distributed.pieces import views
from tests.formats import distributed, writers
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import (
    FLOATS,
    assert_cast_like_torch,
    assert_identical,
    cast,
    hard_floats,
    write,
)
from tests.rigs.without_torch import command_without_torch

WRITERS = {
    "safetensors": write,
    "pt": writers.pickled,
    "deflated": partial(writers.rezipped, method=zipfile.ZIP_DEFLATED),
    "legacy": writers.legacy,
    "tensorizer": writers.tensorize,
    "encrypted": writers.encrypt,
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return command_without_torch(tmp_path_factory.mktemp("venv"))


@pytest.fixture(scope="module")
def slim(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slim")
    with start_daemon(folder, "--cache-dir", folder / "cache", program=program) as daemon:
        yield daemon


@pytest.mark.filterwarnings("ignore:.*carries no checksums")
@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_format(slim, kind, dtype, tensors, tmp_path):
    WRITERS[kind](tensors, path := tmp_path / "model")
    client, key = streamer.Client(slim.url), writers.KEY if kind == "encrypted" else None
    status = client.load(path, dtype=dtype, key=key, verify=True)
    assert (status.device, status.tier) == ("cpu", "host")
    assert_identical(client.attach(status.id), cast(tensors, dtype) if dtype else tensors)


def test_a_distributed_checkpoint(slim, tensors, tmp_path):
    state = distributed.rows(tensors) | {"columns": distributed.Cut(tensors["layers.0.weight"], 1)}
    client, expected = streamer.Client(slim.url), distributed.wholes(state)
    status = client.load(distributed.save(state, (3,), tmp_path), dtype="fp16", verify=True)
    assert status.verified
    assert_identical(client.attach(status.id), cast(expected, torch.float16))


@pytest.mark.parametrize("final", FLOATS, ids=str)
def test_casts_give_torchs_bits(slim, final, tmp_path):
    stored = {str(dtype): hard_floats(dtype) for dtype in FLOATS}
    client = streamer.Client(slim.url)
    got = client.attach(client.load(write(stored, tmp_path / "m"), dtype=final).id)
    for name, values in stored.items():
        assert got[name].dtype == final
        assert_cast_like_torch(got[name], values)


def test_it_caches(slim, origin, checkpoint, tensors):
    client, url = streamer.Client(slim.url), f"{origin.url}/{checkpoint.name}"
    client.unload(client.load(url).id)
    origin.answers.clear()
    assert_identical(client.attach(client.load(url).id), tensors)
    assert origin.answers
    assert not any(answer.start for answer in origin.answers)


def test_it_serves_peers_and_files(slim, program, tmp_path):
    torch.save(views(), path := tmp_path / "views.pt")
    model = streamer.Client(slim.url).load(path).id
    assert_identical(streamer.load(f"{slim.url}/models/{model}/model.safetensors"), views())
    with start_daemon(tmp_path, "--peer", slim.url, program=program) as other:
        assert_identical(streamer.load(path, via=streamer.Client(other.url)), views())
        events = map(json.loads, other.log.read_text().splitlines())
    assert [it["complete"] for it in events if it["event"] == "taken_from_peers"] == [True]


def test_commands(slim, program, checkpoint, tensors):
    def run(*arguments):
        environment = os.environ | {"STREAMER_URL": slim.url}
        return subprocess.check_output([*program, *arguments], env=environment, text=True)

    assert json.loads(run("inspect", checkpoint, "--json"))["tensors"].keys() == tensors.keys()
    run("load", checkpoint, "--name", "by-command")
    assert "by-command" in run("ls")
    run("unload", "by-command")
    assert "by-command" not in run("ls")


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "GPU-1234"])
def test_a_gpu_request_is_refused_clearly(slim, checkpoint, device):
    with pytest.raises(streamer.DeviceError, match=r"torch.*device='cpu'"):
        streamer.Client(slim.url).load(checkpoint, device=device)


def test_with_torch_installed_a_host_load_does_not_import_it(checkpoint, tmp_path):
    with start_daemon(tmp_path) as daemon:
        streamer.Client(daemon.url).load(checkpoint, device="cpu", dtype="bf16")
        libraries = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert "numpy" in libraries
    assert "libtorch" not in libraries
