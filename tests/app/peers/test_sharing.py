"""Daemons that load one model at the same time."""

import hashlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import streamer
from streamer_app.peers import PEER
from tests.distributed.pieces import views
from tests.rigs.daemons import emptied, events, used, write_lookalike
from tests.rigs.origin import start_origin
from tests.rigs.processes import free_port, start_daemon, wait_until
from tests.rigs.tensors import assert_identical, cast, random_tensor

MiB = 1 << 20


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    """Four daemons, each of which lists them all. The last has a disk cache."""
    folder, ports = tmp_path_factory.mktemp("fleet"), [free_port() for _ in range(4)]
    peers = [word for port in ports for word in ("--peer", f"http://127.0.0.1:{port}")]
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:

        def start(port):
            cache = ["--cache-dir", folder / "cache"] if port == ports[-1] else []
            daemon = stack.enter_context(start_daemon(folder, *peers, *cache, "--port", port))
            daemon.client = streamer.Client(daemon.url)
            return daemon

        yield list(pool.map(start, ports))


@pytest.fixture
def site(daemons, tmp_path):
    """An origin with strong ETags, which keeps tensors back until `origin.gate` is set."""
    with start_origin(tmp_path) as origin:
        site = SimpleNamespace(origin=origin, folder=tmp_path, weak=False, held_from=1)

        def meddle(answer):
            tag = hashlib.sha256(answer.headers.get("ETag", "").encode()).hexdigest()
            answer.headers["ETag"] = '"1-2"' if site.weak else f'"{tag}"'
            if answer.start >= site.held_from and len(answer.body) > 1 << 16:
                answer.cut, answer.then = 0, "resume"

        origin.meddle = meddle
        yield site
    for daemon in daemons:
        if daemon.process.poll() is None:
            emptied(daemon)


def large_model():
    sizes = {f"t{n}": MiB + n for n in range(6)} | {"huge": 5 * MiB + 3, "none": 0}
    generator = torch.Generator().manual_seed(0)
    return {name: torch.rand(size, generator=generator) for name, size in sizes.items()}


def start_all(daemons, url, **options):
    [model_id] = {daemon.client.load(url, wait=False, **options).id for daemon in daemons}
    return model_id


def bytes_asked_of(origin):
    return sum(len(answer.body) for answer in origin.answers if answer.status < 300)


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("m.safetensors", {}),
        ("m.safetensors", {"dtype": "bfloat16"}),
        ("m.safetensors", {"verify": True}),
        ("m.pt", {"dtype": "bfloat16"}),
        ("m.tensors", {"verify": True}),
    ],
)
def test_one_copy_leaves_the_origin(daemons, site, file, options):
    tensors = large_model() | (views() if file == "m.pt" else {})
    streamer.save(tensors, path := site.folder / file)
    *asked, spare = daemons
    if file == "m.pt":  # Its headers lie all over the file, so nothing can be kept back.
        site.origin.gate.set()
    model_id = start_all(asked, f"{site.origin.url}/{file}", **options)
    site.origin.gate.set()
    for daemon in asked:
        expected = cast(tensors, torch.bfloat16) if "dtype" in options else tensors
        assert_identical(daemon.client.attach(model_id), expected)
        status = wait_until(lambda it=daemon: (s := it.client.status(model_id)).stats.done and s)
        assert (status.stats.tensors, status.stats.bytes) == (
            len(tensors),
            status.stats.total_bytes,
        )
    # A daemon whose first question waits for seconds on a busy machine reads a claim twice.
    assert site.origin.served < 1.8 * path.stat().st_size
    assert (spare.client.models(), used(spare)) == ([], 0)


def test_ranges_pass_on_before_the_holder_has_the_model(daemons, site):
    streamer.save(tensors := large_model(), site.folder / "m.safetensors")
    url, site.held_from = f"{site.origin.url}/m.safetensors", 30 * MiB
    first, second = (daemon.client for daemon in daemons[:2])
    model_id = first.load(url, wait=False).id
    wait_until(lambda: first.status(model_id).stats.bytes > 24 * MiB)
    site.origin.answers.clear()
    second.load(url, wait=False)
    wait_until(lambda: second.status(model_id).stats.bytes > 24 * MiB)
    assert first.status(model_id).state == "loading"
    assert not [it for it in site.origin.answers if 0 < it.start < 20 * MiB]
    site.origin.gate.set()
    assert_identical(second.attach(model_id), tensors)


def test_a_weak_version_is_shared_only_from_after_the_load_began(daemons, site):
    path, site.weak, site.held_from = site.folder / "m.safetensors", True, 24 * MiB
    url, (first, second) = f"{site.origin.url}/m.safetensors", [it.client for it in daemons[:2]]
    write_lookalike(path, 0, blocks=12)
    model_id = first.load(url, wait=False).id
    wait_until(lambda: first.status(model_id).stats.bytes > 16 * MiB)
    new = write_lookalike(path, 1, blocks=12)
    assert second.load(url, wait=False).id == model_id
    wait_until(lambda: second.status(model_id).stats.bytes > 16 * MiB)
    site.origin.gate.set()
    assert_identical(second.attach(model_id), new)


def test_a_weak_version_on_one_daemons_disk_is_never_joined_with_a_newer_one(daemons, site):
    path, site.weak, caching = site.folder / "m.safetensors", True, daemons[-1]
    url, old = f"{site.origin.url}/m.safetensors", write_lookalike(path, 0, blocks=16)
    site.origin.gate.set()
    caching.client.load(url)
    emptied(caching)
    site.origin.gate.clear()
    new = write_lookalike(path, 1, blocks=16)
    model_id = daemons[0].client.load(url, wait=False).id
    wait_until(lambda: any(it.cut == 0 for it in site.origin.answers[-1:]))
    caching.client.load(url, wait=False)
    wait_until(lambda: caching.client.status(model_id).stats.bytes)
    site.origin.gate.set()
    assert_identical(daemons[0].client.attach(model_id), new)
    assert_identical(caching.client.attach(model_id), old)


def test_a_failed_checksum_is_not_passed_on(daemons, site):
    streamer.save(large_model(), path := site.folder / "m.safetensors")
    with path.open("r+b") as file:
        file.seek(3 * MiB)
        file.write(b"damage")
    model_id = start_all(daemons[:3], f"{site.origin.url}/m.safetensors", verify=True)
    site.origin.gate.set()
    for daemon in daemons[:3]:
        status = wait_until(lambda it=daemon: (s := it.client.status(model_id)).error and s)
        assert status.error.code == streamer.IntegrityError.code


def test_a_delta_leaves_the_origin_once(daemons, site):
    site.origin.gate.set()
    tensors = {"w": random_tensor((8 * MiB,), torch.uint8, 0)}
    with streamer.Publisher(site.folder / "channel") as publisher:
        publisher.publish(tensors)
        for daemon in daemons:
            daemon.client.load(f"{site.origin.url}/channel", name="policy", follow=True)
        assert site.origin.served < 2 * 8 * MiB
        site.origin.answers.clear()
        tensors["w"][::4] = random_tensor((2 * MiB,), torch.uint8, 1)
        version = publisher.publish(tensors)
    for daemon in daemons:
        wait_until(lambda it=daemon: it.client.status("policy").version == version)
        assert_identical(daemon.client.attach("policy"), tensors)
    assert 2 * MiB < site.origin.served < 2 * 3 * MiB  # The delta has between 2 and 3 MiB.


def test_the_route_refuses_a_bad_call_and_says_nothing_of_an_unknown_model(daemons):
    assert daemons[0].call("GET", "/peers/v2/abc", headers={PEER: "{"})[0] in (400, 422)
    call = {"instance": "x", "port": 1, "began": 0, "owning": 0, "age": 0, "weak": 0, "lineage": ""}
    headers = {PEER: json.dumps(call), "Range": "bytes=0-9"}
    assert daemons[0].call("GET", "/peers/v2/abc", headers=headers) == (409, b"")


def test_the_rest_finish_with_one_killed_and_one_frozen(daemons, site):
    """This must come last, since it kills a daemon."""
    tensors = {f"t{n}": random_tensor((4 * MiB,), torch.uint8, n) for n in range(24)}
    streamer.save(tensors, site.folder / "m.safetensors")
    killed, frozen, *rest = daemons
    model_id = start_all(daemons, f"{site.origin.url}/m.safetensors")
    wait_until(lambda: bytes_asked_of(site.origin) > 40 * MiB)
    killed.process.kill()
    killed.process.wait()
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        site.origin.gate.set()
        for daemon in rest:
            assert_identical(daemon.client.attach(model_id), tensors)
            assert len({it["peer"] for it in events(daemon, "peer_failed")}) >= 2
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    assert_identical(frozen.client.attach(model_id), tensors)
