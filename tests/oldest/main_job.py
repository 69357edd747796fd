"""The main job, through each dependency. `run` starts it with all of them at their lower bounds."""

import os
import random
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version
from torch.distributed.checkpoint import FileSystemReader

import streamer
from tests.formats import distributed
from tests.rigs.processes import ROOT
from tests.rigs.tensors import assert_identical, cast, write
from tests.sources.conftest import (  # noqa: F401 (fixtures)
    azurite,
    azurite_server,
    buckets,
    hub,
    make_store,
    no_accounts,
)


def command(*arguments):
    line = [sys.executable, "-m", "streamer_app", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_lower_bounds_are_installed():
    pins = subprocess.check_output([sys.executable, "tests/oldest/pins.py"], cwd=ROOT, text=True)
    for name, bound in (pin.split("==") for pin in pins.split()):
        assert Version(version(name)) == Version(bound), name


@pytest.mark.parametrize("kind", ["disk", "https", "s3", "hf", "gs", "az", "cached-http"])
def test_a_folder_loads_from_each_store(request, kind, tensors):
    store = make_store(request.getfixturevalue, kind)
    write(tensors, store.folder / "model.safetensors")
    assert_identical(streamer.load(store.publish(), config=store.config, progress=True), tensors)


def test_a_large_file_loads_cold_and_warm(sized):
    path, tensors = sized("large", 70)
    with path.open() as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for _ in range(2):
        assert_identical(streamer.load(path), tensors)
        path.read_bytes()


@pytest.mark.parametrize(("name", "key"), [("m.pt", None), ("m.tensors", b"k" * 32)])
def test_saving_to_s3_and_loading_back(minio, tensors, name, key):
    streamer.save(tensors, url := f"s3://models/oldest/{name}", key=key)
    assert_identical(streamer.load(url, key=key, verify=True), tensors)


def test_the_daemon_loads_casts_serves_and_restarts(start, checkpoint, tensors, tmp_path):
    flags = ("--state-dir", tmp_path / "state")
    daemon, client = start(*flags)
    command("load", checkpoint, "--name", "m", "--dtype", "bf16", "--progress", "--url", daemon.url)
    assert "ready" in command("ls", "--url", daemon.url)
    expected = cast(tensors, torch.bfloat16)
    assert_identical(streamer.load(f"{daemon.url}/models/m/model.safetensors"), expected)
    for path in ("/openapi.json", "/memory", "/readyz", "/metrics"):
        assert daemon.call("GET", path)[0] == 200
    with pytest.raises(streamer.OptionError):
        client.load(checkpoint, retries=-1)
    daemon.process.terminate()
    daemon.process.wait()
    assert_identical(start(*flags)[1].attach("m"), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("mesh", [(3,), (2, 2)])
def test_a_distributed_checkpoint_of_the_oldest_torch(tmp_path, mesh):
    state = distributed.random_state(random.Random(0), mesh)
    if len(mesh) == 2:  # This torch cannot plan the empty pieces of a mesh of two dimensions.
        whole, cuts = torch.arange(63.0).view(9, 7), [(0, 1), (0, 0), (None, 1)]
        state = {f"t{n}": distributed.Cut(whole, *dims) for n, dims in enumerate(cuts)}
    distributed.save(state, mesh, tmp_path, thread_count=2)
    expected = distributed.torch_load(FileSystemReader(tmp_path))
    assert_identical(expected, distributed.wholes(state))
    assert_identical(streamer.load(tmp_path, verify=True), expected)


def test_via_and_doctor(daemon, client, checkpoint, tensors):
    assert_identical(streamer.load(checkpoint, via=client), tensors)
    assert "accepts connections" in command("doctor", "--url", daemon.url)


@pytest.mark.parametrize("name", [[], ["serve"], ["load"], ["convert"]])
def test_help(name):
    assert "Usage" in command(*name, "--help")


def test_from_pretrained(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 64}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))
    model.save_pretrained(tmp_path)
    assert_identical(streamer.from_pretrained(tmp_path).state_dict(), model.state_dict())
