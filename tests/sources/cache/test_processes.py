"""The cache between processes, some of which die."""

import subprocess
import sys
from pathlib import Path

from tests.rigs.tensors import assert_identical, write
from tests.sources.cache.rig import fetched, model

ROOT = Path(__file__).parents[3]


def test_a_process_that_exits_at_once_has_kept_everything(load, origin, tmp_path, cache):
    write(model(), tmp_path / "m")
    program = (
        "import os, sys, streamer\n"
        "streamer.load(sys.argv[1], config=streamer.Config(cache_dir=sys.argv[2]))\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, f"{origin.url}/m", cache], check=True)
    assert fetched(origin) > 0
    assert_identical(load(f"{origin.url}/m"), model())
    assert fetched(origin) == 0


def test_kills_at_random_moments():
    command = [sys.executable, "-m", "tests.sources.cache.crash", "8", "1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("8 kills")
