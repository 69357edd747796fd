"""`streamer load`, `ls`, `unload`, `inspect` and `serve`, as a shell runs them."""

import json
import os
import subprocess
import sys

import pytest
import torch

import streamer
from tests.rigs.processes import free_port
from tests.rigs.tensors import write


@pytest.fixture
def run(daemon, tmp_path):
    def run(*arguments, status=0):
        done = subprocess.run(
            [sys.executable, "-m", "streamer_app", *map(str, arguments)],
            env=os.environ | {"STREAMER_URL": daemon.url},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_load_ls_and_unload(run, checkpoint):
    loaded = run("load", checkpoint.name, "--name", "m", "--pin", "--progress")
    assert "GB/s" in loaded.stdout and "1.6/1.6 MB" in loaded.stderr
    (model,) = json.loads(run("ls", "--json").stdout)
    assert (model["name"], model["source"], model["pinned"]) == ("m", str(checkpoint), True)
    assert model["id"] in loaded.stdout
    assert run("unload", "m").stdout == "unloaded m\n"


def test_version(run):
    assert run("--version").stdout == f"{streamer.__version__}\n"


def test_errors_are_one_line(run, daemon):
    error = run("load", "absent\x1b[2J", status=1).stderr
    assert error.startswith("error: ") and error.count("\n") == 1 and "\x1b" not in error
    error = run("ls", "--url", f"http://127.0.0.1:{free_port()}", status=1).stderr
    assert "start one with `streamer serve`" in error
    error = run("serve", "--port", daemon.url.rpartition(":")[2], status=1).stderr
    assert "choose another --port" in error


def test_inspect_keeps_names_as_text(run, tmp_path):
    path = write({"a\x1b[2J": torch.ones(2, 3)}, tmp_path / "m.safetensors", {"by": "x\ny"})
    lines = run("inspect", path).stdout.splitlines()
    assert lines[1].split() == ["a\\x1b[2J", "float32", "[2,", "3]", "24", "B"]
    assert lines[-1].split() == ["metadata", "by=x\\ny"]
