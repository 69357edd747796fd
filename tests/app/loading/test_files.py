"""A name holds its folder's small files, and the weights never depend on them."""

import shutil

import pytest

import streamer
from streamer.runtime.bridge import run_blocking
from tests.rigs.daemons import MiB, config_of, files_of, names, used, weights_of, write_model
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("error::streamer.StreamerWarning")


def test_files_belong_to_the_name_and_each_load_reads_them(daemon, client, tmp_path):
    folder = tmp_path / "m"
    write_model(folder, 1, **{"modeling.py": b"raise SystemExit"})
    first = client.load(folder, name="a/b")
    (folder / "config.json").write_bytes(config_of(2)["config.json"])
    assert client.load(folder, name="other", code=True).id == first.id
    streamer.load(folder, via=client)
    assert files_of(client, "a/b") == config_of(1)
    assert files_of(client, "other") == config_of(2) | {"modeling.py": b"raise SystemExit"}

    client.load(folder, name="a/b")
    shutil.rmtree(folder)
    assert files_of(client, "a/b") == files_of(client, first.id) == config_of(2)
    assert run_blocking(client._async._files("a/b"))[0] == first.id
    assert first.bytes == MiB < used(daemon)
    client.unload(first.id, force=True)
    wait_until(lambda: used(daemon) == 0)


def test_bare_weights_have_no_files_and_no_warning(daemon, client, tmp_path):
    write_model(tmp_path / "m", 1)
    client.load(tmp_path / "m", name="m")
    (tmp_path / "m/config.json").unlink()
    client.load(tmp_path / "m", name="m")
    assert (files_of(client, "m"), used(daemon)) == (None, MiB)


def test_denied_files_leave_the_weights_and_earlier_files(daemon, client, origin):
    tensors, url = write_model(origin.root / "m", 1), f"{origin.url}/m/"
    client.load(url, name="earlier")
    origin.meddle = lambda answer: answer.path.endswith("/config.json") and answer.refuse(403)
    with pytest.warns(streamer.StreamerWarning, match="but not its config.*denied"):
        client.load(url, name="m")
    with pytest.warns(streamer.StreamerWarning, match="keeps its earlier"):
        client.load(url, name="earlier")
    assert_identical(weights_of(daemon, "m"), tensors)
    assert (files_of(client, "m"), files_of(client, "earlier")) == (None, config_of(1))


def test_neither_weights_nor_files_wait_for_the_other(client, origin):
    tensors, url = write_model(origin.root / "m", 1), f"{origin.url}/m/"
    origin.meddle = lambda it: it.path.endswith("/tokenizer.json") and origin.gate.wait(60)
    client.load(url, name="m", wait=False)
    assert_identical(client.attach("m"), tensors)
    origin.gate.set()
    assert files_of(client, "m") == config_of(1)

    write_model(origin.root / "n", 2)
    origin.gate.clear()
    origin.hold_tensors()
    client.load(f"{origin.url}/n/", name="n", wait=False)
    assert files_of(client, "n") == config_of(2)
    assert client.status("n").state == "loading"


def test_a_refresh_gives_every_name_that_it_moves_the_new_files(client, tmp_path):
    write_model(tmp_path / "m", 1)
    client.load(tmp_path / "m", name="bystander")
    (tmp_path / "m/config.json").write_bytes(config_of(2)["config.json"])
    fresh = client.load(tmp_path / "m", name="m", refresh=True)
    assert client.status("bystander").id == fresh.id
    assert files_of(client, "bystander") == config_of(2)


def test_files_count_against_the_budget_and_give_way_to_weights(start, sized, tmp_path):
    daemon, client = start("--host-memory", "4MiB")
    tokenizer = {"tokenizer.json": b" " * MiB}
    tensors = write_model(tmp_path / "large", 1, 3, **tokenizer)
    with pytest.warns(streamer.StreamerWarning, match="no room"):
        client.load(tmp_path / "large", name="m")
    assert_identical(weights_of(daemon, "m"), tensors)
    assert (files_of(client, "m"), used(daemon)) == (None, 3 * MiB)

    # These fit only once the weights that they replace are gone.
    write_model(tmp_path / "small", 2, 1, **tokenizer)
    client.load(tmp_path / "small", name="m", pin=True)
    assert files_of(client, "m") == config_of(2) | tokenizer
    assert 2 * MiB < used(daemon) < 3 * MiB

    with pytest.raises(streamer.BudgetError):
        client.load(sized("too large", 4)[0])
    assert files_of(client, "m")
    client.load(sized("exact", 3)[0], name="exact")
    assert (names(client), files_of(client, "m"), used(daemon)) == (["exact", "m"], None, 4 * MiB)
    assert "has lost its config" in client.status("m").warnings[0]
