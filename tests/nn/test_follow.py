import asyncio
import gc
import os
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import streamer
from streamer import errors
from streamer.formats.channel.head import HEAD
from streamer.nn.following import feeds
from tests.channels.rig import restore
from tests.rigs.policies import Policy, addresses, assert_holds, is_attached, on_meta, policy_at
from tests.rigs.processes import free_port, wait_until
from tests.rigs.tensors import assert_identical, cast, write

VERSIONS = int(os.environ.get("STREAMER_TESTS_VERSIONS", 25))


@pytest.fixture
def channel(tmp_path):
    return tmp_path / "channel"


@pytest.fixture
def publish(channel):
    """Publishes the next version, or these tensors. The first is there already."""
    with streamer.Publisher(channel) as publisher:
        versions = [publisher.publish(policy_at(1))]

        def publish(tensors=None):
            versions.append(publisher.publish(tensors or policy_at(versions[-1] + 1)))
            return versions[-1]

        yield publish


def follow(*arguments, **options):
    return streamer.follow(*arguments, **{"interval": 0.01} | options)


def advance(follower, version):
    assert follower.wait(version, timeout=60) == version
    assert follower.update() == version


def files_of(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_the_module_changes_only_in_update_and_keeps_its_memory(channel, publish):
    model = Policy(9)
    before, parameters = addresses(model), list(model.parameters())
    with follow(model, channel) as follower:
        assert (follower.version, follower.staged, follower.update()) == (1, None, 1)
        assert_holds(model, 1)
        publish()
        assert follower.wait(timeout=60) == follower.staged == 2
        assert_holds(model, 1)
        writes = model.up.weight._version
        assert follower.update() == follower.version == 2
        assert model.up.weight._version > writes
    assert_holds(model, 2)
    assert addresses(model) == before
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    with pytest.raises(errors.OptionError, match="closed"):
        follower.update()


def test_over_http_only_deltas_are_fetched(channel, publish, origin):
    with follow(model := Policy(9), f"{origin.url}/channel") as follower:
        before = files_of(channel)
        origin.answers.clear()
        publish()
        advance(follower, publish())
    assert_holds(model, 3)
    whole = max(before, key=lambda path: path.stat().st_size)
    assert not [it for it in origin.answers if it.path.endswith(str(whole.relative_to(channel)))]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_module_on_meta_gets_memory_of_its_own(channel, publish, dtype):
    with follow(model := on_meta(), channel, dtype=dtype) as follower:
        before = addresses(model)
        model.up.bias.data.zero_()  # This must not reach the base of the next delta.
        advance(follower, publish())
    assert_identical(model.state_dict(), cast(policy_at(2).state_dict(), dtype or torch.float32))
    assert addresses(model) == before
    assert model.head.weight is model.embed.weight and model.up.weight.requires_grad


def test_casts_strides_and_inference_mode(channel, publish):
    with torch.inference_mode():
        model = Policy(9).half()
        model.up.weight = nn.Parameter(model.up.weight.T.contiguous().T)
    with follow(model, channel) as follower:
        advance(follower, publish())
    assert_identical(model.state_dict(), cast(policy_at(2).state_dict(), torch.float16))
    assert not model.up.weight.is_contiguous()


def test_names_are_matched_as_load_into_does(channel, publish):
    model, options = nn.ModuleDict({"first": nn.Linear(130, 254)}), {"include": "up.*"}
    with pytest.raises(errors.FormatError, match=r"2 missing.*2 unexpected"):
        follow(model, channel, **options)
    with follow(model, channel, rename=lambda it: it.replace("up", "first"), **options) as follower:
        advance(follower, publish())
    assert_identical(model["first"].state_dict(), policy_at(2).up.state_dict())


def test_extra_state_and_the_modules_own_loading_code(tmp_path):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

        def _load_from_state_dict(self, state, prefix, *rest):
            state["weight"] = state.pop("kernel")
            super()._load_from_state_dict(state, prefix, *rest)

    def state(n):
        return {"kernel": torch.full((2, 2), n / 1), "_extra_state": torch.tensor([n])}

    model, loads = Scaled(2, 2, bias=False), []
    model.extra = None
    model.register_load_state_dict_post_hook(lambda it, _: loads.append(it.weight[0, 0].item()))
    with streamer.Publisher(tmp_path / "c") as publisher:
        publisher.publish(state(1))
        with follow(model, tmp_path / "c") as follower:
            advance(follower, publisher.publish(state(2)))
    assert (loads, model.extra.item()) == ([1, 2], 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"up.bias": None}, "1 missing"),
        ({"other": torch.ones(1)}, "1 unexpected"),
        ({"down.bias": torch.ones(7)}, "1 misshapen"),
        ({"down.bias": torch.ones(130, dtype=torch.int8)}, "cannot be cast"),
        ({"head.weight": torch.ones(301, 130)}, "which the module ties"),
    ],
)
def test_a_version_that_does_not_fit_changes_nothing(channel, publish, change, cause):
    with follow(model := Policy(9), channel) as follower:
        state = policy_at(2).state_dict() | change
        publish({name: tensor for name, tensor in state.items() if tensor is not None})
        with pytest.raises(errors.FormatError, match=cause):
            follower.wait(timeout=60)
        assert follower.update() == 1 and cause in str(follower.error)
        assert_holds(model, 1)
        publish()
        wait_until(lambda: follower.update() == 3 and follower.error is None)
    assert_holds(model, 3)


def test_a_damaged_delta_leaves_the_last_version_until_it_is_mended(
    channel, publish, origin, caplog
):
    def damage(answer):
        if answer.path.endswith(f"/{delta.relative_to(channel)}"):
            middle = len(answer.body) * 3 // 4
            answer.body = answer.body[:middle] + bytes(8) + answer.body[middle + 8 :]

    before = files_of(channel)
    publish()
    delta = max(files_of(channel) - before, key=lambda path: path.stat().st_size)
    origin.meddle = damage
    with follow(model := Policy(9), f"{origin.url}/channel", version=1) as follower:
        assert isinstance(wait_until(lambda: follower.error), streamer.StreamerError)
        assert follower.update() == 1 and "is held up" in caplog.text
        assert_holds(model, 1)
        origin.meddle = lambda _: None
        wait_until(lambda: follower.update() == 2 and follower.error is None)
    assert_holds(model, 2)


def test_a_base_that_has_gone_wrong_is_not_used(channel, publish):
    with follow(tensors := {"stale": torch.ones(1)}, channel) as follower:
        assert_holds(tensors, 1)
        tensors["up.weight"].zero_()  # A dict's tensors are the base itself.
        publish()
        wait_until(lambda: follower.update() == 2)
    assert_holds(tensors, 2)


def test_update_does_not_wait_for_a_dead_or_silent_store(channel, publish, origin):
    with follow(model := Policy(9), f"{origin.url}/channel") as follower:
        origin.meddle = lambda answer: answer.refuse(500)
        publish()
        assert isinstance(wait_until(lambda: follower.error), errors.SourceError)
        assert follower.update() == 1
        origin.meddle = lambda _: None
        wait_until(lambda: follower.update() == 2 and follower.error is None)
        origin.meddle = lambda answer: setattr(answer, "delay", 600)
        wait_until(lambda: origin.answers[-1].delay)
        assert follower.update() == 2
    assert_holds(model, 2)


def test_close_ends_a_look_whose_error_replaces_the_cancellation(channel, publish, monkeypatch):
    async def stuck(*_):
        looks.append(None)
        try:
            await asyncio.sleep(600)
        finally:
            raise errors.SourceError("the connection could not be closed")

    looks = []
    with follow(Policy(9), channel):
        monkeypatch.setattr(feeds, "newest_version", stuck)
        wait_until(lambda: looks)
    assert len(looks) == 1


def test_a_channel_that_is_made_again_is_noticed(tmp_path):
    with streamer.Publisher(tmp_path / "c") as publisher:
        publisher.publish(policy_at(1))
    with follow(model := Policy(9), tmp_path / "c") as follower:
        shutil.rmtree(tmp_path / "c")
        with streamer.Publisher(tmp_path / "c") as publisher:
            assert publisher.publish(policy_at(5)) == 1
        advance(follower, wait_until(lambda: follower.staged))
    assert_holds(model, 5)


def test_a_stale_head_moves_nothing_back_and_a_reused_number_is_noticed(channel):
    with streamer.Publisher(channel) as publisher:
        publisher.publish(policy_at(1))
        head = (channel / HEAD).read_bytes()
        publisher.publish(policy_at(2))
    with follow(model := Policy(9), channel) as follower:
        restore(channel, head)
        assert "has had 2 already" in str(wait_until(lambda: follower.error))
        assert (follower.staged, follower.update()) == (None, 2)
        with streamer.Publisher(channel) as publisher:
            assert publisher.publish(policy_at(7)) == 2
        advance(follower, wait_until(lambda: follower.staged))
    assert_holds(model, 7)


def test_threads_that_wait_for_different_versions_each_get_theirs(channel, publish):
    with follow(model := Policy(9), channel) as follower, ThreadPoolExecutor() as pool:
        first = pool.submit(follower.wait, 2, 30)
        wait_until(lambda: follower._stager.wanted == 2)
        second = pool.submit(follower.wait, 3, 30)
        wait_until(lambda: follower._stager.wanted == 3)
        with follower._stager.changed:  # Or version 2 is staged as the newest.
            publish(), publish()
        assert follower.update(second.result()) == 3
        advance(follower, first.result())
    assert_holds(model, 2)


def test_a_chosen_version_is_the_one_that_goes_in(channel, publish):
    publish(), publish()
    with follow(model := Policy(9), channel, version=2) as follower:
        assert_holds(model, 2)
        assert follower.wait(timeout=60) == 3
        assert follower.update(1) == 2  # It is not staged yet.
        advance(follower, 1)
        assert_holds(model, 1)
        with pytest.raises(errors.DeadlineError, match="version 4 was not staged"):
            follower.wait(4, timeout=0.05)
        publish(), publish()
        advance(follower, 4)
        assert_holds(model, 4)
        wait_until(lambda: follower.update() == 5)


def test_a_server_may_start_before_its_trainer(tmp_path):
    with pytest.raises(errors.NotFoundError):
        follow(Policy(), tmp_path / "c")
    with follow(model := on_meta(), tmp_path / "c", wait=False) as follower:
        assert isinstance(wait_until(lambda: follower.error), errors.NotFoundError)
        assert follower.update() is None
        with streamer.Publisher(tmp_path / "c") as publisher:
            publisher.publish(policy_at(1))
        assert follower.update(follower.wait(timeout=60)) == 1
    assert_holds(model, 1)


def test_a_module_that_is_changed_after_staging_gets_the_version_all_the_same(channel, publish):
    with follow(model := Policy(9), channel) as follower:
        follower.wait(publish(), timeout=60)
        model.up = nn.Linear(130, 254)
        assert follower.update() == 2
        assert_holds(model, 2)
        follower.wait(publish(), timeout=60)
        model.bfloat16()
        assert follower.update() == 3
        follower.wait(publish(), timeout=60)
        model.extra = nn.Linear(1, 1)
        assert follower.update() == 3 and "2 missing" in str(follower.error)
        del model.extra
        assert_identical(model.state_dict(), cast(policy_at(3).state_dict(), torch.bfloat16))
        wait_until(lambda: follower.update() == 4)


def test_an_interrupt_is_raised_only_once_the_version_is_whole(channel, publish, monkeypatch):
    copy, signals = torch._foreach_copy_, [signal.SIGINT] * 4

    def interrupted(destinations, sources):
        copy(destinations[:2], sources[:2])
        if signals:
            signal.raise_signal(signals.pop())
        copy(destinations, sources)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with follow(model := Policy(9), channel) as follower:
        follower.wait(publish(), timeout=60)
        monkeypatch.setattr(torch, "_foreach_copy_", interrupted)
        with pytest.raises(KeyboardInterrupt):
            follower.update()
        assert follower.version == 2
    signal.signal(signal.SIGINT, handler)
    assert_holds(model, 2)


def test_a_swap_that_cannot_end_leaves_no_version_to_trust(channel, publish, monkeypatch):
    with follow(model := Policy(9), channel) as follower:
        follower.wait(publish(), timeout=60)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(torch, "_foreach_copy_", lambda *_: 1 / 0)
            follower.update()
        assert follower.version is None
        assert follower.update() == 2
    assert_holds(model, 2)


def test_no_version_outlives_its_use_even_without_the_collector(channel, publish, monkeypatch):
    alive, make = weakref.WeakSet(), feeds._InMemory.__init__

    def counted(self, name, memory, gpu):
        make(self, name, memory, gpu)
        if len(memory):
            alive.add(self)

    monkeypatch.setattr(feeds._InMemory, "__init__", counted)
    threads = set(threading.enumerate())
    gc.disable()
    try:
        follower = follow(model := Policy(9), channel)
        for _ in range(VERSIONS):
            advance(follower, publish())
        wait_until(lambda: len(alive) == 1, 10)
        del follower  # Dropping it closes it.
        wait_until(lambda: not alive and set(threading.enumerate()) <= threads, 10)
    finally:
        gc.enable()
    assert_holds(model, VERSIONS + 1)


@pytest.mark.parametrize(
    "options",
    [
        {"version": 1.5},
        {"interval": 0},
        {"via": "http://127.0.0.1:1"},
        {"dtype": "float16"},
        {"device_map": "auto"},
        {"rename": 3},
        {"group": 2},
    ],
)
def test_bad_arguments(tmp_path, options):
    with pytest.raises(errors.OptionError):
        follow(Policy(), tmp_path, **options)


def test_what_cannot_be_followed(channel, publish, checkpoint):
    with pytest.raises(errors.OptionError, match="not list"):
        follow([], channel)
    with pytest.raises(errors.OptionError, match="lazy"):
        follow(nn.LazyLinear(2), channel)
    with pytest.raises(errors.NotFoundError, match="no version 7"):
        follow(Policy(), channel, version=7)
    with pytest.raises(errors.NotFoundError, match="channel"):
        follow(Policy(), checkpoint)


class TestThroughADaemon:
    @pytest.fixture(autouse=True)
    def stop_following(self, client):
        yield
        for model in client.models():
            if model.following:
                client.unload(model.name, force=True)

    @staticmethod
    def leases(client):
        return sum({it.id: it.clients for it in client.models()}.values())

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_attached_weights_are_remapped(self, channel, publish, client, mode):
        first = client.load(channel, name="policy", follow=True)
        with mode():
            model = on_meta()
            if mode is torch.no_grad:
                streamer.load_into(model, "streamer://policy", via=client)
            else:
                model.load_state_dict(client.attach("policy"), assign=True)
                assert model.up.weight.is_inference()
            model.down.bias = nn.Parameter(model.down.bias.clone())
        own, weight = model.down.bias.data_ptr(), model.up.weight
        with follow(model, "streamer://policy", client) as follower:
            advance(follower, publish())
            wait_until(lambda: client.status(first.id).clients == 0, 20)
            assert client.status("policy").clients == 1
        assert_holds(model, 2)
        assert is_attached(weight) and model.up.weight is weight
        assert model.down.bias.data_ptr() == own
        with mode():
            tokens = torch.arange(5)
            assert torch.equal(model(tokens), policy_at(2)(tokens))

    def test_the_daemon_follows_a_channel_for_all_who_ask(self, channel, publish, client):
        attached, own = on_meta(), Policy(9)
        before = addresses(own)
        with follow(attached, channel, client) as one, follow(own, channel, via=client) as other:
            version = publish()
            advance(one, version), advance(other, version)
            assert sum(it.following is not None for it in client.models()) == 1
            wait_until(lambda: self.leases(client) == 1)
            publish()
            advance(one, publish())
            for earlier in (3, 2, 1):  # The daemon holds only one of these.
                advance(other, earlier)
            ours = (it for it in client.models() if it.source == str(channel))
            assert sorted(it.version for it in ours) == [1, 4]
        assert_holds(attached, 4), assert_holds(own, 1)
        assert is_attached(attached.up.weight) and addresses(own) == before

    def test_a_name_that_moves_by_alias_and_rollback(self, tmp_path, client):
        ids = {}
        for n in (1, 2):
            state = {name: it.clone() for name, it in policy_at(n).state_dict().items()}
            ids[n] = client.load(write(state, tmp_path / f"{n}.safetensors"), name=f"v{n}").id
        client.alias("prod", "v1")
        # It never looks by the clock, so the daemon must tell it of each move.
        with follow(model := Policy(9), "streamer://prod", client, interval=3600) as follower:
            assert follower.version == ids[1]
            client.alias("prod", "v2")
            advance(follower, ids[2])
            assert_holds(model, 2)
            client.rollback("prod")
            assert follower.wait(timeout=60) == ids[1]
            client.alias("prod", "v2")  # What was staged is no longer wanted.
            wait_until(lambda: follower.staged is None)
            client.rollback("prod")
            wait_until(lambda: follower.update() == ids[1])
        assert_holds(model, 1)
        with pytest.raises(errors.UnknownModelError):
            follow(model, "streamer://absent", client)

    def test_a_name_that_is_published_to(self, client):
        with streamer.Publisher("streamer://direct", via=client) as publisher:
            publisher.publish(policy_at(1))
            with follow(model := on_meta(), "streamer://direct", client) as follower:
                advance(follower, publisher.publish(policy_at(2)))
        assert_holds(model, 2)

    def test_the_daemons_trouble_and_its_death_show_and_mend(self, channel, publish, start):
        port = str(free_port())
        daemon, client = start("--port", port)
        with follow(model := on_meta(), channel, client) as follower:
            channel.rename(away := channel.with_name("away"))
            assert isinstance(wait_until(lambda: follower.error), errors.SourceError)
            away.rename(channel)
            daemon.process.kill()
            publish()
            wait_until(lambda: isinstance(follower.error, errors.UnreachableError))
            assert follower.update() == 1
            assert_holds(model, 1)
            start("--port", port)
            wait_until(lambda: follower.update() == 2 and follower.error is None)
        assert_holds(model, 2)
