"""A model has one row for each name, and the log says where each name went."""

import pytest

import streamer
from streamer.errors import ConflictError
from tests.rigs.daemons import events, names
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical


def test_a_named_model_gets_no_second_row_and_keeps_its_pinned_name(client, checkpoint, tensors):
    model = client.load(checkpoint, name="prod", pin=True)
    assert_identical(streamer.load(checkpoint, via=client), tensors)
    unnamed = client.load(checkpoint, pin=False)
    assert (unnamed.name, unnamed.state) == (model.id, "ready")
    wait_until(lambda: client.status("prod").clients == 0)
    with pytest.raises(ConflictError, match="pinned as 'prod'"):
        client.unload(unnamed.name)
    assert [(it.name, it.pinned) for it in client.models()] == [("prod", True)]
    client.unload("prod")
    assert names(client) == []


def test_a_model_that_was_loaded_without_a_name_outlasts_a_later_one(client, checkpoint):
    model = client.load(checkpoint)
    client.load(checkpoint, name="later")
    assert names(client) == ["later"]
    client.unload("later")
    assert names(client) == [model.id]


def test_a_pin_on_an_id_has_a_row(client, checkpoint):
    model = client.load(checkpoint, name="prod")
    client.load(checkpoint, pin=True)
    assert {it.name: it.pinned for it in client.models()} == {"prod": False, model.id: True}


@pytest.mark.parametrize("unloaded", [False, True])
def test_an_unnamed_request_that_joins_a_named_load(client, origin, checkpoint, tensors, unloaded):
    origin.hold_tensors()
    url = f"{origin.url}/{checkpoint.name}"
    client.load(url, name="m", wait=False)
    model = client.load(url, wait=False)
    assert names(client) == ["m"]
    if unloaded:
        client.unload("m")
    origin.gate.set()
    assert_identical(client.attach(model.id), tensors)
    assert names(client) == [model.id if unloaded else "m"]


def test_every_move_of_a_name_is_logged(start, sized, tmp_path):
    def story(daemon):
        lines = events(daemon, "loaded", "name_moved", "replaced", "unloaded")
        return [(it["event"], it["name"], it.get("old_id"), it["id"]) for it in lines]

    def restart():
        daemon, client = start("--state-dir", tmp_path / "state", f"--preload=prod={first}")
        wait_until(lambda: daemon.call("GET", "/readyz")[0] == 200)
        return daemon, client

    first, second = sized("first", 1)[0], sized("second", 1)[0]
    daemon, client = restart()
    old, new = client.status("prod").id, client.load(second, name="canary").id
    client.load(second, name="prod")
    client.unload("canary")
    assert story(daemon) == [
        ("loaded", "prod", None, old),
        ("loaded", "canary", None, new),
        ("name_moved", "prod", old, new),
        ("replaced", "prod", None, old),
        ("name_moved", "canary", new, None),
    ]
    daemon.process.terminate()
    daemon.process.wait()

    daemon, client = restart()
    assert {it.name: it.id for it in client.models()} == {"prod": old, new: new}
    client.unload("prod")
    assert story(daemon) == [
        ("name_moved", "prod", new, None),
        ("loaded", "prod", None, old),
        ("unloaded", "prod", None, old),
    ]
