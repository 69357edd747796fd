"""Running rows and keeping their results."""

import json
import math
import os
import platform
from importlib import metadata
from pathlib import Path

import torch

from .goals import GOALS
from .measure import measure
from .report import chart, goal_table, row_table
from .rig import Rig
from .rows import ROWS

_PACKAGES = {"torch", "runai-model-streamer", "tensorizer", "safetensors", "fastsafetensors"}
_CHARTED = ("gpu", "warm", "cold", "http", "https", "many")


def run_rows(keys: list[str], rounds: int, data: Path, deadline: float = math.inf) -> dict:
    rows = {}
    for key in keys:
        with Rig(data) as rig:
            try:
                row = ROWS[key](rig)
            except FileNotFoundError as error:
                left_out = {"every loader": str(error)}
                rows[key] = {"title": key, "results": {}, "left_out": left_out, "failed": []}
            else:
                rows[key] = measure(row, rounds, deadline)
        print(row_table(rows[key]), flush=True)
    goals = [goal.judge(rows[goal.row]["results"]) for goal in GOALS if goal.row in rows]
    print(goal_table(goals))
    return {"machine": _machine(), "rounds": rounds, "rows": rows, "goals": goals}


def write_results(run: dict, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n")
    charted = [run["rows"][key] for key in _CHARTED if run["rows"].get(key, {}).get("results")]
    path.with_suffix(".svg").write_text(chart(charted))
    print(f"Wrote {path} and {path.with_suffix('.svg')}")


def failures(run: dict) -> str | None:
    """An argument for `sys.exit`."""
    failed = [f"{label} ({key})" for key, row in run["rows"].items() for label in row["failed"]]
    return f"error: these did not load: {', '.join(failed)}" if failed else None


def _machine() -> dict:
    installed = {it.name.replace("_", "-"): it.version for it in metadata.distributions()}
    return {
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "packages": {name: installed.get(name) for name in sorted(_PACKAGES)},
    }
