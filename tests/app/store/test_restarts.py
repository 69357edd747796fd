"""`--state-dir`, and stopping."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import streamer
from streamer.devices import HOST
from streamer.runtime.bridge import run_blocking
from streamer_app.store.budget import Allocation
from streamer_app.store.model import Alias, Model, ModelInfo
from streamer_app.store.state import StateDir
from tests.rigs.daemons import MiB, names, used
from tests.rigs.processes import run_python, wait_until
from tests.rigs.tensors import assert_identical, write, write_sparse


def files(state):
    return sorted(state.glob("*.weights"))


def test_models_outlive_the_daemon(start, sized, origin, checkpoint, tensors, tmp_path):
    state = tmp_path / "state"
    url = f"{origin.url}/{checkpoint.name}"
    flags = ("--state-dir", state, "--socket", tmp_path / "s", "--preload", f"pre={url}")
    daemon, client = start(*flags)
    wait_until(lambda: daemon.call("GET", "/readyz")[0] == 200)
    (old_path, old), (new_path, new), (idle_path, _) = (sized(n, 3) for n in ("old", "new", "idle"))
    client.load(old_path, name="m")
    held_old = client.attach("m")
    model = client.load(new_path, name="m")
    client.load(new_path, name="alias")
    held_new = client.attach("m")
    held_new["w"].zero_()
    client.load(idle_path, name="idle")
    origin.hold_tensors()
    client.load(f"{origin.url}/{sized('half', 3)[0].name}", name="half", wait=False)
    wait_until(lambda: len(files(state)) == 5)
    with pytest.raises(OSError):
        grant = run_blocking(client._async._grant("m", None))
        os.pwrite(grant.fd, b"x", 0)
    del grant
    second = [sys.executable, "-m", "streamer_app", "serve", "--port", "0", "--state-dir", state]
    assert "another daemon uses it" in subprocess.run(second, capture_output=True, text=True).stderr
    daemon.process.kill()
    daemon.process.wait()
    for path in (old_path, new_path, checkpoint):
        path.unlink()

    # The budget has shrunk, so the idle model goes. The replaced one is held, and counts.
    daemon, client = start(*flags, "--host-memory", "8MiB")
    wait_until(lambda: daemon.call("GET", "/readyz")[0] == 200)
    assert names(client) == ["alias", "m", "pre"]
    assert (client.status("m").id, client.status("m").clients) == (model.id, 1)
    assert_identical(client.attach("m", id=model.id), new)
    assert_identical(client.attach("pre"), tensors)
    assert_identical(held_old, old)
    wait_until(lambda: len(files(state)) == 3)
    with pytest.raises(streamer.BudgetError):
        client.load(idle_path)
    with pytest.raises(streamer.DaemonError, match="attached"):
        client.unload(model.id)
    del held_old, held_new
    wait_until(lambda: used(daemon) == 3 * MiB + client.status("pre").bytes)
    wait_until(lambda: client.status("m").clients == 0)
    client.unload(model.id)
    assert len(files(state)) == 1

    # SIGTERM, with a client attached and another waiting for a stalled load.
    held = client.attach("pre")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.load, f"{origin.url}/half.safetensors")
        wait_until(lambda: len(files(state)) == 2)
        daemon.process.terminate()
        assert daemon.process.wait(20) == 0
        assert isinstance(waiting.exception(), streamer.DaemonError)
    assert len(files(state)) == 1 and not (tmp_path / "s").exists()
    assert '"error"' not in daemon.log.read_text()
    assert_identical(held, tensors)


def test_what_is_adopted_follows_the_new_flags(start, sized, origin, tmp_path):
    (tmp_path / "barred").mkdir()
    paths = {n: sized(n, 2)[0] for n in ("dropped", "old", "changed", "asked", "barred/m", "new")}
    urls = {name: f"{origin.url}/{name}.safetensors" for name in paths}
    state = ("--state-dir", tmp_path / "state")

    def restart(*preloads, flags=()):
        return start(*state, *flags, *(f"--preload={preload}" for preload in preloads))

    def pins():
        return {model.name: model.pinned for model in client.models() if model.state == "ready"}

    daemon, client = restart(f"dropped={urls['dropped']}", f"m={urls['old']}", urls["changed"])
    wait_until(lambda: daemon.call("GET", "/readyz")[0] == 200)
    ids = {model.source: model.id for model in client.models()}
    client.load(urls["asked"], name="asked", pin=True)
    client.load(paths["barred/m"], name="barred", pin=True)
    daemon.process.kill()
    daemon.process.wait()

    sized("changed", 2, seed=1)
    origin.meddle = lambda answer: "new" in answer.path and answer.refuse(404)
    daemon, client = restart(f"m={urls['new']}", urls["changed"], flags=("--allow", origin.url))
    # The name's new source is not there yet, and its old weights must not pass for it.
    with pytest.raises(streamer.DaemonError, match="no model is called"):
        client.attach("m")
    changed = client.load(urls["changed"]).id
    stale = dict.fromkeys(["dropped", ids[urls["old"]], ids[urls["changed"]]], False)
    wait_until(lambda: pins() == {"asked": True, changed: True} | stale, 20)
    assert len(files(tmp_path / "state")) == 5
    daemon.process.kill()
    daemon.process.wait()

    # With room for one version only, the adopted one gives way.
    _, latest = sized("changed", 2, seed=2)
    daemon, client = restart(urls["changed"], flags=("--host-memory", "5MiB"))
    wait_until(lambda: daemon.call("GET", "/readyz")[0] == 200, 20)
    (name,) = pins().keys() - {"asked"}
    assert_identical(client.attach(name), latest)


def test_an_adopted_preload_stands_in_only_until_its_source_is_known(
    start, sized, origin, tmp_path
):
    names = ("down", "changed", "requeried")
    old = {name: sized(name, 2)[1] for name in names}

    def restart(revision):
        flags = [f"--preload={name}={origin.url}/{name}.safetensors" for name in names]
        flags[-1] += f"?rev={revision}"
        return start("--state-dir", tmp_path / "state", *flags)

    daemon, client = restart(1)
    wait_until(lambda: daemon.call("GET", "/readyz")[0] == 200)
    daemon.process.kill()
    daemon.process.wait()
    new = {name: sized(name, 2, seed=1)[1] for name in names}
    origin.meddle = lambda a: (a.start or "changed" not in a.path) and a.refuse(403)
    daemon, client = restart(2)
    wait_until(lambda: daemon.log.read_text().count('"failed"') >= 6)
    assert daemon.call("GET", "/readyz")[1]["message"].startswith("2 preloads")
    assert_identical(client.attach("down"), old["down"])
    origin.meddle = lambda answer: None
    wait_until(lambda: daemon.call("GET", "/readyz")[0] == 200)
    wait_until(lambda: torch.equal(client.attach("down")["w"], new["down"]["w"]))
    for name in names:
        assert_identical(client.attach(name), new[name])


def test_sigterm_is_caught_before_the_slow_imports():
    """Process 1 of a container would otherwise ignore it."""
    script = """
        import os, signal, sys
        class Stopper:
            def find_spec(self, name, *_):
                if name == "fastapi":
                    os.kill(os.getpid(), signal.SIGTERM)
        sys.meta_path.insert(0, Stopper())
        from streamer_app.cli import cli
        cli(["serve", "--port", "0"])
    """
    assert run_python(script) == ""  # It requires the exit status 0.


def test_a_load_via_a_daemon_that_stops_goes_on_directly(start, sized, origin):
    daemon, client = start()
    path, tensors = sized("m", 8)
    origin.hold_tensors()
    with pytest.warns(streamer.StreamerWarning, match="directly"), ThreadPoolExecutor(6) as threads:
        url = f"{origin.url}/{path.name}"
        loads = [threads.submit(streamer.load, url, via=client) for _ in range(6)]
        wait_until(lambda: sum(it.status < 300 and not it.start for it in origin.answers) >= 6)
        wait_until(client.models)
        daemon.process.terminate()
        daemon.process.wait(20)
        origin.gate.set()
        for load in loads:
            assert_identical(load.result(), tensors)


async def left_behind(state, change=lambda listing: None):
    """What a new daemon makes of one model that an earlier one recorded."""
    first = StateDir(state)
    segment = first.new_segment(64)
    segment.writable()[:] = 7
    segment.seal(b"[]")
    info = ModelInfo(
        id="i", source="s", origin="o", device="cpu", gpu_uuid=None, bytes=64, tensors=0, verified=0
    )
    allocation = Allocation(device=HOST, nbytes=64, size=64, segment=segment, table=b"[]")
    model = Model(info=info, tier="host", allocation=allocation)
    await first.write([], [Alias(name="m", model=model, order=0)])
    listing = json.loads((state / "models.json").read_text())
    (state / "models.json").write_text(change(listing) or json.dumps(listing))
    adopted, strays = await first.read()
    return [(model.allocation.table, pins) for model, pins, _ in adopted], len(strays)


async def test_a_whole_record_is_adopted(tmp_path):
    assert await left_behind(tmp_path) == ([(b"[]", {"m": False})], 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda listing: listing.update(version=3),
        lambda listing: listing.update(boot="an earlier one"),
        lambda listing: listing["models"][0].update(facts={}),
        lambda listing: json.dumps(listing)[:-9],
        lambda listing: os.utime(listing["models"][0]["file"], ns=(0, 0)),
    ],
    ids=["version", "boot", "fields", "cut", "touched"],
)
async def test_a_doubtful_record_is_discarded(tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    assert await left_behind(tmp_path, change) == ([], 1)


def test_a_full_tmpfs_is_a_clear_refusal(start, origin, tmp_path):
    state = tmp_path / "state"
    state.mkdir()
    mount = 'mount -t tmpfs -o size=64m none "$0" && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(state)]
    if subprocess.run([*inside, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    program = [*inside, sys.executable, "-m", "streamer_app"]
    daemon, client = start("--state-dir", state, "--socket", tmp_path / "s", program=program)
    filler = Path(f"/proc/{daemon.process.pid}/root{state}/filler")
    assert daemon.call("GET", "/memory")[1]["host"]["budget"] == 64 * MiB
    tensors = {"w": torch.arange(4 * MiB, dtype=torch.float32)}
    url = f"{origin.url}/{write(tensors, tmp_path / 'm.safetensors').name}"

    filler.write_bytes(bytes(60 * MiB))
    with pytest.raises(streamer.BudgetError, match=r"can give only 3\.0 MiB"):
        client.load(url)
    # Now it fills up in mid-load. A cast writes through the mapping, where that could be SIGBUS.
    filler.unlink()
    origin.hold_tensors()
    answered = len(origin.answers)
    client.load(url, name="m", dtype="float64", wait=False)
    wait_until(lambda: len(origin.answers) > answered + 2)
    with filler.open("wb", buffering=0) as file, pytest.raises(OSError):
        while True:
            file.write(bytes(MiB))
    origin.gate.set()
    with pytest.raises(streamer.BudgetError, match="has no room"):
        client.attach("m")
    filler.unlink()
    client.load(url, name="m")
    assert_identical(client.attach("m"), tensors)
    # This fits the budget beside that one, but not the file system.
    wait_until(lambda: client.status("m").clients == 0)
    client.load(write_sparse(tmp_path / "large.safetensors", [48 * MiB]), name="large")
    assert names(client) == ["large"]


@pytest.mark.filterwarnings("ignore:.*may be stale")
def test_the_cache_serves_a_model_whose_origin_is_down(start, origin, sized, tmp_path):
    daemon, client = start("--cache-dir", tmp_path / "cache", "--cache-size", "64MiB")
    path, tensors = sized("m", 3)
    first = client.load(f"{origin.url}/{path.name}")
    client.unload(first.id)
    origin.meddle = lambda answer: answer.refuse(503)
    assert client.load(first.source).id == first.id
    assert_identical(client.attach(first.id), tensors)
    assert '"event": "warning"' in daemon.log.read_text()
