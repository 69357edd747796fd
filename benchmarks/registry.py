"""Loading from a registry, against pulling and then loading: `python -m benchmarks.registry`.

Real `oras` pushes Dense to a real registry on loopback. Each contender's tensors are checked. An
argument gives Dense fewer layers.
"""

import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import streamer
from tests.rigs.registries import Registry, start_registry

from . import checkpoints
from .fingerprint import fingerprint
from .measure import touch_free_memory

ROUNDS = 3
GOAL = 2.0
REFERENCE = "bench/dense:v1"

Tensors = dict[str, torch.Tensor]


def with_safetensors(file: Path) -> Tensors:
    """Its tensors are views of the file, so copy them, as loading them into a model would."""
    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def pulled(registry: Registry, into: Path, load) -> Tensors:
    registry.oras("pull", REFERENCE, cwd=into)
    return load(next(into.glob("*.safetensors")))


def timed(load, scratch: Path, expected: int, nbytes: int) -> float:
    scratch.mkdir()
    try:
        touch_free_memory(2 * nbytes)
        started = time.perf_counter()
        tensors = load()
        seconds = time.perf_counter() - started
        if fingerprint(tensors) != expected:
            sys.exit("a contender gave wrong bytes")
        return seconds
    finally:
        shutil.rmtree(scratch)


def main(layers: int = 16) -> None:
    file = checkpoints.dense(layers=layers)
    expected, nbytes = fingerprint(load_file(file)), file.stat().st_size
    with (
        tempfile.TemporaryDirectory(dir=file.parent) as folder,
        start_registry(Path(folder)) as registry,
    ):
        url = registry.oras("push", REFERENCE, file.name, cwd=file.parent)
        pull = partial(pulled, registry, scratch := Path(folder, "pulled"))
        contenders = {
            "streamer": partial(streamer.load, url),
            "streamer, verify=True": partial(streamer.load, url, verify=True),
            "oras pull, then streamer": partial(pull, streamer.load),
            "oras pull, then safetensors": partial(pull, with_safetensors),
        }
        rounds = [
            [timed(load, scratch, expected, nbytes) for load in contenders.values()]
            for _ in range(ROUNDS)
        ]
    trials = dict(zip(contenders, zip(*rounds, strict=True), strict=True))
    medians = {label: statistics.median(seconds) for label, seconds in trials.items()}
    best_pull = min(seconds for label, seconds in medians.items() if label.startswith("oras"))
    for label, seconds in medians.items():
        print(
            f"{label}: {seconds:.2f} s ({min(trials[label]):.2f} to {max(trials[label]):.2f}), "
            f"{nbytes / seconds / 1e9:.2f} GB/s, {best_pull / seconds:.2f}x the faster pull"
        )
    if best_pull < GOAL * medians["streamer"]:
        sys.exit(f"the goal of {GOAL:g}x is missed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
