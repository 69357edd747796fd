import hashlib
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import streamer
from streamer.errors import OptionError
from streamer_app.peers.members import peers_at
from streamer_app.server.settings import read_settings
from tests.app.peers.relay import start_relay
from tests.distributed.pieces import views
from tests.rigs.daemons import write_lookalike
from tests.rigs.origin import start_origin
from tests.rigs.processes import free_port, start_daemon, wait_until
from tests.rigs.tensors import assert_identical, cast, random_tensor, small_model, write

TOKEN = "a-token-for-the-whole-fleet"
MiB = 1 << 20


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    (folder / "token").write_text(TOKEN)
    with start_origin(folder) as origin, ExitStack() as stack:

        def start(*peers):
            flags = ["--token-file", folder / "token", "--allow", f"{origin.url}/"]
            flags += [word for url in peers for word in ("--peer", url)]
            daemon = stack.enter_context(start_daemon(folder, *flags))
            daemon.client = streamer.Client(daemon.url, token=TOKEN)
            return daemon

        yield SimpleNamespace(folder=folder, origin=origin, start=start, stack=stack)


@pytest.fixture(scope="module")
def pair(site):
    """Two daemons. The taker reaches the giver through a relay, and has a dead peer too."""
    giver = site.start()
    relay = site.stack.enter_context(start_relay(giver.url))
    taker = site.start(f"http://127.0.0.1:{free_port()}", relay.url)
    return SimpleNamespace(giver=giver, relay=relay, taker=taker)


@pytest.fixture
def model(site, request):
    tensors = small_model() | {
        f"big.{n}": random_tensor((5 * MiB,), torch.uint8, n) for n in range(4)
    }
    path = site.folder / f"{request.node.originalname}.safetensors"
    streamer.save(tensors, path)
    url = f"{site.origin.url}/{path.name}"
    return SimpleNamespace(tensors=tensors, path=path, url=url, size=path.stat().st_size)


def take(site, daemon, url, **options):
    """The tensors, and the bytes that the origin served for them."""
    site.origin.answers.clear()
    status = daemon.client.load(url, **options)
    assert (status.stats.tensors, status.stats.bytes) == (status.tensors, status.stats.total_bytes)
    assert not any("Authorization" in answer.request.headers for answer in site.origin.answers)
    return daemon.client.attach(status.id), site.origin.served


def test_four_daemons_take_one_models_bytes_from_the_origin(site, pair, model):
    urls, total = [], 0
    for _ in range(4):
        daemon = site.start(*urls) if urls else pair.giver
        urls.append(daemon.url.replace("127.0.0.1", "localhost"))
        got, served = take(site, daemon, model.url)
        assert_identical(got, model.tensors)
        total += served
    assert model.size <= total < 1.02 * model.size
    assert daemon.call("GET", f"/peers/v1/{daemon.client.models()[0].id}")[0] == 401


def test_ties_and_strides_come_as_from_the_origin(site, pair):
    tensors = views() | {"none": torch.empty(0), "big": torch.randn(1024, 1024).T}
    torch.save(tensors, site.folder / "views.pt")
    url = f"{site.origin.url}/views.pt"
    expected, first = take(site, pair.giver, url, dtype="bfloat16")
    got, second = take(site, pair.taker, url, dtype="bfloat16")
    assert second < first / 4
    assert_identical(got, cast(tensors, torch.bfloat16))
    for name, tensor in expected.items():
        assert (got[name].stride(), got[name].storage_offset()) == (
            tensor.stride(),
            tensor.storage_offset(),
        )
    assert got["tied"].data_ptr() == got["base"].data_ptr()


def test_another_version_or_other_options_come_from_the_origin(site, pair, model):
    take(site, pair.giver, model.url, name="m")
    got, served = take(site, pair.taker, model.url, name="m", dtype="bfloat16")
    assert served >= model.size
    assert_identical(got, cast(model.tensors, torch.bfloat16))
    changed = model.tensors | {"big.3": random_tensor((5 * MiB,), torch.uint8, 9)}
    streamer.save(changed, model.path)
    assert_identical(take(site, pair.taker, model.url, name="m")[0], changed)


def test_an_encrypted_model_is_not_passed_on(site, pair, model):
    streamer.save(model.tensors, site.folder / "secret.tensors", key="open sesame")
    for daemon in (pair.giver, pair.taker):
        got, served = take(site, daemon, f"{site.origin.url}/secret.tensors", key="open sesame")
        assert served > 0.99 * model.size
        assert_identical(got, model.tensors)


@pytest.mark.parametrize("damaged", [False, True])
def test_verify_covers_the_way_from_the_peer(site, pair, model, monkeypatch, damaged):
    take(site, pair.giver, model.url, verify=True)
    if damaged:
        flip = lambda data: data[:-1] + bytes([data[-1] ^ (len(data) > 4096)])  # noqa: E731
        monkeypatch.setattr(pair.relay, "meddle", flip)
    got, served = take(site, pair.taker, model.url, verify=True)
    assert_identical(got, model.tensors)
    assert (served > model.size / 2) == damaged


def hold_after(relay, nbytes, monkeypatch):
    """Let this much through, and keep the rest back until `go` is set."""
    state = SimpleNamespace(passed=0, go=threading.Event())

    def meddle(data):
        if state.passed > nbytes:
            state.go.wait(60)
            raise ConnectionResetError
        state.passed += len(data)
        return data

    monkeypatch.setattr(relay, "meddle", meddle)
    return state


def test_a_load_can_be_cancelled_while_its_peer_stalls(site, pair, model, monkeypatch):
    take(site, pair.giver, model.url)
    held = hold_after(pair.relay, MiB, monkeypatch)
    status = pair.taker.client.load(model.url, wait=False)
    wait_until(lambda: held.passed > MiB)
    pair.taker.client.unload(status.id)
    held.go.set()
    assert status.id not in [it.id for it in pair.taker.client.models()]
    assert "Traceback" not in pair.taker.log.read_text()


@pytest.fixture
def stale(site, pair, monkeypatch, request):
    """The giver holds a model whose file has since got other bytes, under the same weak version."""
    monkeypatch.setattr(site.origin, "meddle", lambda answer: answer.headers.update(ETag='"1-2"'))
    path = site.folder / f"{request.node.name}.safetensors"
    url, old = f"{site.origin.url}/{path.name}", write_lookalike(path, 0, blocks=12)
    held = pair.giver.client.load(url)
    return SimpleNamespace(url=url, id=held.id, old=old, new=write_lookalike(path, 1, blocks=12))


def test_a_peers_part_is_not_joined_to_a_weak_origins(site, pair, stale, monkeypatch):
    held = hold_after(pair.relay, 30 * MiB, monkeypatch)
    status = pair.taker.client.load(stale.url, wait=False)
    assert status.id == stale.id
    wait_until(lambda: held.passed > 30 * MiB and pair.taker.client.status(status.id).stats.bytes)
    held.go.set()
    assert_identical(pair.taker.client.attach(status.id), stale.new)
    stats = pair.taker.client.status(status.id).stats
    assert stats.bytes == stats.total_bytes == status.bytes


def test_two_peers_parts_of_a_weak_version_are_not_joined(site, pair, stale):
    second = site.start()
    assert second.client.load(stale.url).id == stale.id
    got, served = take(site, site.start(pair.giver.url, second.url), stale.url)
    assert served < MiB
    assert_identical(got, stale.old if torch.equal(got["t00"], stale.old["t00"]) else stale.new)


def test_no_peer_is_asked_once_a_source_is_refreshed(site, pair, stale):
    assert_identical(take(site, pair.taker, stale.url)[0], stale.old)
    assert_identical(take(site, pair.taker, stale.url, refresh=True)[0], stale.new)
    pair.taker.client.unload(pair.taker.client.load(stale.url).id, force=True)
    assert_identical(take(site, pair.taker, stale.url)[0], stale.new)


def test_a_peer_killed_in_mid_transfer_does_no_harm(site, pair, monkeypatch):
    """This must follow the other tests of `pair`, since it kills the giver."""
    tensors = {f"t{n}": random_tensor((5 * MiB,), torch.uint8, n) for n in range(32)}
    size = write(tensors, site.folder / "long.safetensors").stat().st_size
    url = f"{site.origin.url}/long.safetensors"
    digest = hashlib.sha256((site.folder / "long.safetensors").read_bytes()).hexdigest()
    monkeypatch.setattr(site.origin, "meddle", lambda it: it.headers.update(ETag=f'"{digest}"'))
    take(site, pair.giver, url)
    site.origin.answers.clear()
    held = hold_after(pair.relay, 110 * MiB, monkeypatch)
    status = pair.taker.client.load(url, wait=False)
    wait_until(lambda: held.passed > 110 * MiB)
    pair.giver.process.kill()
    held.go.set()
    assert_identical(pair.taker.client.attach(status.id), tensors)
    assert 0.2 * size < site.origin.served < 0.95 * size  # What had arrived was kept.
    stats = pair.taker.client.status(status.id).stats
    assert stats.bytes == stats.total_bytes == 160 * MiB
    assert TOKEN not in pair.taker.log.read_text()


def test_one_name_may_give_many_peers(monkeypatch):
    found = [(socket.AF_INET, 1, 6, "", (f"127.0.0.{n}", 8470)) for n in (1, 2, 2, 3)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    addresses = sorted(peer.address for peer in peers_at("http://streamer-peers:8470"))
    assert addresses == ["127.0.0.1", "127.0.0.2", "127.0.0.3"]


@pytest.mark.parametrize("url", ["peers:8470", "s3://b", "http://u:secret@h", "http://h:x"])
def test_a_bad_peer_is_refused_at_the_start(url):
    with pytest.raises(OptionError, match="--peer") as caught:
        read_settings(peer=[url])
    assert "secret" not in str(caught.value)
