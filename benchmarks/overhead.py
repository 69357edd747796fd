"""The CPU time that a GPU load takes beside its reads and copies: `make bench-overhead`.

It runs on the stand-in driver, with queued work dropped and reads of tensors skipped. So these are
our own overheads, and no GPU's speed.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import streamer
from tests.rigs.processes import ROOT
from tests.standin import counters

from .checkpoints import Shapes, dense_shapes, header_for, many_shapes

DENSE_MS, CHUNK_US, MANY_RATIO = 25, 60, 1.5
_QUICK_LOADS = 15

Load = Callable[[], object]


class Checkpoints:
    """Makes hollow files, and has every read of their tensors return at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start = 0
        self._preadv, os.preadv = os.preadv, self._skipping

    def make(self, shapes: Shapes) -> Path:
        """The latest one is the one that may be loaded."""
        path, (header, nbytes) = self._folder / "model.safetensors", header_for(shapes)
        self._start = path.write_bytes(header)
        os.truncate(path, self._start + nbytes)
        return path

    def _skipping(self, fd: int, buffers: list, offset: int, flags: int = 0) -> int:
        if offset < self._start and not flags:  # Flags ask whether the file is cached, and it is.
            return self._preadv(fd, buffers, offset)
        return sum(map(len, buffers))


def measure(loads: dict[str, Load], rounds: int) -> dict[str, dict]:
    """The loads in turn, after a round that pins the pool. torch's cache is empty at each start."""
    seconds: dict[str, list[float]] = {label: [] for label in loads}
    calls = {}
    for _ in range(rounds + 1):
        for label, load in loads.items():
            gc.collect()
            torch.cuda.empty_cache()
            counters.counts()
            started = time.process_time()
            result = load()
            seconds[label].append(time.process_time() - started)
            calls[label] = counters.counts()
            del result
    return {
        label: {"cpu": statistics.median(seconds[label][1:]), **summary(calls[label])}
        for label in loads
    }


def summary(calls: dict[str, int]) -> dict[str, int]:
    def total(*prefixes: str) -> int:
        return sum(count for name, count in calls.items() if name.startswith(prefixes))

    return {
        "copies": total("copies "),
        "kernels": total("kernels: "),
        "events": total("cudaEventRecord"),
        "waits": total("cudaEventSynchronize", "cudaStreamSynchronize", "cudaStreamWaitEvent"),
        "mallocs": total("cudaMalloc"),
    }


def dense_row(files: Checkpoints) -> dict:
    path = files.make(dense_shapes())
    return measure({"Dense": lambda: streamer.load(path, device="cuda")}, _QUICK_LOADS)["Dense"]


def chunk_seconds(files: Checkpoints) -> float:
    """What one more chunk costs: a tensor of 8 GiB against one of 1 GiB."""
    path = files.make({"short": (1 << 29,), "long": (1 << 32,)})
    short, long = measure(
        {
            name: lambda name=name: streamer.load(path, device="cuda", include=[name])
            for name in ("short", "long")
        },
        _QUICK_LOADS,
    ).values()
    return (long["cpu"] - short["cpu"]) / (long["copies"] - short["copies"])


def many_rows(files: Checkpoints, rounds: int) -> dict[str, dict]:
    even = many_shapes()
    odd = {name: (63, 125 + 2 * (n % 5)) for n, name in enumerate(even)}
    rows = {
        "Many, `load`": (even, plain),
        "Many, sizes not multiples of 256": (odd, plain),
        "Many, `load_into` in place": (even, in_place),
        "Many, `from_pretrained`'s transfer": (even, for_transformers),
        "Many, `transform=`": (even, transformed),
    }
    results = {}
    for label, (shapes, prepare) in rows.items():
        path = files.make(shapes)
        both = measure({it: prepare(path, shapes, it) for it in ("cuda", "cpu")}, rounds)
        results[label] = both["cuda"] | {"host_cpu": both["cpu"]["cpu"]}
    return results


def plain(path: Path, shapes: Shapes, device: str) -> Load:
    return lambda: streamer.load(path, device=device)


def transformed(path: Path, shapes: Shapes, device: str) -> Load:
    return lambda: streamer.load(path, device=device, transform=lambda _, tensor: tensor)


def in_place(path: Path, shapes: Shapes, device: str) -> Load:
    module, names = nn.Module(), {name: name.replace(".", "_") for name in shapes}
    for name, shape in shapes.items():
        weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
        module.register_parameter(names[name], nn.Parameter(weight))
    return lambda: streamer.load_into(module, path, rename=names)


def for_transformers(path: Path, shapes: Shapes, device: str) -> Load:
    """The reads that `from_pretrained` makes, without transformers' own work."""

    def load() -> list:
        with streamer.open(path, device=device) as checkpoint:
            return checkpoint.read(shapes)

    return load


def dense_and_chunk(source: Path) -> dict:
    """In a fresh process, which imports `streamer` from the folder `source`."""
    command = [sys.executable, "-m", "benchmarks.overhead", "--child"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return json.loads(subprocess.check_output(command, cwd=source, env=environment))


def check_out(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", commit, "streamer"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def report(rows: dict[str, dict], turns: dict[str, list[dict]]) -> None:
    print("CPU time with reads and copies made free. These are overheads, not a GPU's speed.\n")
    print("| Load | Copies | Kernels | Events | Waits | `cudaMalloc`s | CPU ms | Of the host's |")
    print("| --- |" + " ---: |" * 7)
    for label, row in rows.items():
        calls = " | ".join(str(row[it]) for it in summary({}))
        ratio = f"{row['cpu'] / row['host_cpu']:.2f}" if "host_cpu" in row else ""
        print(f"| {label} | {calls} | {row['cpu'] * 1e3:.1f} | {ratio} |")
    print("\n| Code | Dense, ms | One more chunk, µs |\n| --- | ---: | ---: |")
    for label, each in turns.items():
        dense, chunk = [it["cpu"] * 1e3 for it in each], [it["chunk"] * 1e6 for it in each]
        print(f"| {label} | {spread(dense)} | {spread(chunk)} |")
    print(f"\nThe goals are {DENSE_MS} ms, {CHUNK_US} µs, and {MANY_RATIO} of the host's time.")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", metavar="COMMIT", help="time its Dense and chunk in turn too")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if not counters.is_active() or os.environ.get("STANDIN_DRY") != "1":
        return "error: run it on the stand-in with STANDIN_DRY=1, as `make bench-overhead` does"
    with tempfile.TemporaryDirectory() as folder:
        files = Checkpoints(Path(folder))
        if asked.child:
            print(json.dumps(dense_row(files) | {"chunk": chunk_seconds(files)}))
            return None
        sources = {"this": ROOT}
        if asked.against:
            sources[asked.against] = check_out(asked.against, Path(folder))
        turns: dict[str, list[dict]] = {label: [] for label in sources}
        for _ in range(asked.rounds):
            for label, source in sources.items():
                turns[label].append(dense_and_chunk(source))
        dense = sorted(turns["this"], key=lambda row: row["cpu"])[asked.rounds // 2]
        report({"Dense": dense} | many_rows(files, asked.rounds), turns)
    return None


if __name__ == "__main__":
    sys.exit(main())
