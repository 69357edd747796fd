"""Running contenders in turn, each in a fresh process, and summing up their trials."""

import math
import mmap
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from .fingerprint import fingerprint
from .launcher import Launcher

NO_TIME = "no time was left"
TO_RETURN = ", to the return"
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
    long_shot: bool = False
    """Unlikely to win or costly to set up, so it goes last when time is limited."""


@dataclass(frozen=True)
class Row:
    title: str
    contenders: list[Contender]
    warm: bool = True
    twice: bool = False
    """Each trial also times a second load in the same process."""
    dtype: torch.dtype | None = None
    """What the contenders must cast the file's tensors to."""
    trial_seconds: float = 60
    touch_bytes: int = 6 << 30
    """How much free memory is touched before each trial."""


def installed(loader: str) -> bool:
    return loader not in _PACKAGES or find_spec(_PACKAGES[loader]) is not None


class RowResults:
    """A row's trials so far. One contender's failure costs only its own figures."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.left_out = {
            it.label: "not installed" for it in row.contenders if not installed(it.loader)
        }
        self._first: dict[str, list[dict]] = {it.label: [] for it in row.contenders}
        self._second: dict[str, list[dict]] = {it.label: [] for it in row.contenders}
        self._wrong: set[str] = set()

    def run_trial(self, contender: Contender, launcher: Launcher, deadline=math.inf) -> str:
        """Returns how it went, in a few words. `deadline` is on `time.monotonic`."""
        row, label = self.row, contender.label
        launcher.fill()
        seconds = min(row.trial_seconds, deadline - time.monotonic())
        if seconds <= 0:
            return NO_TIME
        spec = {
            "loader": contender.loader,
            "source": str(contender.source),
            "options": contender.options,
            "file": contender.file and str(contender.file),
            "warm": row.warm,
            "twice": row.twice,
        }
        outcome = launcher.run(spec, seconds, lambda: touch_free_memory(row.touch_bytes))
        original = contender.file and contender.file.with_suffix(".safetensors")
        if original and any(
            load["fingerprint"] != _fingerprint_of(original, row.dtype) for load in outcome.loads
        ):
            self._wrong.add(label)
            self.left_out[label] = "it gave wrong bytes"
            return self.left_out[label]
        self._first[label] += outcome.loads[:1]
        self._second[label] += outcome.loads[1:]
        if outcome.timed_out and seconds < row.trial_seconds:  # No fault of the contender's.
            return NO_TIME
        if outcome.error:
            keeps_first = outcome.loads and not contender.needed
            self.left_out[f"{label}, second load" if keeps_first else label] = outcome.error
            return outcome.error
        return ", then ".join(f"{load['seconds']:.4f} s" for load in outcome.loads)

    def summary(self, untried: str = NO_TIME) -> dict:
        results, left_out, failed = {}, dict(self.left_out), []
        for it in self.row.contenders:
            if it.label not in left_out and self._first[it.label]:
                results[it.label] = _summary(it, self._first[it.label])
                if laps := [t for t in self._first[it.label] if "lap_seconds" in t]:
                    lap = _summary(it, [t | {"seconds": t["lap_seconds"]} for t in laps])
                    unknown = {"cpu_seconds_per_gb": None, "peak_bytes": None}
                    results[f"{it.label}{TO_RETURN}"] = lap | unknown
                if second := self._second[it.label]:
                    # The high-water mark is the whole process's, so it says nothing of this load.
                    results[it.label]["second_load"] = _summary(it, second) | {"peak_bytes": None}
                continue
            left_out.setdefault(it.label, untried)
            if it.needed or (it.label in self._wrong and it.role != "peer"):
                failed.append(it.label)
        peers = {it.loader for it in self.row.contenders if it.role == "peer"}
        measured = {it.loader for it in self.row.contenders if it.label in results}
        return {
            "title": self.row.title,
            "results": results,
            "left_out": left_out,
            "failed": failed,
            "missing_peers": sorted(peers - measured),
        }


def measure(row: Row, rounds: int) -> dict:
    results = RowResults(row)
    with Launcher(2) as launcher:
        for contender in row.contenders * rounds:
            if contender.label not in results.left_out:
                results.run_trial(contender, launcher)
    return results.summary()


def row_not_run(key: str, why: str, failed: bool = False) -> dict:
    return {
        "title": key,
        "results": {},
        "left_out": {"every loader": why},
        "failed": ["every loader"] if failed else [],
        "missing_peers": [],
    }


def touch_free_memory(nbytes: int = 6 << 30) -> None:
    """A virtual machine may charge for the first touch of free pages, whoever makes it."""
    with mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as region:
        region.madvise(mmap.MADV_HUGEPAGE)
        threads = min(8, os.cpu_count())
        with ThreadPoolExecutor(threads) as pool:
            pieces = np.array_split(np.frombuffer(region, np.uint8)[:: mmap.PAGESIZE], threads)
            list(pool.map(lambda piece: piece.fill(1), pieces))
        del pieces


@cache
def _fingerprint_of(original: Path, dtype: torch.dtype | None) -> int:
    return fingerprint({name: it.to(dtype or it.dtype) for name, it in load_file(original).items()})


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
        "timed_imports": max(trial["timed_imports"] for trial in trials),
    }
