"""Running rows and keeping their results."""

import json
import os
import platform
from importlib import metadata
from pathlib import Path

import torch

from .goals import GOALS
from .measure import measure, row_not_run
from .report import chart, goal_table, row_table
from .rig import Rig
from .rows import ROWS

_PACKAGES = (
    *("cuda-bindings", "fastsafetensors", "instanttensor", "runai-model-streamer"),
    *("safetensors", "tensorizer", "torch"),
)
_CHARTED = ("gpu", "warm", "cold", "http", "https", "many")
_STAND_IN = "Stand-in (not a GPU)"


def run_rows(keys: list[str], rounds: int, data: Path) -> dict:
    rows, machine = {}, describe_machine()
    notice = stand_in_notice(machine)
    for key in keys:
        with Rig(data) as rig:
            try:
                row = ROWS[key](rig)
            except FileNotFoundError as error:
                rows[key] = row_not_run(key, str(error))
            else:
                rows[key] = with_notice(measure(row, rounds), notice if key == "gpu" else None)
        print(row_table(rows[key]), flush=True)
    goals = [
        goal.judge(rows[goal.row], {}, rehearsal=bool(notice) and goal.row == "gpu")
        for goal in GOALS
        if goal.row in rows
    ]
    print(goal_table(goals))
    return {"machine": machine, "rounds": rounds, "rows": rows, "goals": goals}


def stand_in_notice(machine: dict) -> str | None:
    return "stand-in driver: these are no GPU's figures" if machine["gpu"] == _STAND_IN else None


def with_notice(row: dict, notice: str | None) -> dict:
    """Put the notice in the title, so that it goes wherever the table or chart is copied."""
    return row | {"title": f"{row['title']} ({notice})"} if notice else row


def write_json(run: dict, path: Path) -> None:
    """Replace the file atomically, so that a kill leaves its previous version whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(run, indent=1) + "\n")
    partial.replace(path)


def write_results(run: dict, path: Path, charted: tuple[str, ...] = _CHARTED) -> None:
    write_json(run, path)
    rows = [run["rows"][key] for key in charted if run["rows"].get(key, {}).get("results")]
    path.with_suffix(".svg").write_text(chart(rows))
    print(f"Wrote {path} and {path.with_suffix('.svg')}")


def failures(run: dict) -> str | None:
    """An argument for `sys.exit`."""
    failed = [f"{label} ({key})" for key, row in run["rows"].items() for label in row["failed"]]
    if failed:
        return f"error: these did not load: {', '.join(failed)}"
    failed = [key for key, it in run.get("scenarios", {}).items() if it["status"]]
    return f"error: these failed, or missed a goal: {', '.join(failed)}" if failed else None


def describe_machine() -> dict:
    return {
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in _PACKAGES},
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
