"""`alias`, `history`, `rollback` and `watch`."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import aclosing, closing

import pytest
from typer.testing import CliRunner

import streamer
from streamer.errors import ConflictError, OptionError, UnknownModelError
from streamer_app.cli import cli
from tests.rigs.daemons import (
    MiB,
    config_of,
    files_of,
    kill,
    names,
    used,
    weights_of,
    write_lookalike,
    write_model,
)
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical


@pytest.fixture
def models(tmp_path):
    """Three folders, as `(path, tensors)`."""
    return [(tmp_path / f"v{n}", write_model(tmp_path / f"v{n}", n)) for n in range(3)]


def promote(client, source, name="prod"):
    """Move a name by `alias`, and leave the weights no other name."""
    client.load(source, name="staged")
    status = client.alias(name, "staged")
    client.unload("staged")
    return status


def test_a_rollback_after_alias_needs_no_origin(daemon, client, models):
    (old_path, old), (new_path, new), _ = models
    first = client.load(old_path, name="team/prod", pin=True)
    attached = client.attach("team/prod")
    moved = promote(client, new_path, "team/prod")
    shutil.rmtree(old_path)
    assert (moved.name, moved.previous, moved.pinned) == ("team/prod", first.id, True)
    assert (names(client), files_of(client, "team/prod")) == (["team/prod"], config_of(1))
    assert_identical(weights_of(daemon, "team/prod"), new)
    assert_identical(attached, old)
    del attached

    assert client.rollback("team/prod").id == first.id
    assert_identical(weights_of(daemon, "team/prod"), old)
    assert files_of(client, "team/prod") == config_of(0)
    assert [(it.id, it.cause, it.resident) for it in client.history("team/prod")] == [
        (first.id, "load", True),
        (moved.id, "alias", True),
        (first.id, "rollback", True),
    ]
    with pytest.raises(ConflictError, match="no earlier"):
        client.rollback("team/prod")
    client.alias("team/prod", moved.id)
    assert files_of(client, "team/prod") == config_of(1)
    client.unload("team/prod", force=True)
    wait_until(lambda: used(daemon) == 0)
    with pytest.raises(UnknownModelError):
        client.history("team/prod")


def test_two_versions_stay_and_a_plain_load_frees_both(daemon, client, models, sized):
    ids = [promote(client, path).id for path, _ in models]
    assert [it.resident for it in client.history("prod")] == [False, True, True]
    assert used(daemon) // MiB == 2
    assert [client.rollback("prod").id for _ in range(2)] == [ids[1], ids[0]]
    assert_identical(weights_of(daemon, "prod"), models[0][1])
    assert files_of(client, "prod") == config_of(0)
    assert client.load(sized("plain", 3)[0], name="prod").previous is None
    wait_until(lambda: used(daemon) == 3 * MiB)


def test_a_rollback_loads_the_same_options_or_fails(daemon, client, models, checkpoint):
    cast = client.load(checkpoint, name="prod", dtype="float16", exclude=["*.bias"])
    client.load(models[0][0], name="prod")
    assert client.rollback("prod").id == cast.id
    wait_until(lambda: used(daemon) == cast.bytes)

    for path, _ in models:
        last = client.load(path, name="prod")
    write_model(models[1][0], 99)
    with pytest.raises(ConflictError, match="no longer gives"):
        client.rollback("prod")
    shutil.rmtree(models[1][0])
    with pytest.raises(streamer.SourceError):
        client.rollback("prod")
    assert [it.id for it in client.models()] == [last.id]


def test_a_rollback_gives_no_other_files(client, models):
    first = client.load(models[0][0], name="prod")
    client.load(models[1][0], name="prod")
    (models[0][0] / "config.json").write_text("{}")
    with pytest.warns(streamer.StreamerWarning, match="changed at the source"):
        assert client.rollback("prod").id == first.id
    assert files_of(client, "prod") is None


@pytest.mark.parametrize("changed", [False, True])
def test_a_rollback_checks_the_bytes_behind_a_weak_version(daemon, client, origin, models, changed):
    origin.meddle = lambda answer: answer.headers.update(ETag='"5f3a1b2c-400000"')
    path = origin.root / "weak.safetensors"
    old = write_lookalike(path, 1)
    first = client.load(f"{origin.url}/{path.name}", name="prod")
    client.load(models[0][0], name="prod")
    client.unload(client.load(models[1][0]).id)  # An unload waits for the digest.
    if changed:
        write_lookalike(path, 2)
        with pytest.raises(ConflictError, match="no longer gives"):
            client.rollback("prod")
        assert client.load(first.source, name="lookalike").id == first.id
        with pytest.raises(ConflictError, match="no longer gives"):
            client.rollback("prod")
    else:
        client.rollback("prod")
    assert_identical(weights_of(daemon, "prod"), models[0][1] if changed else old)


def test_bad_moves_are_refused(client, models):
    one, other = (client.load(path) for path, _ in models[:2])
    for call in (client.history, client.rollback, lambda name: next(client.watch(name))):
        with pytest.raises(UnknownModelError):
            call("nothing")
    with pytest.raises(UnknownModelError):
        client.alias("prod", "nothing")
    for name in (other.id, "a//b", "", 7):
        with pytest.raises(OptionError):
            client.alias(name, one.id)
    with pytest.raises(OptionError, match="use alias"):
        client.load(f"streamer://{one.id}", name="copy")
    assert names(client) == sorted([one.id, other.id])


def test_watch_sees_every_move_and_nothing_else(client, models):
    ids = [client.load(path, name=path.name).id for path, _ in models]
    client.alias("prod", "v0")
    with closing(client.watch("prod")) as moves:
        assert next(moves).id == ids[0]
        for target in ("v1", "v1", "v2"):
            client.alias("prod", target)
        client.load(models[2][0], name="prod")
        client.rollback("prod")
        client.unload("prod")
        client.load(models[0][0], name="prod")
        assert [next(moves).id for _ in range(4)] == [ids[1], ids[2], ids[1], ids[0]]


async def test_the_async_client(daemon, models):
    client = streamer.AsyncClient(daemon.url)
    old = await client.load(models[0][0], name="prod")
    new = await client.load(models[1][0])
    async with aclosing(client.watch("prod")) as moves:
        assert (await anext(moves)).id == old.id
        assert (await client.alias("prod", new.id)).id == (await anext(moves)).id == new.id
        assert (await client.rollback("prod")).id == (await anext(moves)).id == old.id
    assert [it.cause for it in await client.history("prod")] == ["load", "alias", "rollback"]


def test_the_commands(daemon, client, models):
    def run(*arguments):
        result = CliRunner().invoke(cli, [*arguments, "--url", daemon.url], catch_exceptions=False)
        return result.stdout

    old, new = client.load(models[0][0], name="prod"), client.load(models[1][0], name="canary")
    command = [sys.executable, "-m", "streamer_app", "watch", "prod", "--url", daemon.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert old.id in watch.stdout.readline()
            assert new.id in run("alias", "prod", "canary")
            assert new.id in watch.stdout.readline()
        finally:
            watch.kill()
    assert f"prod: keeps {old.id}" in run("ls")
    assert json.loads(run("rollback", "prod", "--json"))["id"] == old.id
    assert [it["id"] for it in json.loads(run("history", "prod", "--json"))][1:] == [new.id, old.id]
    assert "rollback" in run("history", "prod").splitlines()[3]


def test_a_restart_keeps_files_history_and_previous_versions(start, origin, models, tmp_path):
    state = tmp_path / "state"
    flags = ("--state-dir", state, "--host-memory", "4.5MiB")
    daemon, client = start(*flags)
    client.load(models[2][0], name="idle")
    streamer.save(models[0][1], tmp_path / "locked.tensors", key=b"hunter2-" * 4)
    client.load(tmp_path / "locked.tensors", name="prod", key=b"hunter2-" * 4)
    signed = f"{origin.url}/v0/?X-Amz-Signature=hunter2".replace("//", "//user:hunter2@", 1)
    client.load(signed, name="prod")
    promote(client, models[1][0])
    history, memory = client.history("prod"), used(daemon)
    kill(daemon)
    for path in state.iterdir():
        assert b"hunter2" not in path.read_bytes() and b"aHVudGVyMi" not in path.read_bytes()
    shutil.rmtree(models[0][0])

    daemon, client = start(*flags)
    assert (client.history("prod"), used(daemon)) == (history, memory)
    assert (names(client), files_of(client, "prod")) == (["idle", "prod"], config_of(1))
    client.rollback("prod")
    assert_identical(weights_of(daemon, "prod"), models[0][1])
    assert files_of(client, "prod") == config_of(0)
    with pytest.raises(streamer.StreamerError, match="key"):
        client.rollback("prod")

    # The previous version goes before a model that has been idle for longer.
    write_model(tmp_path / "large", 5, 2)
    client.load(tmp_path / "large", name="large")
    assert (names(client), client.status("prod").previous) == (["idle", "large", "prod"], None)
    for name in names(client):
        client.unload(name)
    assert sorted(os.listdir(state)) == ["lock", "models.json"]
