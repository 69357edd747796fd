"""Loads that overlap: sharing a transfer, cancelling, and new weights under an old name."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamer
from streamer.runtime.bridge import run_blocking
from tests.rigs.daemons import MiB, emptied, names, settled_footprint, used
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical


@pytest.mark.parametrize("how", ["unloaded", "hung up"])
async def test_eight_loads_share_one_transfer_though_the_first_is_cancelled(
    daemon, origin, sized, how
):
    path, tensors = sized("m", 24)
    origin.hold_tensors()
    client = streamer.AsyncClient(daemon.url)
    loads = []
    for n in range(8):
        url = f"{origin.url}/{path.name}?X-Amz-Signature={n}"
        loads.append(asyncio.create_task(client.load(url, name=f"m{n}")))
        while n in (0, 7) and len(await client.models()) <= n:
            await asyncio.sleep(0.01)
    if how == "unloaded":
        await client.unload("m0")
    else:
        loads[0].cancel()
    await asyncio.wait(loads[:1])
    origin.gate.set()
    first, *rest = await asyncio.gather(*loads, return_exceptions=True)
    assert isinstance(first, streamer.DaemonError if how == "unloaded" else asyncio.CancelledError)
    assert {(model.id, model.state) for model in rest} == {(rest[0].id, "ready")}
    # A range that is held back for long is asked for again.
    assert origin.served < (25 + 2 * rest[0].stats.retries) * MiB
    assert_identical(streamer.Client(daemon.url).attach("m7"), tensors)


@pytest.mark.parametrize("meanwhile", ["nothing", "both expire", "replaced"])
def test_a_joined_load_outlasts_the_first_signature(client, origin, sized, meanwhile):
    path, tensors = sized("m", 24)
    expired = "12" if meanwhile == "both expire" else "1"

    def expire_in_mid_load(answer):
        if answer.request.path[-1] in expired and answer.start > 5 * MiB:
            origin.gate.wait(60)
            answer.refuse(403)

    origin.meddle = expire_in_mid_load
    for n in "12":
        model = client.load(f"{origin.url}/{path.name}?X-Amz-Signature={n}", name=n, wait=False)
    if meanwhile == "replaced":
        sized("m", 24, seed=1)
    origin.gate.set()
    if meanwhile == "nothing":
        assert_identical(client.attach("2", id=model.id), tensors)
    else:
        with pytest.raises(streamer.SourceError if "2" in expired else streamer.IntegrityError):
            client.attach("2")


def test_a_cancelled_load_leaves_nothing(daemon, client, origin, sized):
    path, _ = sized("m", 24)
    url = f"{origin.url}/{path.name}"
    client.load(url)
    emptied(daemon)
    before, answered = settled_footprint(daemon), len(origin.answers)
    origin.hold_tensors()
    with ThreadPoolExecutor() as threads:
        waiters = [
            threads.submit(client.load, url, name="m"),
            threads.submit(client.load, url, name="m", progress=(seen := []).append),
        ]
        wait_until(lambda: len(seen) > 2 and len(origin.answers) > answered + 3)
        assert used(daemon) == 24 * MiB
        client.unload("m")
        for waiter in waiters:
            with pytest.raises(streamer.DaemonError, match="was cancelled"):
                waiter.result()
    assert (client.models(), used(daemon)) == ([], 0)
    wait_until(lambda: settled_footprint(daemon) == before)


def test_waiting_by_id_outlasts_one_of_its_names(client, origin, sized):
    path, tensors = sized("m", 3)
    origin.hold_tensors()
    client.load(f"{origin.url}/{path.name}", name="kept", wait=False)
    with ThreadPoolExecutor() as threads:
        seen = []
        model = client.load(f"{origin.url}/{path.name}", name="dropped", wait=False)
        attaching = threads.submit(client.attach, model.id)
        following = threads.submit(
            lambda: run_blocking(client._async._follow(model, seen.append)).state
        )
        wait_until(lambda: len(seen) > 2)
        client.unload("dropped")
        origin.gate.set()
        assert following.result() == "ready"
        assert_identical(attaching.result(), tensors)


def test_new_weights_take_a_name_only_once_they_are_ready(client, origin, sized):
    (old_path, old), (new_path, new) = sized("old", 3), sized("new", 3)
    client.load(old_path, name="m", pin=True)
    held = client.attach("m")
    origin.hold_tensors()
    coming = client.load(f"{origin.url}/{new_path.name}", name="m", wait=False)
    assert_identical(client.attach("m"), old)
    origin.gate.set()
    wait_until(lambda: client.status("m").id == coming.id)
    assert_identical(client.attach("m"), new)
    assert_identical(held, old)
    assert [(model.name, model.pinned) for model in client.models()] == [("m", True)]


def test_a_failed_replacement_keeps_the_old_weights(client, origin, sized):
    (old_path, old), (new_path, _) = sized("old", 3), sized("new", 3)
    client.load(old_path, name="m")
    origin.meddle = lambda answer: answer.start and answer.refuse(403)
    for progress in (None, lambda stats: None):
        with pytest.raises(streamer.SourceError):
            client.load(f"{origin.url}/{new_path.name}", name="m", progress=progress)
        assert_identical(client.attach("m"), old)


def test_the_later_request_keeps_the_name_whichever_ends_last(client, origin, sized):
    (slow_path, _), (quick_path, quick) = sized("slow", 3), sized("quick", 3)
    origin.hold_tensors()
    client.load(f"{origin.url}/{slow_path.name}", name="m", wait=False)
    client.load(quick_path, name="m")
    origin.gate.set()
    wait_until(lambda: names(client) == ["m"])
    assert_identical(client.attach("m"), quick)


def hold_headers(origin):
    """Returns the requests that wait for the origin's `gate`."""
    waiting = []
    origin.meddle = lambda answer: (waiting.append(answer), origin.gate.wait(60))
    return waiting


@pytest.mark.parametrize("stage", ["headers", "tensors"])
def test_an_overtaken_request_cannot_take_the_name_back(client, origin, sized, stage):
    (slow_path, _), (quick_path, _) = sized("slow", 3), sized("quick", 3)
    waiting = hold_headers(origin) if stage == "headers" else origin.hold_tensors()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(client.load, f"{origin.url}/{slow_path.name}", name="m")
        wait_until(lambda: waiting or client.models())
        client.load(quick_path, name="m")
        client.load(sized("other", 1)[0], name="other")
        client.unload(client.status("m").id)  # As an eviction would.
        origin.gate.set()
        with pytest.raises(streamer.errors.ConflictError, match=r"overtaken|later request"):
            slow.result()
    assert names(client) == ["other"]


def test_a_name_can_be_awaited_and_unloaded_while_its_headers_are_read(client, origin, sized):
    path, tensors = sized("m", 1)
    waiting = hold_headers(origin)
    with ThreadPoolExecutor() as threads:
        loads = [threads.submit(client.load, f"{origin.url}/{path.name}?{n}", name=n) for n in "ab"]
        wait_until(lambda: len({answer.request.path for answer in waiting}) == 2)
        attaching = threads.submit(client.attach, "a")
        client.unload("b")
        with pytest.raises(streamer.DaemonError, match="was cancelled"):
            loads[1].result()
        assert not attaching.done()
        origin.gate.set()
        assert_identical(attaching.result(), tensors)
    assert names(client) == ["a"]


def test_a_silent_origin_holds_up_no_other(client, origin, checkpoint):
    waiting = hold_headers(origin)
    with ThreadPoolExecutor(20) as threads:
        loads = [threads.submit(client.load, f"{origin.url}/{checkpoint.name}") for _ in range(20)]
        wait_until(lambda: len(waiting) >= 16)  # Reissues count too, so all have arrived by now.
        assert client.load(checkpoint).state == "ready"
        assert not any(load.done() for load in loads)
        origin.gate.set()


def test_a_name_cannot_be_another_models_id(client, sized):
    first = client.load(sized("first", 1)[0])
    assert client.load(first.source, name=first.id).id == first.id
    with pytest.raises(streamer.errors.OptionError, match="another model's id"):
        client.load(sized("second", 1)[0], name=first.id)


def test_a_model_stays_until_its_last_name_goes(client, checkpoint, tensors):
    for name in "abc":
        model = client.load(checkpoint, name=name)
    held = client.attach("a")
    client.unload("a")
    assert_identical(client.attach("b"), tensors)
    with pytest.raises(streamer.DaemonError, match="attached"):
        client.unload(model.id)
    client.unload(model.id, force=True)
    assert names(client) == []
    assert_identical(held, tensors)
