"""Many loads at once: which go ahead, and what those that wait say."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamer
from streamer.protocol import client as sdk
from tests.rigs.daemons import MiB
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical, write


@pytest.fixture
def busy(client, origin, sized):
    """Four remote loads that go on once the origin's gate is set, and the URL of a fifth."""
    origin.hold_tensors()
    *urls, fifth = (f"{origin.url}/{sized(name, 1)[0].name}" for name in "abcde")
    for url in urls:
        client.load(url, wait=False)
    return fifth


def test_local_loads_go_ahead_and_one_that_waits_says_so(client, origin, sized, busy):
    queued = client.load(busy, name="queued", wait=False)
    assert queued.waiting_for == "its turn, behind 4 running loads"
    assert (queued.stats.bytes, queued.stats.total_bytes) == (0, MiB)
    assert client.load(sized("small", 1)[0], dtype="float16").state == "ready"
    assert client.load(sized("large", 17)[0]).state == "ready"
    assert client.status("queued").stats.seconds == queued.stats.seconds
    opened = time.perf_counter()
    origin.gate.set()
    client.attach("queued")
    done = client.status("queued")
    assert done.waiting_for is None
    assert done.stats.seconds - queued.stats.seconds < time.perf_counter() - opened


@pytest.mark.parametrize("how", ["via", "client"])
def test_a_bar_says_why_it_stands_still(client, origin, busy, capsys, monkeypatch, how):
    monkeypatch.setattr(sdk, "_NOTICE_SECONDS", 0)
    said = []
    with ThreadPoolExecutor() as threads:
        if how == "via":
            loading = threads.submit(streamer.load, busy, via=client, progress=True)
        else:
            loading = threads.submit(client.load, busy, progress=True)
        wait_until(lambda: said.append(capsys.readouterr().err) or "its turn" in "".join(said))
        origin.gate.set()
        loading.result()
    assert "waiting for its headers" in "".join(said)


def test_a_failure_is_listed_until_that_load_succeeds(daemon, client, origin, checkpoint):
    def failures():
        return [it for it in daemon.call("GET", "/activity")[1]["failures"] if it["source"] == url]

    url = f"{origin.url}/{checkpoint.name}"
    origin.meddle = lambda answer: answer.start and answer.refuse(403)
    for _ in range(2):
        with pytest.raises(streamer.SourceError):
            client.load(f"{url}?X-Amz-Signature=SECRET", name="m")
    assert [(it["name"], it["error"]["code"]) for it in failures()] == [("m", "source_denied")]
    assert client.models() == [] and "SECRET" not in repr(failures())
    origin.meddle = lambda answer: None
    client.load(url, name="m")
    assert failures() == []


async def test_200_requests_for_one_model_all_succeed(start, origin, sized):
    """Even while other loads fill `--max-loads`, and while the origin holds them all up at once."""
    daemon, client = start("--max-loads", "2")
    tensors, (other, _) = {"w": torch.arange(32)}, sized("other", 1)
    path = write(tensors, other.with_name("m.safetensors"))
    url, via = f"{origin.url}/{path.name}", streamer.AsyncClient(daemon.url)
    client.load(url)
    origin.meddle = lambda answer: (
        (answer.start or answer.path == "/m.safetensors") and origin.gate.wait(60)
    )
    for dtype in ("float16", "bfloat16"):
        client.load(f"{origin.url}/{other.name}", dtype=dtype, wait=False)
    with pytest.raises(streamer.errors.BusyError):
        client.load(other)
    loads = asyncio.gather(*(streamer.aload(url, via=via) for _ in range(200)))
    while not loads.done() and not origin.gate.is_set():
        await asyncio.sleep(0.05)
        if [it["requests"] for it in daemon.call("GET", "/activity")[1]["pending"]] == [200]:
            origin.gate.set()
    for got in await loads:
        assert_identical(got, tensors)
