"""`refresh`, on an origin whose version hides a change."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import streamer
from streamer.protocol.client import _load_body
from tests.rigs.daemons import names, write_lookalike
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical


@pytest.fixture
def source(origin, tmp_path):
    """`fault` meddles with the origin's answers, and `change` gives the file other bytes."""
    path = tmp_path / "m.safetensors"
    source = SimpleNamespace(
        url=f"{origin.url}/{path.name}",
        old=write_lookalike(path, 0),
        change=lambda seed=1: write_lookalike(path, seed),
        fault=lambda answer: None,
    )
    origin.meddle = lambda answer: (answer.headers.update(ETag='"1-2"'), source.fault(answer))
    return source


def test_names_and_plain_requests_get_the_new_bytes(client, source):
    stale = client.load(source.url, name="prod", pin=True)
    client.load(source.url, name="other")
    held = client.attach("prod")
    for seed in (1, 2):
        new = source.change(seed)
        assert client.load(source.url).id == stale.id
        assert_identical(
            streamer.load(source.url, via=client, config=streamer.Config(refresh=True)), new
        )
        assert {it.name: it.pinned for it in client.models()} == {"prod": True, "other": False}
        for got in (
            client.attach("prod"),
            client.attach("other"),
            streamer.load(source.url, via=client),
        ):
            assert_identical(got, new)
        with pytest.raises(streamer.errors.UnknownModelError):
            client.attach(stale.id)
        stale = client.status("prod")
    assert_identical(held, source.old)


def test_a_model_with_other_options_is_not_joined_either(client, source):
    client.load(source.url, name="part", include=["t00"])
    new = source.change()
    with pytest.warns(streamer.StreamerWarning, match="leaves 'part'"):
        client.load(source.url, name="whole", refresh=True)
    for got in (streamer.load(source.url, via=client, include=["t00"]), client.attach("part")):
        assert_identical(got, {"t00": new["t00"]})


def test_a_pin_on_the_id_passes_to_the_new_id(client, source):
    client.load(source.url, pin=True)
    fresh = client.load(source.url, refresh=True)
    assert [(it.name, it.pinned) for it in client.models()] == [(fresh.id, True)]


def test_a_refresh_that_fails_changes_nothing(client, source):
    model = client.load(source.url, name="m")
    source.fault = lambda answer: answer.start and answer.refuse(403)
    with pytest.raises(streamer.SourceError):
        client.load(source.url, name="m", refresh=True)
    assert client.load(source.url).id == client.status("m").id == model.id


@pytest.mark.parametrize("stage", ["headers", "tensors"])
def test_a_load_that_a_refresh_overtakes_gets_the_new_bytes(client, origin, source, stage):
    held = []

    def hold(answer):
        if answer.request.path.endswith("slow") and (answer.start or stage == "headers"):
            held.append(answer)
            origin.gate.wait(60)

    source.fault = hold
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(client.load, f"{source.url}?X-Amz-Signature=slow", name="slow")
        wait_until(lambda: held)
        new = source.change()
        fresh = client.load(source.url, name="fresh", refresh=True)
        origin.gate.set()
        assert slow.result().id == fresh.id
    assert names(client) == ["fresh", "slow"]
    assert_identical(client.attach("slow"), new)


def test_a_restart_remembers_it(start, source, tmp_path):
    daemon, client = start("--state-dir", tmp_path / "state")
    client.load(source.url, include=["t00"])
    new = source.change()
    fresh = client.load(source.url, refresh=True)
    daemon.process.kill()
    daemon.process.wait()
    _, client = start("--state-dir", tmp_path / "state")
    assert client.load(source.url).id == fresh.id
    assert_identical(streamer.load(source.url, via=client, include=["t00"]), {"t00": new["t00"]})


def test_the_field_is_sent_only_when_it_is_true():
    assert _load_body("/m", {"refresh": False}) == {"source": "/m"}
