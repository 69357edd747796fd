"""`via=` and `progress=`."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import streamer
from streamer.api.client import AsyncClient
from streamer.protocol import attach as wire
from tests.rigs.daemons import MiB, names
from tests.rigs.processes import free_port, wait_until
from tests.rigs.tensors import assert_identical, cast, small_model, write


async def test_the_daemon_fetches_once_for_every_kind_of_load(client, origin, sized):
    path, tensors = sized("m", 8)
    url = f"{origin.url}/{path.name}"

    async def both():
        via = streamer.AsyncClient(client._async._api.name)
        streamed = {name: tensor async for name, tensor in streamer.astream(url, via=via)}
        return streamed, await streamer.aload(url, via=via)

    results = [streamer.load(url, via=client), dict(streamer.stream(url, via=client))]
    results += await both()
    assert origin.served < 9 * MiB
    assert [model.clients for model in client.models()] == [4]
    results.pop()["w"].zero_()
    while results:
        assert_identical(results.pop(), tensors)
    wait_until(lambda: client.models()[0].clients == 0)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16},
        {"include": ["*.weight", "mask"], "exclude": ["layers.0.*"]},
        {"variant": "fp16"},
        {"transform": lambda name, tensor: tensor.double() * 2, "dtype": "bfloat16"},
        {"mmap": True},
        {"shard": streamer.Shard(1, 2, dims={"*.weight": 1, "*.gate": 0})},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_gives_what_a_direct_load_does(client, checkpoint, options, monkeypatch):
    write(cast(small_model(1), torch.half), checkpoint.with_name("model.fp16.safetensors"))
    monkeypatch.chdir(checkpoint.parent)
    direct, through = (streamer.load(".", via=via, **options) for via in (None, client))
    assert_identical(through, direct)
    assert len(client.models()) == 1


def test_ties_and_strides_survive(client, tmp_path):
    base = torch.arange(24.0).view(4, 6)
    saved = {"base": base, "tied": base, "turned": base.t(), "row": base[2]}
    torch.save(saved, tmp_path / "m.pt")
    got = streamer.load(tmp_path / "m.pt", via=client, verify=True)
    assert_identical(got, saved)
    assert got["tied"].data_ptr() == got["base"].data_ptr() == got["turned"].data_ptr()
    assert [(model.bytes, model.verified) for model in client.models()] == [(96, True)]


@pytest.mark.parametrize("key", ["SECRET words", b"SECRET" + bytes(26)], ids=["passphrase", "raw"])
def test_a_resident_model_still_needs_its_key(daemon, client, tensors, tmp_path, key):
    path = tmp_path / "m.tensors"
    streamer.save(tensors, path, key=key)
    assert_identical(streamer.load(path, via=client, key=key), tensors)
    for wrong in (None, key[::-1]):
        with pytest.raises(streamer.StreamerError):
            streamer.load(path, via=client, key=wrong)
    assert "SECRET" not in repr(client.models()) + daemon.log.read_text()


def test_verifying_without_checksums_warns_here_too(client, checkpoint):
    with pytest.warns(streamer.StreamerWarning, match="nothing to verify"):
        streamer.load(checkpoint, via=client, verify=True)


def test_the_deadline_covers_the_daemons_load(client, origin, checkpoint):
    origin.hold_tensors()
    with pytest.raises(streamer.SourceError, match="deadline"):
        url = f"{origin.url}/{checkpoint.name}"
        streamer.load(url, via=client, config=streamer.Config(deadline=0.2))


def test_it_never_gets_the_weights_that_were_there_before(client, checkpoint, tensors):
    old = streamer.load(checkpoint, via=client)
    write(small_model(1), checkpoint)
    assert_identical(streamer.load(checkpoint, via=client), small_model(1))
    assert_identical(old, tensors)


def test_an_unload_between_load_and_attach_is_made_good(client, checkpoint, tensors, monkeypatch):
    grant, unloads = AsyncClient._grant, [2]

    async def unload_first(self, name, model_id):
        if unloads[0]:
            unloads[0] -= 1
            await self.unload(name, force=True)
        return await grant(self, name, model_id)

    monkeypatch.setattr(AsyncClient, "_grant", unload_first)
    assert_identical(streamer.load(checkpoint, via=client), tensors)
    unloads[0] = 99
    with pytest.raises(streamer.DaemonError, match="no model is called"):
        streamer.load(checkpoint, via=client)


def test_an_unreachable_daemon_costs_only_a_warning(daemon, checkpoint, tensors, tmp_path):
    for via in (
        streamer.Client(f"http://127.0.0.1:{free_port()}"),
        streamer.Client(daemon.url, socket=tmp_path / "absent.sock"),
    ):
        seen = []
        with pytest.warns(streamer.StreamerWarning, match="loading directly"):
            assert_identical(streamer.load(checkpoint, via=via, progress=seen.append), tensors)
        assert seen[-1].done and seen[-1].path == "direct"


def test_a_frozen_daemon_is_unreachable_but_a_slow_load_is_not(
    daemon, client, origin, sized, monkeypatch
):
    path, tensors = sized("m", 3)
    monkeypatch.setattr(wire, "QUIET_SECONDS", 0.02)
    quiet, spells = wire.stays_quiet, []
    monkeypatch.setattr(wire, "stays_quiet", lambda it: spells.append(it.family) or quiet(it))
    origin.hold_tensors()
    url = client.load(f"{origin.url}/{path.name}", name="m", wait=False).source
    with ThreadPoolExecutor() as threads:
        slow = [threads.submit(client.attach, "m"), threads.submit(streamer.load, url, via=client)]
        wait_until(lambda: len(set(spells)) == 2 and min(map(spells.count, set(spells))) > 6)
        origin.gate.set()
        for waiter in slow:
            assert_identical(waiter.result(), tensors)

    by_socket = streamer.Client(daemon.url, socket=daemon.call("GET", "/healthz")[1]["socket"])
    monkeypatch.setattr(wire, "ANSWER_SECONDS", 0.2)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(streamer.DaemonError, match="timed out"):
            by_socket.attach("m")
        with pytest.warns(streamer.StreamerWarning, match="loading directly.*timed out"):
            assert_identical(streamer.load(url, via=client), tensors)
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_the_daemon_fetches_with_the_callers_patience(client, origin, sized):
    path, _ = sized("m", 3)

    def stall(answer):
        answer.cut, answer.then = 0, "stall"

    origin.meddle = stall
    config = streamer.Config(timeout=0.2, retries=1, deadline=20)
    with pytest.raises(streamer.SourceError) as failure:
        streamer.load(f"{origin.url}/{path.name}", via=client, config=config)
    assert (failure.value.code, len(origin.answers)) == ("source_failed", 2)


@pytest.mark.parametrize(
    "setting", [{"readers": 2}, {"chunk_bytes": MiB}, {"cache_dir": "c"}, {"gds": True}], ids=str
)
def test_a_setting_that_the_daemon_would_ignore_is_refused(client, checkpoint, setting):
    with pytest.raises(ValueError, match=f"Config.{next(iter(setting))} would have no effect"):
        streamer.load(checkpoint, via=client, config=streamer.Config(**setting))
    assert client.models() == []


def test_a_refusal_is_not_a_reason_to_load_directly(client, tmp_path):
    with pytest.raises(streamer.SourceError, match="does not exist"):
        streamer.load(tmp_path / "absent", via=client)


@pytest.mark.parametrize("how", ["via", "client"])
def test_progress_shows_the_daemons_load(client, origin, sized, how):
    path, _ = sized("m", 8)
    url, seen = f"{origin.url}/{path.name}", []

    def hold_the_end(answer):
        if answer.start > 5 * MiB:
            answer.cut, answer.then = 0, "resume"

    def progress(stats):
        seen.append(stats)
        if 0 < stats.bytes < stats.total_bytes:
            origin.gate.set()

    origin.meddle = hold_the_end
    if how == "via":
        streamer.load(url, via=client, progress=progress)
    else:
        assert client.load(url, name="m", progress=progress).name == "m"
    assert origin.gate.is_set()
    assert [stats.bytes for stats in seen] == sorted(stats.bytes for stats in seen)
    assert [stats.done for stats in seen].index(True) == len(seen) - 1
    assert seen[-1].bytes == seen[-1].total_bytes == 8 * MiB


def test_a_failing_progress_function_leaves_nothing_here(client, origin, checkpoint):
    origin.hold_tensors()
    calls = iter([None, None])

    def progress(stats):
        if next(calls, "enough"):
            raise KeyError

    def sockets():
        return len([it for it in psutil.Process().net_connections() if it.raddr[1:] == (port,)])

    port = int(client._async._api.name.rpartition(":")[2])
    with pytest.raises(KeyError):
        client.load(f"{origin.url}/{checkpoint.name}", name="m", progress=progress)
    assert (sockets(), names(client)) == (0, ["m"])


def test_progress_needs_waiting(client):
    with pytest.raises(streamer.StreamerError, match="wait=False"):
        client.load(os.devnull, wait=False, progress=True)


@pytest.mark.parametrize("progress", [None, lambda stats: None])
def test_the_caller_gets_the_daemons_warnings(client, tmp_path, progress):
    streamer.save({"a": torch.ones(2)}, tmp_path / "a.safetensors")
    write({"b": torch.ones(2)}, tmp_path / "b.safetensors")
    torch.save({"c": torch.ones(2), "args": slice(1)}, tmp_path / "c.pt")
    files = sorted(tmp_path.glob("?.*"))

    def warned(**options):
        with pytest.warns(streamer.StreamerWarning) as caught:
            streamer.load(files, verify=True, key="unneeded", progress=progress, **options)
        return sorted(str(warning.message) for warning in caught)

    assert len(direct := warned()) == 3
    assert warned(via=client) == warned(via=client) == direct  # It loads, and then joins.
    (model,) = client.models()
    assert (model.verified, sorted(model.warnings)) == (False, direct)


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.status(None),
        lambda client: client.attach(b"m"),
        lambda client: client.attach("m", id=b"m"),
        lambda client: client.load("m", include=5),
        lambda client: client.load("m", exclude=[b"m"]),
        lambda client: client.load("m", name=os),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_typed_error(client, call):
    with pytest.raises(streamer.errors.OptionError):
        call(client)


def test_a_socket_of_another_daemon_is_not_used(daemon, client, origin, checkpoint, tmp_path):
    """As when a URL leads to another pod, whose daemon advertises the same path."""
    client.load(checkpoint, name="m")
    health = daemon.call("GET", "/healthz")[1]
    (tmp_path / "healthz").write_text(json.dumps(health))
    assert streamer.Client(origin.url).attach("m")
    (tmp_path / "healthz").write_text(json.dumps(health | {"instance": "another"}))
    with pytest.raises(streamer.errors.UnreachableError, match="not that of the daemon"):
        streamer.Client(origin.url).attach("m")


@pytest.mark.parametrize("body", ["{}", "[{}]", "[1]", "3"])
def test_another_json_service_is_no_daemon(origin, body):
    origin.meddle = lambda answer: answer.refuse(200, body.encode())
    client = streamer.Client(f"{origin.url}/é")
    for call in (client.models, lambda: client.status("m"), lambda: client.attach("m")):
        with pytest.raises(streamer.DaemonError, match="not a streamer daemon"):
            call()


@pytest.mark.parametrize("source", ["~\0", "~\ud800/m"])
def test_a_home_that_no_user_can_have(daemon, source):
    assert daemon.call("POST", "/load", {"source": source})[0] in (404, 422)
    with pytest.raises(streamer.SourceError):
        streamer.load(source)


def test_a_mistyped_shard_pattern_is_not_hidden_by_a_filter(client, checkpoint):
    shard = streamer.Shard(0, 2, {"*.wieght": 0})
    with pytest.warns(streamer.StreamerWarning, match="match no tensor"):
        streamer.load(checkpoint, via=client, exclude=["steps"], shard=shard)
