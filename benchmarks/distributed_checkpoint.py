"""Dense as 4 ranks save it, loaded in one process: `python -m benchmarks.distributed_checkpoint`.

The contenders take turns, each in a fresh process, on warm files. Every load's bytes are checked.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

from tests.formats.distributed import placed, rows

from . import checkpoints
from .measure import Contender, Row, measure
from .torchrun import launch
from .trial import set_page_cache

RANKS = 4
OURS, PEER, SAFETENSORS = "streamer", "dcp.load", "streamer on safetensors"
GOALS = {PEER: 3.0, SAFETENSORS: 0.7}
"""How many times as fast as each of these streamer must be."""


def rank_main(folder, original):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    dcp.save(placed(rows(load_file(original)), mesh), checkpoint_id=folder)


def saved_by_ranks(original: Path) -> Path:
    folder = original.with_name(f"{original.stem}-by-{RANKS}-ranks")
    if not folder.exists():
        (partial := checkpoints.partial_path(folder, os.getpid())).mkdir()
        try:
            launch(RANKS, "benchmarks.distributed_checkpoint", partial, str(original))
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=16, help="122 MB each")
    parser.add_argument("--no-collect", action="store_true", help="time the imports' garbage too")
    arguments = parser.parse_args()
    original = checkpoints.dense(layers=arguments.layers)
    folder = saved_by_ranks(original)
    for file in folder.iterdir():
        set_page_cache(file, warm=True)
    options = {"collect": not arguments.no_collect}
    contenders = [
        Contender(OURS, "ours", "ours", folder, original, options),
        Contender(PEER, "peer", "torch_distributed", folder, original, options),
        Contender(SAFETENSORS, "ours", "ours", original, original, options),
    ]
    row = measure(Row(f"Dense, saved by {RANKS} ranks", contenders), arguments.rounds)
    if row["failed"]:
        sys.exit(f"no figures: {row['left_out']}")
    speeds = {label: it["gbps"] for label, it in row["results"].items()}
    ratios = {label: speeds[OURS] / speeds[label] for label in GOALS}
    print(json.dumps(row | {"ratios": ratios, "goals": GOALS}, indent=2))
    if missed := [label for label, least in GOALS.items() if ratios[label] < least]:
        sys.exit(f"the goal against {' and '.join(missed)} was missed")


if __name__ == "__main__":
    main()
