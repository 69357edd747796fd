"""Our figures beside an earlier commit's: `python -m benchmarks.against COMMIT [ROW...]`.

Both versions run this benchmark's loaders, in turn, so that the machine's noise falls on both.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tests.rigs.processes import ROOT

from .checkpoints import DEFAULT_FOLDER
from .launcher import Launcher
from .measure import RowResults
from .rig import Rig
from .rows import ROWS


def check_out(commit: str, folder: Path) -> Path:
    """That commit's packages under this benchmark, with its `idle.py`, which uses internals."""
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")
    command = ["git", "archive", commit, "streamer", "app", "benchmarks/idle.py"]
    archive = subprocess.check_output(command, cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    (folder / "app").rename(folder / "streamer_app")
    return folder


def compare(key: str, roots: list[Path], rounds: int, data: Path, collect: bool) -> list[dict]:
    """One summary for each root."""
    with ExitStack() as held:
        sides, rig = [], held.enter_context(Rig(data))
        for root in roots:
            rig.root = root
            row = ROWS[key](rig)
            ours = [it for it in row.contenders if it.role == "ours"]
            ours = [replace(it, options=it.options | {"collect": collect}) for it in ours]
            row = replace(row, contenders=ours)
            sides.append((RowResults(row), held.enter_context(Launcher(2, root))))
        for turn in range(rounds):
            for number in range(len(row.contenders)):
                for results, launcher in sides[:: -1 if turn % 2 else 1]:
                    results.run_trial(results.row.contenders[number], launcher)
        return [results.summary() for results, _ in sides]


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--no-collect", action="store_true", help="time the imports' garbage too")
    asked = parser.parse_args()
    print(
        f"| Row | Loader | This, ms | {asked.commit}, ms | Ratio |\n| --- | --- |" + " ---: |" * 3
    )
    with tempfile.TemporaryDirectory() as folder:
        roots = [ROOT, check_out(asked.commit, Path(folder))]
        for key in asked.rows or [key for key in ROWS if key not in ("gpu", "reserve")]:
            new, old = compare(key, roots, asked.rounds, asked.data, not asked.no_collect)
            if left_out := new["left_out"] | old["left_out"]:
                return f"error: these did not load: {left_out}"
            for label, ours in new["results"].items():
                theirs = old["results"][label]
                figures = f"{_spread(ours)} | {_spread(theirs)}"
                ratio = ours["seconds"] / theirs["seconds"]
                print(f"| {key} | {label} | {figures} | {ratio:.2f} |", flush=True)
    return None


def _spread(result: dict) -> str:
    least, most = (result["bytes"] / result[it] / 1e6 for it in ("gbps_most", "gbps_least"))
    return f"{result['seconds'] * 1e3:.1f} ({least:.1f} to {most:.1f})"


if __name__ == "__main__":
    sys.exit(main())
