"""Kills caching loads at random moments, and checks every tensor afterwards.

python -m tests.sources.cache.crash [KILLS [SEED]]
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch

import streamer
from streamer.units import MiB
from tests.rigs.origin import start_origin
from tests.rigs.tensors import assert_identical, write_sharded
from tests.sources.cache.rig import disk_bytes, extents, go_down, model

BOUND = 60 * MiB  # Room for one version of the model, so that kills land in evictions too.


def start_load(url, config):
    """Forked, since a fresh interpreter would spend its whole life importing torch."""
    if pid := os.fork():
        return pid
    try:
        streamer.load(url, config=config)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def run(folder, origin, kills, chance):
    cache, url = folder / "cache", f"{origin.url}/m/"
    config = streamer.Config(cache_dir=cache, cache_bytes=BOUND, retries=0)
    versions = [model(seed, mib=48) for seed in (0, 1)]
    for number, tensors in enumerate(versions):
        write_sharded(tensors, folder / f"v{number}")
    streamer.load(folder / "v0")
    killed = torn = offline = current = 0
    longest = 0.5
    while killed < kills:
        current = 1 - current
        (folder / "m").unlink(missing_ok=True)
        (folder / "m").symlink_to(f"v{current}")
        if chance.random() < 0.3:
            shutil.rmtree(cache, ignore_errors=True)
        pid = start_load(url, config)
        time.sleep(delay := chance.uniform(0, longest))
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
        assert status in (0, signal.SIGKILL)
        killed += status != 0
        longest = longest * 1.1 if status else delay
        torn += any(p.stat().st_size != int(p.name.split("-")[1]) for p in extents(cache))
        assert disk_bytes(cache) <= BOUND

        # Without the origin: one whole version, or an error.
        go_down(origin)
        try:
            with warnings.catch_warnings(action="ignore"):
                got = streamer.load(url, config=config)
        except streamer.SourceError:
            pass
        else:
            offline += 1
            assert_identical(got, versions[torch.equal(got["t0"], versions[1]["t0"])])
        origin.meddle = lambda answer: None
        with warnings.catch_warnings(action="error", category=streamer.errors.StreamerWarning):
            assert_identical(streamer.load(url, config=config), versions[current])
        origin.answers.clear()
    print(f"{killed} kills, {torn} in mid-write; {offline} loads without the origin; none wrong")


def main(kills=50, seed=0):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, start_origin(Path(folder)) as origin:
        run(Path(folder), origin, kills, random.Random(seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
