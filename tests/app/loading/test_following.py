"""A daemon that follows a channel, or that is published into.

`STREAMER_TESTS_FULL=1` runs 200 versions and 50 kills.
"""

import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest
import torch

import streamer
from streamer.errors import ConflictError, OptionError, UnauthorizedError, UnknownModelError
from streamer.formats.channel.head import HEAD
from tests.channels.rig import restore
from tests.rigs.daemons import (
    MiB,
    config_of,
    events,
    files_of,
    kill,
    metric,
    names,
    used,
    weights_of,
    write_model,
)
from tests.rigs.processes import free_port, wait_until
from tests.rigs.tensors import assert_identical, cast

FULL = bool(os.environ.get("STREAMER_TESTS_FULL"))
BEHIND, FAILING = (
    f'streamer_follow_{it}{{name="policy"}}' for it in ("versions_behind", "failing")
)
_BASE = torch.randn(MiB // 2, generator=torch.Generator().manual_seed(0)).bfloat16()


def step(version):
    """The 2 MiB of weights of a version. Under 1% of them differ from the one before."""
    tensors = {"a": _BASE.clone(), "b": -_BASE, "count": torch.tensor([version])[:0]}
    tensors["a"][version % 499 :: 499] = version
    tensors["b"][version] = 0
    return tensors


def publish(publisher, *versions):
    assert [publisher.publish(step(it)) for it in versions] == list(versions)


def reaches(daemon, version, name="policy"):
    wait_until(lambda: streamer.Client(daemon.url).status(name).version == version)
    assert_identical(weights_of(daemon, name), step(version))


def polled(origin, times=2):
    """Wait until the daemon has asked for the newest version, and acted on the answer."""
    origin.answers.clear()
    wait_until(lambda: sum("?t=" in it.request.path for it in origin.answers) >= times)


@pytest.fixture
def channel(origin):
    """A folder that `origin` serves, with version 1, as `(publisher, URL)`."""
    write_model(origin.root / "base", 0)
    with streamer.Publisher(origin.root / "channel", files=origin.root / "base") as publisher:
        publish(publisher, 1)
        yield publisher, f"{origin.url}/channel"


def test_a_name_follows_by_deltas_and_holds_two_versions(daemon, client, origin, channel):
    publisher, url = channel
    with ThreadPoolExecutor() as ranks:
        loads = [ranks.submit(client.load, url, name="policy", follow=True) for _ in range(3)]
    assert [(it.result().version, it.result().following.behind) for it in loads] == [(1, 0)] * 3
    attached = client.attach("policy")
    origin.answers.clear()
    with closing(client.watch("policy")) as moves:
        assert next(moves).version == 1
        for version in (2, 3, 4):
            publish(publisher, version)
            assert next(moves).version == version
            reaches(daemon, version)
    assert origin.served < MiB // 4
    assert files_of(client, "policy") == config_of(0)
    assert_identical(attached, step(1))
    del attached
    wait_until(lambda: used(daemon) // MiB == 4)
    assert [(it.version, it.resident) for it in client.history("policy")][1:] == [
        (2, False),
        (3, True),
        (4, True),
    ]
    assert client.load(url, name="old", version=2).following is None
    reaches(daemon, 2, "old")


def test_a_rollback_holds_until_the_next_version(daemon, client, origin, channel):
    publisher, url = channel
    client.load(url, name="policy", follow=True)
    for version in (2, 3):
        publish(publisher, version)
        reaches(daemon, version)
    assert [client.rollback("policy").version for _ in range(2)] == [2, 1]
    polled(origin)
    reaches(daemon, 1)
    assert client.status("policy").following.rolled_back and metric(daemon, BEHIND) == 2
    publish(publisher, 4)
    reaches(daemon, 4)
    assert client.rollback("policy").version == 1
    assert client.load(url, name="policy", follow=True).version == 4


def test_a_version_that_another_name_loaded_is_taken_once(client, origin, channel):
    _, url = channel
    other = client.load(f"{url}/", name="other", device="cpu")
    assert client.load(url, name="policy", follow=True).id == other.id
    polled(origin)
    assert all("?t=" in it.request.path for it in origin.answers)
    assert client.status("policy").following.behind == 0


def test_what_ends_the_following(daemon, client, origin, channel, checkpoint):
    publisher, url = channel
    other = client.load(checkpoint)
    for name in ("aliased", "loaded", "unloaded", "policy"):
        client.load(url, name=name, follow=True)
    client.alias("aliased", other.id)
    client.load(url, name="loaded", version=1)
    client.unload("unloaded")
    with pytest.raises(streamer.SourceError):
        client.load(origin.root / "nothing", name="policy")
    with pytest.raises(OptionError, match="no channel"):
        client.load(origin.root / "base", name="policy", follow=True)
    for fields in ({}, {"name": "policy", "version": 1}):
        with pytest.raises(OptionError, match="one channel and a name"):
            client.load(url, follow=True, **fields)
    assert list(daemon.call("GET", "/activity")[1]["following"]) == ["policy"]
    publish(publisher, 2)
    reaches(daemon, 2)
    versions = {it.name: it.version for it in client.models()}
    assert versions == {"aliased": None, "loaded": 1, "policy": 2}


@pytest.mark.parametrize("fault", ["damaged delta", "dead store"])
def test_a_fault_leaves_the_last_good_version(daemon, client, origin, channel, fault):
    publisher, url = channel
    client.load(url, name="policy", follow=True)
    before, logged = set(origin.root.rglob("*")), len(events(daemon, "follow_failed"))

    def meddle(answer):
        file = origin.root / answer.path.lstrip("/")
        if fault == "dead store":
            answer.refuse(503)
        elif file not in before and "delta" in file.name and answer.body:
            answer.body = answer.body[:-9] + bytes(9)

    origin.meddle = meddle
    publish(publisher, 2)
    following = wait_until(lambda: (it := client.status("policy").following).error and it)
    reaches(daemon, 1)
    assert following.behind == metric(daemon, BEHIND) == (fault == "damaged delta")
    assert metric(daemon, FAILING) == 1 and len(events(daemon, "follow_failed")) > logged
    origin.meddle = lambda answer: None
    reaches(daemon, 2)
    wait_until(lambda: metric(daemon, FAILING) == metric(daemon, BEHIND) == 0)


def test_a_delta_of_another_base_is_not_applied(daemon, client, origin, channel):
    publisher, url = channel
    client.load(url, name="policy", follow=True)
    with streamer.Publisher(origin.root / "other") as other:
        other.publish(step(7))
        other.publish(step(8))
    before = set(origin.root.rglob("*"))

    def swap(answer):
        file = origin.root / answer.path.lstrip("/")
        if file not in before and file.parent.name.startswith("v000002"):
            [twin] = (origin.root / "other").glob(f"v000002-*/{file.name}")
            vars(answer).update(vars(answer.request.answer(str(twin.relative_to(origin.root)))))

    origin.meddle = swap
    publish(publisher, 2)
    assert wait_until(lambda: client.status("policy").following.error).code == "integrity"
    reaches(daemon, 1)


def test_an_empty_channel_and_one_that_is_made_again(daemon, client, tmp_path):
    folder = tmp_path / "channel"
    with pytest.warns(streamer.StreamerWarning, match="no version yet"):
        waiting = client.load(folder, name="policy", follow=True, progress=lambda _: None)
    assert (waiting.id, waiting.state, client.status("policy").id) == ("", "loading", "")
    with ThreadPoolExecutor() as pool:
        attached = pool.submit(client.attach, "policy")
        with streamer.Publisher(folder) as publisher:
            publish(publisher, 1)
            assert_identical(attached.result(), step(1))
            publish(publisher, 2)
    reaches(daemon, 2)
    shutil.rmtree(folder)
    with streamer.Publisher(folder) as publisher:
        publisher.publish(step(9))
    wait_until(lambda: client.status("policy").version == 1)
    assert_identical(weights_of(daemon, "policy"), step(9))


def test_a_copy_of_a_channel_that_went_its_own_way(daemon, client, tmp_path):
    folder = tmp_path / "channel"
    with streamer.Publisher(folder) as publisher:
        publish(publisher, 1)
        head = (folder / HEAD).read_bytes()
        shutil.copytree(folder, tmp_path / "fork")
        publish(publisher, 2)
    with streamer.Publisher(tmp_path / "fork") as publisher:
        assert publisher.publish(step(8)) == 2
    client.load(tmp_path / "fork", name="policy", follow=True)
    assert_identical(weights_of(daemon, "policy"), step(8))
    client.load(folder, name="policy", follow=True)
    reaches(daemon, 2)

    restore(folder, head)
    assert "has 2 already" in wait_until(lambda: client.status("policy").following.error).message
    before = client.status("policy").id
    with streamer.Publisher(folder) as publisher:
        assert publisher.publish(step(9)) == 2
    wait_until(lambda: client.status("policy").id != before)
    assert_identical(weights_of(daemon, "policy"), step(9))


def test_a_cast_and_a_selection_follow(daemon, client, channel):
    publisher, url = channel
    client.load(url, name="half", follow=True, dtype="float16")
    client.load(url, name="part", follow=True, include="b")
    publish(publisher, 2, 3)
    wait_until(lambda: client.status("half").version == client.status("part").version == 3)
    assert_identical(weights_of(daemon, "half"), cast(step(3), torch.float16))
    assert_identical(weights_of(daemon, "part"), {"b": step(3)["b"]})


def test_flags_budgets_and_restarts(start, origin, channel, sized, tmp_path):
    publisher, url = channel
    flags = ("--state-dir", tmp_path / "state", "--host-memory", "4.5MiB")
    daemon, client = start(*flags, "--follow", f"flagged={tmp_path}/empty")
    assert daemon.call("GET", "/readyz")[0] == 503
    client.load(url, name="policy", follow=True)
    client.load(sized("pinned", 1)[0], name="pinned", pin=True)
    publish(publisher, 2)
    assert wait_until(lambda: client.status("policy").following.error).code == "out_of_memory"
    reaches(daemon, 1)
    client.unload("pinned")
    reaches(daemon, 2)
    client.rollback("policy")
    kill(daemon)

    daemon, client = start(*flags, "--follow", f"policy={url}")
    polled(origin)
    reaches(daemon, 1)
    wait_until(lambda: daemon.call("GET", "/readyz")[0] == 200)
    with pytest.raises(UnknownModelError):
        client.status("flagged")
    publish(publisher, 3)
    reaches(daemon, 3)
    assert origin.served < MiB // 4


@pytest.mark.parametrize("way", ["direct", *["followed"] * FULL])
def test_many_versions_in_a_row_with_flat_memory(daemon, client, tmp_path, way):
    process, samples, count = psutil.Process(daemon.process.pid), [], 200 if FULL else 20
    channel, via = ("streamer://policy", client) if way == "direct" else (tmp_path / "c", None)
    with streamer.Publisher(channel, via=via) as publisher:
        for version in range(1, count + 1):
            publish(publisher, version)
            if version == 1 and way == "followed":
                client.load(channel, name="policy", follow=True)
            reaches(daemon, version)
            assert used(daemon) <= 4 * MiB
            samples.append((process.memory_info().rss, process.num_fds()))
    (early_rss, early_fds), (rss, fds) = min(samples[5:10]), min(samples[-5:])
    assert rss - early_rss < 8 * MiB and fds - early_fds < 5


@pytest.mark.timeout(900)
def test_kills_at_random_moments_never_give_a_wrong_byte(start, tmp_path):
    folder, flags = tmp_path / "channel", ("--state-dir", tmp_path / "state")
    chance, done, seen = random.Random(0), threading.Event(), [0]

    def train(publisher):
        while not done.wait(0.1):
            seen[0] = publisher.publish(step(seen[0] + 1))

    with (
        streamer.Publisher(folder, full_every=7, keep=20) as publisher,
        ThreadPoolExecutor() as pool,
    ):
        seen[0] = publisher.publish(step(1))
        daemon, client = start(*flags)
        client.load(folder, name="policy", follow=True)
        trainer, latest = pool.submit(train, publisher), 1
        try:
            for _ in range(50 if FULL else 2):
                # Staging takes milliseconds, so aim at it.
                staged = len(events(daemon, "loading"))
                wait_until(lambda: len(events(daemon, "loading")) > staged)  # noqa: B023
                time.sleep(chance.choice([0, 0.2 + chance.random() / 30]))
                kill(daemon)
                daemon, client = start(*flags)
                for move in client.history("policy")[-2:]:
                    with suppress(UnknownModelError):
                        assert_identical(client.attach(move.id), step(move.version))
                assert latest <= (latest := client.status("policy").version)
        finally:
            done.set()
        trainer.result()
    reaches(daemon, seen[0])


def test_publishing_straight_into_a_daemon(start, tmp_path):
    (tmp_path / "token").write_text("secret")
    flags = ("--token-file", tmp_path / "token", "--state-dir", tmp_path / "state")
    flags += ("--host-memory", "6.5MiB", "--allow", "/nowhere", "--port", free_port())
    daemon, stranger = start(*flags)
    client = streamer.Client(daemon.url, token="secret")
    write_model(tmp_path / "base", 0)

    def opened(via=client):
        with suppress(ConflictError):  # The daemon may not have seen the last one go yet.
            return streamer.Publisher("streamer://team/policy", tmp_path / "base", via=via)

    with pytest.raises(UnauthorizedError):
        opened(stranger)
    with opened() as publisher:
        publish(publisher, 1, 2)
        assert opened() is None
        assert client.rollback("team/policy").version == 1
        publish(publisher, 3)
        for count in (MiB, 8 * MiB):  # The second is refused before its body is read.
            with pytest.raises(streamer.BudgetError):
                publisher.publish({"large": torch.randn(count)})
    assert_identical(client.attach("team/policy"), step(3))
    with wait_until(opened) as publisher:
        publish(publisher, 4)
        kill(daemon)
        start(*flags)
        publish(publisher, 5)
    assert_identical(client.attach("team/policy"), step(5))
    assert (names(client), files_of(client, "team/policy")) == (["team/policy"], config_of(0))
    assert client.rollback("team/policy").version == 4
    with pytest.raises(ConflictError, match="no origin"):
        client.rollback("team/policy")
