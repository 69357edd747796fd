"""Running a benchmark's `rank_main` on real ranks, and what they measure with."""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

from streamer.runtime.capacity import resident_memory
from tests.distributed.launch import torchrun


def launch(ranks, module, folder, *arguments):
    """What `module.rank_main(folder, *arguments)` returns on each rank."""
    # Or malloc would keep what one run frees, and hide the next one's peak.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    code, output = torchrun(ranks, "-m", __name__, module, folder, json.dumps(arguments))
    if code:
        raise SystemExit(output)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def watched(function):
    """Its result, its seconds, and how far the resident set rose while it ran."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before, started = resident_memory().now, time.perf_counter()
    result = function()
    return result, time.perf_counter() - started, resident_memory().high_water - before


if __name__ == "__main__":
    module, folder, arguments = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    dist.init_process_group("gloo")
    report = import_module(module).rank_main(folder, *arguments)
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
