"""Compare streamer with its peers: `python -m benchmarks [ROW...]`."""

import argparse
import sys
from pathlib import Path

import torch

from .checkpoints import DEFAULT_FOLDER
from .rows import ROWS
from .suite import failures, run_rows, write_results

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER, help="for 10 GB of checkpoints")
parser.add_argument("--json", type=Path, default=Path("build/benchmark.json"))
arguments = parser.parse_args()
if unknown := set(arguments.rows) - set(ROWS):
    parser.error(f"there is no row {unknown.pop()!r}")
possible = [key for key in ROWS if key != "gpu" or torch.cuda.is_available()]
run = run_rows(arguments.rows or possible, arguments.rounds, arguments.data)
write_results(run, arguments.json)
sys.exit(failures(run))
