"""`streamer load`, `ls`, `unload`, `inspect` and `serve`, as a shell runs them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamer
from tests.rigs.daemons import events
from tests.rigs.processes import free_port, wait_until
from tests.rigs.tensors import write


@pytest.fixture
def run(daemon, tmp_path):
    def run(*arguments, status=0, **variables):
        done = subprocess.run(
            [sys.executable, "-m", "streamer_app", *map(str, arguments)],
            env=os.environ | {"STREAMER_URL": daemon.url} | variables,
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


def test_load_can_refresh(run, client, checkpoint):
    old = client.load(checkpoint, name="m")
    new = json.loads(run("load", checkpoint, "--refresh", "--json").stdout)
    assert old.id != new["id"] == client.status("m").id


def test_ls_says_what_is_wrong_within_80_columns(run, start, origin, sized, tmp_path):
    daemon, client = start(f"--preload=lost={tmp_path}/absent")
    long_name = "an-organisation/a-model-with-a-long-name-70B-Instruct"
    ready = client.load(sized("ready", 1)[0], name=long_name, pin=True)
    urls = {name: f"{origin.url}/{sized(name, 1)[0].name}" for name in [*"abcde", "denied", "mute"]}
    origin.meddle = lambda answer: answer.start and answer.refuse(403)
    with pytest.raises(streamer.SourceError):
        client.load(urls["denied"], name="denied")
    origin.meddle = lambda answer: (answer.start or "mute" in answer.path) and origin.gate.wait(60)
    for name in "abcde":
        client.load(urls[name], name=name, wait=False)
    with ThreadPoolExecutor() as threads:
        threads.submit(client.load, urls["mute"], name="mute")
        wait_until(lambda: "mute" in str(daemon.call("GET", "/activity")))
        text = run("ls", "--url", daemon.url, COLUMNS="80").stdout
        origin.gate.set()
    print(text)
    assert max(map(len, text.splitlines())) <= 80
    for fact in (
        f"{long_name} ready, pinned cpu host 1.0 MiB 0 {ready.id} {ready.source}",
        "e loading 0%",
        "e: waiting for its turn",
        f"mute ({urls['mute']}): waiting for its headers",
        f"Recent failures: denied ({urls['denied']})",
        "at 0 B of 1.0 MiB",
        f"Not ready, since these preloads are not: lost ({tmp_path}/absent): {tmp_path}/absent",
    ):
        assert "".join(fact.split()) in "".join(text.split())


def test_a_mistyped_variable_is_warned_of(run, start):
    known = "HOST_MEMORY FILL_HUB_CACHE FOLDER_ROOT NEW_KEY TESTS_X SERVICE_HOST PORT_8470_TCP"
    variables = {f"STREAMER_{name}": "1GiB" for name in known.split()}
    variables |= {"STREAMER_PEERS_PORT": "tcp://127.0.0.1:1", "STREAMER_HOST_MEMROY": "SECRET"}
    message = (
        "streamer reads no variable 'STREAMER_HOST_MEMROY'; did you mean STREAMER_HOST_MEMORY?"
    )
    assert run("ls", **variables).stderr == f"warning: {message}\n"
    assert [it["message"] for it in events(start(env=variables)[0], "warning")] == [message]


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
