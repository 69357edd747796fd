"""The host budget: what it counts, what is evicted, and what is refused."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import streamer
from streamer.runtime.capacity import CgroupMemory
from streamer_app.store import budget
from tests.rigs.daemons import MiB, emptied, holder, names, used
from tests.rigs.processes import start_daemon, wait_until
from tests.rigs.tensors import assert_identical, raw_file, write_sparse


@pytest.fixture(scope="module")
def small_daemon(tmp_path_factory):
    flags = ("--host-memory", "9MiB", "--max-loads", "6")
    with start_daemon(tmp_path_factory.mktemp("small"), *flags) as running:
        yield running


@pytest.fixture
def daemon(small_daemon):
    emptied(small_daemon)
    return small_daemon


def test_the_least_recently_used_model_makes_way(daemon, client, sized):
    for name in "abc":
        client.load(sized(name, 3)[0], name=name)
    assert daemon.call("GET", "/memory")[1] == {
        "host": {"budget": 9 * MiB, "used": 9 * MiB},
        "gpu": None,
    }
    client.attach("a")
    wait_until(lambda: client.status("a").clients == 0)
    client.load(sized("d", 3)[0], name="d")
    assert names(client) == ["a", "c", "d"]
    client.load(sized("e", 4)[0], name="e")
    assert (names(client), used(daemon)) == (["d", "e"], 7 * MiB)


def test_a_load_that_cannot_fit_is_refused_and_evicts_nothing(daemon, client, sized, origin):
    client.load(sized("pinned", 3)[0], name="pinned", pin=True)
    client.load(sized("attached", 3)[0], name="attached")
    client.load(sized("idle", 3)[0], name="idle")
    held = client.attach("attached")
    path, tensors = sized("new", 4)
    url = f"{origin.url}/{path.name}"
    for wait in (True, False):
        status, body = daemon.call("POST", "/load", {"source": url, "wait": wait})
        assert (status, body["code"]) == (507, "out_of_memory")
    assert all(f"({n * MiB} bytes)" in body["message"] for n in (4, 9, 6))
    assert names(client) == ["attached", "idle", "pinned"]
    assert origin.served < MiB
    client.load(path.with_name("pinned.safetensors"), name="pinned", pin=False)
    client.load(url, name="new")
    assert names(client) == ["attached", "new"]
    assert_identical(client.attach("new"), tensors)
    del held


def test_the_weights_being_replaced_are_the_last_to_go(client, sized):
    for name in "abc":
        client.load(sized(name, 3)[0], name=name)
    client.load(sized("new", 3)[0], name="a")
    assert names(client) == ["a", "c"]


def test_loads_in_flight_count(daemon, client, sized, origin):
    origin.hold_tensors()
    client.load(f"{origin.url}/{sized('slow', 6)[0].name}", name="slow", wait=False)
    with pytest.raises(streamer.BudgetError):
        client.load(sized("other", 4)[0])
    client.unload("slow")
    client.load(sized("other", 9)[0])


def test_memory_that_clients_still_hold_counts(daemon, client, sized):
    client.load(sized("old", 6)[0], name="m")
    path, _ = sized("new", 6)
    with holder(daemon, "m"):
        client.unload("m", force=True)
        assert used(daemon) == 6 * MiB
        with pytest.raises(streamer.BudgetError):
            client.load(path)
    wait_until(lambda: used(daemon) == 0)
    client.load(path)


def test_the_budget_counts_weights_after_casts_and_filters(client, tmp_path):
    entry = {"dtype": "F32", "shape": [4 * MiB], "data_offsets": [0, 16 * MiB]}
    path = tmp_path / "wide.safetensors"
    path.write_bytes(raw_file({"w": entry}, bytes(16 * MiB)))
    with pytest.raises(streamer.BudgetError):
        client.load(path)
    assert client.load(path, dtype=torch.float16).bytes == 8 * MiB
    assert client.load(write_sparse(path, [1 << 40, 8]), include=["t1"]).bytes == 8


def test_too_many_loads_are_429(daemon, client, sized, origin):
    origin.hold_tensors()
    urls = [f"{origin.url}/{sized(name, 1)[0].name}" for name in "abcdefg"]
    begun = [client.load(url, wait=False) for url in urls[:6]]
    status, body = daemon.call("POST", "/load", {"source": urls[6]})
    assert (status, body["code"]) == (429, "busy")
    origin.gate.set()
    wait_until(lambda: all(client.status(model.id).state == "ready" for model in begun))
    client.load(urls[6])


def test_eight_clients_with_tensors_above_the_staging_size_stay_in_the_budget(start, tmp_path):
    daemon, client = start("--host-memory", "160MiB")
    entry = {"dtype": "F32", "shape": [20 * MiB], "data_offsets": [0, 80 * MiB]}
    paths = [tmp_path / f"{n}.safetensors" for n in range(8)]
    for path in paths:
        with path.open("wb") as file:
            file.truncate(file.write(raw_file({"w": entry})) + 80 * MiB)
    slow = streamer.stream(paths[0], dtype="bfloat16", via=client)
    _, kept = next(slow)
    before = psutil.Process(daemon.process.pid).memory_info().rss

    def load(path):
        try:
            return client.load(path, dtype="bfloat16").bytes
        except streamer.BudgetError:
            return 0
        finally:
            assert used(daemon) <= 160 * MiB

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(load, paths)) >= 160 * MiB
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    # Three models fit beside the one that is held. Each stages through at most 32 MiB.
    assert peak - before < 3 * (40 + 32) * MiB + 32 * MiB
    assert not kept.any()
    slow.close()


def test_a_budget_beyond_the_machine_is_still_held_to_the_machine(start, tmp_path):
    _, client = start("--host-memory", "100TiB")
    with pytest.raises(streamer.BudgetError, match="can give only"):
        client.load(write_sparse(tmp_path / "vast.safetensors", [1 << 43]))


def test_the_default_budget_is_the_cgroups_limit_less_the_process(monkeypatch):
    process = budget.resident_memory()
    limit = process.now + 500 * MiB
    monkeypatch.setattr(budget, "resident_memory", lambda: process)
    groups = [CgroupMemory(1 << 60, 0), CgroupMemory(limit, 0)]
    monkeypatch.setattr(budget, "cgroups", lambda: groups)
    assert budget.default_host_budget(100 * MiB) == 400 * MiB
    assert budget.default_host_budget(600 * MiB) == 0


# A daemon whose free memory is the number in a file, less what its segments take.
_CRAMPED = """
import os, pathlib, sys
from streamer.devices import HOST
from streamer_app.server import services
from streamer_app.cli import main
free = pathlib.Path(sys.argv.pop(1))
def available():
    fds = [fd for fd in pathlib.Path("/proc/self/fd").iterdir() if fd.is_file()]
    taken = sum(fd.stat().st_blocks * 512 for fd in fds if "memfd" in os.readlink(fd))
    return services._staging_and_headroom(0)[1] + int(free.read_text()) - taken
HOST.available = available
main()
"""


def test_headers_and_keys_need_room_too(start, sized, tmp_path):
    (free := tmp_path / "free").write_text(str(30 * MiB))
    _, client = start(program=[sys.executable, "-c", _CRAMPED, free])
    many = {f"layers.{n}.{'w' * 40}": torch.zeros(1) for n in range(5000)}
    paths = [tmp_path / f"many.{suffix}" for suffix in ("safetensors", "pt", "tensors")]
    for path in paths:
        streamer.save(many, path)
    streamer.save({"w": torch.zeros(1)}, tmp_path / "secret.tensors", key="words")
    client.load(sized("m", 29)[0], name="m", pin=True)
    client.load(sized("none", 0)[0])
    for path in paths:
        with pytest.raises(streamer.BudgetError, match=rf"besides its weights, .*{path.name}"):
            # With one tensor, the plan needs nothing, so it is the header that is refused.
            client.load(path, include="layers.0.*")
    with pytest.raises(streamer.BudgetError, match="besides its weights"):
        client.load([tmp_path / f"absent-{n}" for n in range(1000)])  # Before any is opened.
    client.load(tmp_path / "m.safetensors", name="m", pin=False)
    with pytest.raises(streamer.BudgetError, match="besides its weights"):
        client.load(tmp_path / "secret.tensors", key="words")
    for path in paths * 2:  # A reservation that leaked would leave no room for the next.
        client.load(path, name="many")
    assert "m" not in names(client)
    assert_identical(client.attach("many"), many)
