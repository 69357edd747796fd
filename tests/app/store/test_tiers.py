"""The GPU tier, on stand-ins for GPUs. tests/gpu/test_sharing.py has the real ones."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamer
from streamer.devices import HOST
from streamer_app.loading.planning import _sharing_failure, place
from tests.rigs import fake_gpus
from tests.rigs.daemons import MiB, emptied, used
from tests.rigs.processes import ROOT, start_daemon, wait_until
from tests.rigs.tensors import assert_identical, cast


@pytest.fixture(scope="module")
def gpu_daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    with start_daemon(
        folder,
        *("--gpu-memory", "6MiB", "--host-memory", "6MiB", "--state-dir", folder / "state"),
        program=[sys.executable, "-m", "tests.rigs.fake_gpus"],
        env={"TEST_GPUS": "a b unshareable spare"},
        cwd=ROOT,
    ) as running:
        yield running


@pytest.fixture
def daemon(gpu_daemon):
    emptied(gpu_daemon)
    return gpu_daemon


@pytest.fixture(autouse=True)
def contexts(monkeypatch):
    """This process sees the GPUs in another order, and one that the daemon lacks."""
    made = set()
    fake_gpus.install(monkeypatch, ["b", "a", "ours"], made.add)
    return made


def tiers(client):
    return {model.name: model.tier for model in client.models()}


def test_gpus_are_matched_by_uuid(daemon, client, checkpoint, tensors, contexts):
    model = client.load(checkpoint, name="m", dtype="bfloat16")
    assert (model.device, model.tier, model.stats.path) == ("cuda:0", "gpu", "pinned")
    got = client.attach("m")
    assert_identical(got, cast(tensors, torch.bfloat16))
    assert (contexts, client.status("m").clients) == ({"a"}, 1)
    assert_identical(client.attach("m", device="cpu"), got)
    assert (used(daemon, "gpu"), used(daemon)) == (model.bytes, 0)
    assert "context on a" in daemon.log.read_text()
    assert "context on spare" not in daemon.log.read_text()


def test_via_asks_for_this_processs_gpu_or_else_the_host(client, checkpoint, tensors):
    for ours, theirs in [("cuda:0", ("cuda:1", "gpu")), ("cuda:2", ("cpu", "host"))]:
        assert_identical(streamer.load(checkpoint, device=ours, via=client), tensors)
        assert (client.models()[-1].device, client.models()[-1].tier) == theirs


def test_a_gpu_that_the_client_cannot_see_is_an_error(client, checkpoint, monkeypatch):
    client.load(checkpoint, name="m")
    fake_gpus.install(monkeypatch, ["ours"], lambda _: None)
    with pytest.raises(streamer.StreamerError, match="cannot see"):
        client.attach("m")


def test_a_host_model_is_copied_to_the_clients_gpu(client, checkpoint, tensors, contexts):
    client.load(checkpoint, name="m", device="cpu")
    got = client.attach("m", device="cuda:2")
    assert_identical(got, tensors)
    assert contexts == {"ours"}
    wait_until(lambda: client.status("m").clients == 0)


def test_models_move_from_the_gpu_to_the_host_and_then_out(daemon, client, sized, contexts):
    made = {name: sized(name, 3) for name in "abcde"}
    ids = {name: client.load(made[name][0], name=name).id for name in "abc"}
    assert tiers(client) == {"a": "host", "b": "gpu", "c": "gpu"}
    assert client.status("a").device == "cuda:0"
    assert_identical(client.attach("a", id=ids["a"]), made["a"][1])
    assert contexts == {"a"}
    contexts.clear()
    client.attach("a", device="cuda")
    assert contexts == {"b"}  # This process's current GPU.
    wait_until(lambda: client.status("a").clients == 0)
    client.load(made["d"][0], name="d")
    client.load(made["e"][0], name="e")
    assert tiers(client) == {"a": "host", "c": "host", "d": "gpu", "e": "gpu"}
    assert used(daemon, "gpu") == used(daemon) == 6 * MiB
    assert_identical(client.attach("c"), made["c"][1])


def test_a_move_holds_up_no_load_that_fits_beside_it(start, sized, tmp_path):
    gate = tmp_path / "gate"
    _, client = start(
        *("--gpu-memory", "12MiB"),
        program=[sys.executable, "-m", "tests.rigs.fake_gpus"],
        env={"TEST_GPUS": "a b", "TEST_MOVE_GATE": str(gate)},
        cwd=ROOT,
    )
    client.load(sized("old", 8)[0], name="old")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.load, sized("new", 6)[0], name="new")
        wait_until(gate.exists)
        for name, device in {"host": "cpu", "other": "cuda:1", "same": "cuda:0"}.items():
            client.load(sized(name, 2)[0], name=name, device=device)
        assert not waiting.done()
        gate.unlink()
        waiting.result()
    on_gpus = dict.fromkeys(["new", "other", "same"], "gpu")
    assert tiers(client) == {"old": "host", "host": "host"} | on_gpus


def test_with_no_room_on_the_host_a_model_goes_straight_out(client, sized):
    client.load(sized("host", 6)[0], name="host", device="cpu", pin=True)
    for name in "ab":
        client.load(sized(name, 4)[0], name=name)
    assert tiers(client) == {"host": "host", "b": "gpu"}


def test_each_gpu_has_its_budget_and_keeps_what_is_in_use(client, sized):
    client.load(sized("pinned", 3)[0], name="pinned", pin=True)
    client.load(sized("attached", 3)[0], name="attached")
    held = client.attach("attached")
    with pytest.raises(streamer.BudgetError, match=r"cuda:0.*--gpu-memory"):
        client.load(sized("new", 1)[0])
    client.load(sized("other", 6)[0], name="other", device="cuda:1")
    assert set(tiers(client).values()) == {"gpu"}
    del held


def test_a_gpu_is_not_relied_on_until_sharing_is_proved(client, checkpoint, monkeypatch):
    with pytest.raises(streamer.StreamerError, match="failed its sharing test"):
        client.load(checkpoint, device="cuda:2")
    fake_gpus.install(monkeypatch, ["unshareable"], lambda _: None)
    try:
        placement = place("auto")
    finally:
        _sharing_failure.cache_clear()
    assert (placement.device, placement.holder) == ("cuda:0", HOST)
