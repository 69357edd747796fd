"""Compare streamer with its peers: `python -m benchmarks [ROW...]`."""

import argparse
import os
import sys
from pathlib import Path

import torch

from .checkpoints import DEFAULT_FOLDER
from .rows import ROWS
from .scenarios import SCENARIOS, run_scenario
from .suite import failures, run_rows, write_results

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS | SCENARIOS)}")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER, help="for 20 GB of checkpoints")
parser.add_argument("--json", type=Path, default=Path("build/benchmark.json"))
arguments = parser.parse_args()
if unknown := set(arguments.rows) - set(ROWS | SCENARIOS):
    parser.error(f"there is no row {unknown.pop()!r}")
possible = [key for key in ROWS if key != "gpu" or torch.cuda.is_available()]
keys = arguments.rows or [*possible, *SCENARIOS]
os.environ["STREAMER_BENCH_DATA"] = str(arguments.data.absolute())
run = run_rows([key for key in keys if key in ROWS], arguments.rounds, arguments.data)
run["scenarios"] = {key: run_scenario(key) for key in keys if key in SCENARIOS}
write_results(run, arguments.json)
sys.exit(failures(run))
