"""A load from an nginx that caps connections: `python -m benchmarks.throttled`.

`limit_conn` refuses every request above the cap, and `limit_rate` slows each of the others. So the
least time that a load can take is known: its bytes, over the cap times that rate. The rates are
low, so that the CPU does not matter. It exits with 1 if a load takes over 1.3 times that time.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import streamer
from streamer.units import MiB
from tests.rigs.processes import start_nginx
from tests.rigs.tensors import assert_identical, random_blocks, write, write_sharded

CAPS = (4, 8, 16)
GOAL = 1.3
MODEL_BYTES = 128 * MiB
TOTAL_RATE = 32 * MiB
SHARDS = 32


def directives(cap):
    # nginx sends a second's worth at once, unless `sendfile_max_chunk` is less.
    return (
        f"limit_conn_zone $server_port zone=all:1m; limit_conn all {cap}; "
        f"limit_rate {TOTAL_RATE // cap}; sendfile_max_chunk 64k;"
    )


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    tensors = random_blocks(SHARDS, MODEL_BYTES // SHARDS)
    ideal, ratios = MODEL_BYTES / TOTAL_RATE, []
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        models = {
            "one file": write(tensors, root / "model.safetensors"),
            f"{SHARDS} shards": write_sharded(tensors, root / "sharded", SHARDS),
        }
        streamer.load(models["one file"])  # So that no import is timed.
        for file in root.rglob("*"):
            os.utime(file, (1e9, 1e9))  # A load waits for a file that was written this second.
        print("| limit_conn | Model | Ideal, s | Took, s | Ratio | Retries |")
        print("| --- | --- | --- | --- | --- | --- |")
        for cap in CAPS:
            (folder := root / f"nginx-{cap}").mkdir()
            with start_nginx(folder, root, directives(cap)) as nginx:
                for name, path in models.items():
                    url, stats = f"{nginx.url}/{path.relative_to(root)}", []
                    started = time.perf_counter()
                    loaded = streamer.load(url, progress=stats.append)
                    seconds = time.perf_counter() - started
                    assert_identical(loaded, tensors)
                    ratios.append(seconds / ideal)
                    figures = f"{ideal:.2f} | {seconds:.2f} | {ratios[-1]:.2f}"
                    print(f"| {cap} | {name} | {figures} | {stats[-1].retries} |", flush=True)
    print(f"\nThe worst ratio is {max(ratios):.2f}, and the goal is at most {GOAL}.")
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
