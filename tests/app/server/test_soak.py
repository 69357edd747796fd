"""Random operations, 16 at a time. `SOAK_OPERATIONS=1000` and `SOAK_SEED` make a longer run."""

import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import streamer
from tests.rigs.daemons import MiB, emptied, holder, settled_footprint, used
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical, cast, small_model, write

OPERATIONS = int(os.environ.get("SOAK_OPERATIONS", "150"))
SEED = int(os.environ.get("SOAK_SEED", "0"))
BUDGET = 16 * MiB
# What another client's unload, or a full budget, may cause. Anything else is a fault.
EXPECTED = {"model_not_found", "conflict", "out_of_memory"}


class Soak:
    def __init__(self, daemon, origin, folder):
        self.daemon, self.client = daemon, streamer.Client(daemon.url)
        self.sources, self.expected = [], {}
        for seed in range(6):  # Fine-tunes: equal shapes, other values.
            tensors = small_model(seed, layers=6)
            path = write(tensors, folder / f"{seed}.safetensors")
            self.sources.append(f"{origin.url}/{path.name}" if seed % 2 else path)
            self.expected |= {(seed, None): tensors, (seed, torch.half): cast(tensors, torch.half)}
        self.ids = {}
        for seed, dtype in self.expected:
            self.ids[self.client.load(self.sources[seed], dtype=dtype).id] = seed, dtype

    def run(self, seeds):
        with ThreadPoolExecutor(16) as threads:
            return Counter(threads.map(self.operate, seeds))

    def operate(self, seed):
        dice = random.Random(seed)
        kinds = [self.load, self.attach, self.via, self.unload, self.cancel, self.killed]
        (kind,) = dice.choices(kinds, [5, 5, 3, 2, 3, 1])
        try:
            kind(dice.choice("abcd"), *dice.choice(list(self.expected)))
            return kind.__name__
        except streamer.StreamerError as error:
            assert error.code in EXPECTED, (error, self.faults())
            return error.code
        finally:
            assert used(self.daemon) <= BUDGET

    def faults(self):
        return [it for it in self.daemon.log.read_text().splitlines() if '"level": "error"' in it]

    def load(self, name, seed, dtype):
        model = self.client.load(self.sources[seed], name=name, dtype=dtype)
        assert_identical(self.client.attach(model.id), self.expected[seed, dtype])

    def attach(self, name, *_):
        model_id = self.client.status(name).id
        got = self.client.attach(name, id=model_id)
        assert_identical(got, self.expected[self.ids[model_id]])
        got["layers.0.weight"].zero_()

    def via(self, _, seed, dtype):
        got = streamer.load(self.sources[seed], dtype=dtype, via=self.client)
        assert_identical(got, self.expected[seed, dtype])

    def unload(self, name, seed, _):
        self.client.unload(name, force=bool(seed % 2))

    def cancel(self, name, seed, dtype):
        model = self.client.load(self.sources[seed], name=name, dtype=dtype, wait=False)
        self.client.unload(model.id, force=True)

    def killed(self, name, *_):
        with holder(self.daemon, name):
            pass


@pytest.mark.timeout(180 + OPERATIONS)
@pytest.mark.parametrize("store", ["memfd", "state-dir"])
def test_soak(start, origin, tmp_path, store):
    state = ["--state-dir", tmp_path / "state"] * (store == "state-dir")
    daemon, _ = start("--host-memory", str(BUDGET), *state)
    process = psutil.Process(daemon.process.pid)
    soak = Soak(daemon, origin, tmp_path)
    emptied(daemon)
    before, memory_before = settled_footprint(daemon), process.memory_info().rss
    outcomes = soak.run(range(SEED * OPERATIONS, (SEED + 1) * OPERATIONS))
    emptied(daemon)
    wait_until(lambda: settled_footprint(daemon) == before)
    growth = process.memory_info().rss - memory_before
    print(f"{dict(outcomes)}; descriptors and threads {before}; memory grew {growth / MiB:.1f} MiB")
    assert outcomes.keys() >= {"load", "attach", "via", "cancel", "killed"}
    assert growth < 32 * MiB
    assert not [it for it in process.memory_maps() if "streamer-" in os.path.basename(it.path)]
    assert not list(tmp_path.glob("state/*.weights"))
    assert soak.faults() == []
