"""The state is written off the loop, in order, and before any reply that depends on it."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor, wait

from streamer_app.store.budget import MemoryBudget
from streamer_app.store.registry import Registry
from tests.rigs.processes import wait_until


def test_replies_wait_for_the_state_but_the_probe_does_not(start, checkpoint, tmp_path):
    daemon, client = start("--state-dir", tmp_path / "state")
    os.mkfifo(draft := tmp_path / "state/models.draft")  # Opening it blocks until it is read.
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(client.load, checkpoint, name="m")]
        try:
            wait_until(lambda: '"loaded"' in daemon.log.read_text())
            replies += [threads.submit(client.attach, "m"), threads.submit(client.models)]
            assert daemon.call("GET", "/healthz")[0] == 200
            assert not wait(replies, 0.3).done
        finally:
            manifest = json.loads(draft.read_text())
        assert [reply.exception() for reply in replies] == [None] * 3
    assert (manifest["version"], manifest["models"][0]["names"]) == (2, {"m": False})


async def test_changes_during_a_write_share_the_next_one():
    registry, steps, resume = Registry(MemoryBudget(0, None, 0, None)), [], asyncio.Event()

    async def write(aliases):
        steps.append("start")
        await resume.wait()
        steps.append("end")

    registry.saver.write = write
    for _ in range(400):
        registry.save()
        await asyncio.sleep(0)
    resume.set()
    await registry.wait_until_saved()
    assert steps == ["start", "end"] * 2
