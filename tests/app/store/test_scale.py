"""The work for one load or one watcher does not grow with the models and the watchers."""

import asyncio
import json
import sys
import threading
import time
from collections import Counter
from functools import partial

from streamer.devices import HOST
from streamer.resident.segments import FileSegment
from streamer_app.server import events
from streamer_app.server.rights import ALL_RIGHTS
from streamer_app.server.view import View
from streamer_app.store import state
from streamer_app.store.budget import Allocation, MemoryBudget
from streamer_app.store.evictor import Evictor
from streamer_app.store.model import Alias, Model, ModelInfo
from streamer_app.store.registry import Registry


def new_model(number, allocation=None):
    plain = {"source": "s", "origin": "o", "device": "cpu", "gpu_uuid": None, "verified": False}
    info = ModelInfo(id=f"id{number}", bytes=64, tensors=0, **plain)
    return Model(info=info, tier="host", allocation=allocation)


async def test_500_models_in_a_state_folder(tmp_path, monkeypatch):
    folder, registry = state.StateDir(tmp_path), Registry(MemoryBudget(500 * 64, None, 0, None))
    evictor, record, encoders = Evictor(registry, folder), state._record, []
    registry.saver.write = partial(folder.write, [])
    monkeypatch.setattr(
        state, "_record", lambda *it: encoders.append(threading.current_thread()) or record(*it)
    )

    async def load(number, nbytes=64):
        """For the first and the last loads, returns the calls that the store made on the loop."""
        calls = Counter()
        allocation = Allocation(device=HOST, nbytes=nbytes, size=64)
        if not 10 <= number < 490:
            sys.setprofile(lambda frame, *_: calls.update(["/store/" in frame.f_code.co_filename]))
        try:
            await evictor.admit(None, allocation, "it", "name")
            evictor.allocate(allocation)
            allocation.table = b"[]"
            assert registry.live(f"id{number}") is None
            registry.add_alias(new_model(number, allocation), f"m{number}", number)
            await registry.wait_until_saved()
        finally:
            sys.setprofile(None)
        return calls[True]

    calls = [await load(number) for number in range(500)]
    assert 0 < max(calls[-10:]) <= 1.5 * min(calls[:10])
    assert len(encoders) == 500 and threading.current_thread() not in encoders

    lent, is_lent = [], FileSegment.is_lent
    monkeypatch.setattr(FileSegment, "is_lent", lambda it: lent.append(it) or is_lent(it))
    await load(500)
    assert len(lent) <= 2
    assert await load(501, 400 * 64) < 400 * calls[0]
    kept = json.loads((tmp_path / "models.json").read_text())["models"]
    assert [name for it in kept for name in it["names"]] == [f"m{n}" for n in range(401, 502)]
    registry.evict(registry.models)
    await registry.wait_until_freed()
    await registry.wait_until_saved()


async def test_evicting_400_models_lets_other_requests_in(monkeypatch):
    registry, steps = Registry(MemoryBudget(400 * 64, None, 0, None)), []
    for number in range(400):
        registry.budget.add(allocation := Allocation(device=HOST, nbytes=64, size=64))
        registry.add_alias(new_model(number, allocation), f"m{number}", number)
    monkeypatch.setattr("streamer_app.store.registry.event", lambda *_, **__: steps.append("e"))
    registry.evict(registry.models)
    assert registry.models == []
    freed = asyncio.create_task(registry.wait_until_freed())
    while not freed.done():
        steps.append(" ")
        await asyncio.sleep(0)
    batches = list(map(len, "".join(steps).split()))
    assert sum(batches) == 400 and max(batches) <= 20
    assert registry.budget.used(HOST.name) == 0


async def test_1000_watchers_share_each_status_and_take_turns(monkeypatch):
    registry, computed, status = Registry(MemoryBudget(0, None, 0, None)), [], Alias.status
    alias, feed = registry.add_alias(new_model(0), "m", 1), events.Events(registry)
    monkeypatch.setattr(Alias, "status", lambda it: computed.append(it) or status(it))
    monkeypatch.setattr(events, "_MOST_PER_SECOND", 5000)
    lines, began = [], time.monotonic()

    async def watch():
        async for line in feed.follow(View(registry, ALL_RIGHTS), alias, "m"):
            lines.append(line)
        return json.loads(line.removeprefix(b"data:"))["state"]

    watchers = asyncio.gather(*(watch() for _ in range(1000)))
    while len(lines) < 2000:
        await asyncio.sleep(0.01)
    alias.model.allocation = Allocation(device=HOST, nbytes=64, size=64)
    alias.ended.set()
    assert set(await watchers) == {"ready"}
    seconds = time.monotonic() - began
    assert len(computed) <= 2 + 12 * seconds
    assert len(lines) <= 5000 * (seconds + 0.01)
