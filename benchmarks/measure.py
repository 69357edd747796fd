"""Running contenders in turn, each in a fresh process, and summing up their trials."""

import json
import math
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from .trial import fingerprint

_TRIAL_SECONDS, _SHORTEST_TRIAL = 60, 15
_PACKAGES = {
    "runai": "runai_model_streamer",
    "tensorizer": "tensorizer",
    "fastsafetensors": "fastsafetensors",
    "instanttensor": "instanttensor",
}


@dataclass(frozen=True)
class Contender:
    label: str
    role: str
    """`ours`, `peer` or `floor`."""
    loader: str
    source: str | Path
    file: Path | None
    """What to warm in, or drop from, the page cache."""
    options: dict = field(default_factory=dict)
    needed: bool = True
    """The run fails if this one cannot load."""


@dataclass(frozen=True)
class Row:
    title: str
    contenders: list[Contender]
    warm: bool = True


def installed(loader: str) -> bool:
    return loader not in _PACKAGES or find_spec(_PACKAGES[loader]) is not None


class WrongBytesError(RuntimeError):
    pass


def measure(row: Row, rounds: int, deadline: float = math.inf) -> dict:
    """One contender's failure costs only its own figures. `deadline` is on `time.monotonic`."""
    trials: dict[str, list[dict]] = {contender.label: [] for contender in row.contenders}
    left_out = {c.label: "not installed" for c in row.contenders if not installed(c.loader)}
    failed = []
    for contender in row.contenders * rounds:
        label, seconds = contender.label, min(_TRIAL_SECONDS, deadline - time.monotonic())
        if label in left_out or (seconds < _SHORTEST_TRIAL and trials[label]):
            continue
        try:
            if seconds < _SHORTEST_TRIAL:
                raise RuntimeError("no time was left")
            trials[label].append(_trial(contender, row.warm, seconds))
        except RuntimeError as error:
            left_out[label] = str(error)
            if contender.needed or (
                isinstance(error, WrongBytesError) and contender.role != "peer"
            ):
                failed.append(label)
    results = {
        c.label: _summary(c, trials[c.label]) for c in row.contenders if c.label not in left_out
    }
    return {"title": row.title, "results": results, "left_out": left_out, "failed": failed}


def _trial(contender: Contender, warm: bool, seconds: float = _TRIAL_SECONDS) -> dict:
    spec = {
        "loader": contender.loader,
        "source": str(contender.source),
        "options": contender.options,
        "file": contender.file and str(contender.file),
        "warm": warm,
    }
    command = ["timeout", "--signal=KILL", f"{seconds:.0f}", sys.executable]
    command += ["-m", "benchmarks.trial", json.dumps(spec)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stderr=log, cwd=Path(__file__).parents[1], **pipes) as process,
    ):
        if "ready\n" in process.stdout:
            touch_free_memory()
        output, _ = process.communicate("go\n")
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"status {process.returncode}: {log.read().strip()[-400:]}")
    figures = json.loads(output.splitlines()[-1])
    original = contender.file and contender.file.with_suffix(".safetensors")
    if original and figures["fingerprint"] != _fingerprint_of(original):
        raise WrongBytesError("it gave wrong bytes")
    return figures


def touch_free_memory() -> None:
    """A virtual machine may charge for the first touch of free pages, whoever makes it."""
    with mmap.mmap(-1, 6 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as region:
        region.madvise(mmap.MADV_HUGEPAGE)
        lanes = min(8, os.cpu_count())
        with ThreadPoolExecutor(lanes) as pool:
            pieces = np.array_split(np.frombuffer(region, np.uint8)[:: mmap.PAGESIZE], lanes)
            list(pool.map(lambda piece: piece.fill(1), pieces))
        del pieces


@cache
def _fingerprint_of(original: Path) -> int:
    return fingerprint(load_file(original))


def _summary(contender: Contender, trials: list[dict]) -> dict:
    nbytes = trials[0]["bytes"]
    seconds = [trial["seconds"] for trial in trials]
    cpu = statistics.median(trial["cpu_seconds"] for trial in trials) / nbytes * 1e9
    elsewhere = contender.loader == "daemon_load"  # The timed process only waits for another.
    return {
        "rounds": len(trials),
        "role": contender.role,
        "bytes": nbytes,
        "seconds": statistics.median(seconds),
        "gbps": nbytes / statistics.median(seconds) / 1e9,
        "gbps_least": nbytes / max(seconds) / 1e9,
        "gbps_most": nbytes / min(seconds) / 1e9,
        "cpu_seconds_per_gb": None if elsewhere else cpu,
        "peak_bytes": None if elsewhere else max(trial["peak_bytes"] for trial in trials),
    }
