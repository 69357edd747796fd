"""Live weights on Dense, with 1% of the elements changed: `python -m benchmarks.updates`.

Each figure is the median of several steps. Every version's bytes are checked against the trainer's.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import streamer
from streamer.runtime.capacity import resident_memory
from tests.rigs import processes
from tests.rigs.modelexpress import open_writer

from . import checkpoints
from .fingerprint import fingerprint
from .measure import touch_free_memory
from .report import goal_table
from .rig import Rig, _listens

LINK_RATE = 250e6
NEVER = 3600  # As a follower's interval, so that it stages only when asked, and is timed alone.


class Trainer:
    """A step moves 1% of the elements, at random places, to a neighbouring bfloat16."""

    def __init__(self, data: Path, shrink: int) -> None:
        shapes = {
            name: (max(1, shape[0] // shrink), *shape[1:])
            for name, shape in checkpoints.dense_shapes().items()
        }
        name = "dense" if shrink == 1 else f"dense-by-{shrink}"
        self.tensors = streamer.load(
            checkpoints.random_checkpoint(data / f"{name}.safetensors", shapes)
        )
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self._random = np.random.default_rng(0)

    def step(self) -> dict[str, torch.Tensor]:
        for tensor in self.tensors.values():
            words = tensor.view(torch.int16).numpy().reshape(-1)
            places = self._random.geometric(0.01, len(words) // 90 + 100).cumsum() - 1
            places = places[places < len(words)]
            words[places] += self._random.choice(np.array([-1, 1], np.int16), len(places))
        return self.tensors

    def module(self, device: str) -> nn.Module:
        root = nn.Module()
        for name, tensor in self.tensors.items():
            *path, last = name.split(".")
            owner = root
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())
            owner.register_parameter(last, nn.Parameter(torch.zeros_like(tensor, device=device)))
        return root

    def check(self, tensors: dict[str, torch.Tensor]) -> None:
        if fingerprint(tensors) != fingerprint(self.tensors):
            sys.exit("wrong bytes")


class Timings(defaultdict):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(list)
        self._touched = min(6 << 30, 2 * trainer.nbytes)

    def time(self, label: str, function, *arguments, allocates: bool = True):
        if allocates:
            touch_free_memory(self._touched)
        started = time.perf_counter()
        result = function(*arguments)
        self[label].append(time.perf_counter() - started)
        return result

    def median(self, label: str) -> float:
        return statistics.median(self[label])


def save_to_disk(tensors: dict[str, torch.Tensor], path: Path, times: Timings) -> None:
    """The faster of the two counts. Both end with the bytes on the disk, as a publish does."""

    def by_safetensors() -> None:
        save_file(tensors, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    times.time("save with safetensors, and fsync", by_safetensors)
    path.unlink()
    times.time("streamer.save", streamer.save, tensors, path)
    path.unlink()


def plain_copy(destinations: dict[str, torch.Tensor], sources: dict[str, torch.Tensor]) -> None:
    for name, tensor in destinations.items():
        tensor.copy_(sources[name])


def slow_link(rig: Rig, folder: Path) -> str:
    port = processes.free_port()
    command = [sys.executable, "-m", "benchmarks.link", folder, port, LINK_RATE]
    rig.enter_context(processes.running(command, folder / "link.log", cwd=processes.ROOT))
    processes.wait_until(lambda: _listens(f"http://127.0.0.1:{port}"))
    return f"http://127.0.0.1:{port}"


def by_deltas(rig: Rig, folder: Path, trainer: Trainer, rounds: int, times: Timings) -> float:
    """Returns a delta's size."""
    channel, url, sizes = folder / "channel", f"{slow_link(rig, folder)}/channel", []
    with streamer.Publisher(channel) as publisher:
        times.time("publish a full version", publisher.publish, trainer.tensors)
        trainer.check(times.time("full load over the link", streamer.load, url))
        with streamer.follow(model := trainer.module("cpu"), url, interval=NEVER) as follower:
            for _ in range(rounds):
                version = times.time("publish a delta", publisher.publish, trainer.step())
                sizes.append(sum(it.stat().st_size for it in channel.glob(f"v{version:06}-*/*")))
                times.time("stage a delta over the link", follower.wait, version)
                times.time("update, by copying", follower.update, allocates=False)
                trainer.check(state := model.state_dict())
                times.time("plain copy", plain_copy, state, trainer.tensors, allocates=False)
        del model, state, follower
        client = streamer.Client(rig.daemon())
        with streamer.follow(model := trainer.module("meta"), url, via=client) as follower:
            for _ in range(rounds):
                version = publisher.publish(trainer.step())
                times.time("notice and stage a delta through a daemon", follower.wait, version)
                times.time("update, by remapping", follower.update, allocates=False)
                trainer.check(model.state_dict())
    return statistics.median(sizes)


def in_a_row(folder: Path, trainer: Trainer, count: int) -> list[int]:
    """This process's memory after each version. It is both the publisher and the follower."""
    used = []
    with streamer.Publisher(folder / "long", keep=60) as publisher:
        publisher.publish(trainer.tensors)
        with streamer.follow(model := trainer.module("cpu"), folder / "long") as follower:
            for _ in range(count):
                version = follower.wait(publisher.publish(trainer.step()))
                assert follower.update() == version
                trainer.check(model.state_dict())
                used.append(resident_memory().now)
    return used


def by_modelexpress(folder: Path, trainer: Trainer, times: Timings) -> float | None:
    """Returns a delta's size, or `None` if ModelExpress is not installed."""
    if not find_spec("modelexpress_rl"):
        return None
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with open_writer(folder / "modelexpress") as writer:
        writer.prepare_base(trainer.tensors)
        for _ in range(2):
            delta = times.time("publish a delta with ModelExpress", writer.publish, trainer.step())
    return sum(file.stat().st_size for file in delta.iterdir())


def goal(text: str, value: float, *, most: float | None = None, least: float = 0) -> dict:
    wanted = f"at least {least:g}" if most is None else f"at most {most:g}"
    met = value >= least if most is None else value <= most
    return {"row": "updates", "text": text, "wanted": wanted, "value": value, "met": met}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="use a model this many times smaller")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--versions", type=int, default=200, help="in a row, on a 32nd of the model"
    )
    parser.add_argument("--data", type=Path, default=checkpoints.DEFAULT_FOLDER)
    options = parser.parse_args()
    trainer = Trainer(options.data, options.shrink)
    times, nbytes = Timings(trainer), trainer.nbytes
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        folder = Path(scratch)
        for _ in range(options.rounds):
            save_to_disk(trainer.tensors, folder / "saved.safetensors", times)
        with Rig(folder) as rig:
            size = by_deltas(rig, folder, trainer, options.rounds, times)
        theirs = by_modelexpress(folder, trainer, times)
        trainer = Trainer(folder, 32 * options.shrink)
        used = in_a_row(folder, trainer, options.versions)
    print(f"{nbytes / 1e9:.2f} GB on {os.cpu_count()} cores\n")
    print("| Step | Seconds | Range |\n| --- | ---: | ---: |")
    for label, each in times.items():
        print(f"| {label} | {times.median(label):.4f} | {min(each):.4f} to {max(each):.4f} |")
    print(f"\nA delta has {size / 1e6:.2f} MB, which is {size / nbytes:.2%} of the model.")
    print(f"ModelExpress's: {f'{theirs / nbytes:.2%}' if theirs else 'it is not installed'}.")
    quarter = len(used) // 4
    early, late = map(statistics.median, (used[quarter : 2 * quarter], used[-quarter:]))
    print(
        f"{len(used)} versions of {trainer.nbytes / 1e6:.0f} MB were bit-identical. Memory was "
        f"{early / 1e6:.0f} MB in the second quarter, and {late / 1e6:.0f} MB in the last.\n"
    )
    took, copy = times.median, times.median("plain copy")
    save = min(took("streamer.save"), took("save with safetensors, and fsync"))
    sooner = took("full load over the link") / took("stage a delta over the link")
    goals = [
        goal("a delta, in % of the model", 100 * size / nbytes, most=1),
        goal("times sooner than a full load, at 250 MB/s", sooner, least=10),
        goal("publishing a delta, over saving", took("publish a delta") / save, most=2),
        goal("the pause, over a plain copy", took("update, by copying") / copy, most=1.3),
        goal(
            "the pause when remapping, in % of a copy",
            100 * took("update, by remapping") / copy,
            most=10,
        ),
        goal("growth of memory, in models", (late - early) / trainer.nbytes, most=0.25),
    ]
    print(goal_table(goals))


if __name__ == "__main__":
    main()
