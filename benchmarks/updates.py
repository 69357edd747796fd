"""Live weights on Dense, with 1% of the elements changed: `python -m benchmarks.updates`.

Each figure is the median of several steps. Every version's bytes are checked against the trainer's.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import streamer
from streamer.formats.channel.head import HEAD
from streamer.runtime.capacity import resident_memory
from tests.rigs import processes
from tests.rigs.modelexpress import open_writer

from . import checkpoints
from .fingerprint import fingerprint
from .measure import touch_free_memory
from .report import goal_table
from .rig import Rig, _listens

LINK_RATE = 250e6
ALONE, DAEMON, RESERVE = "ready, alone", "ready, through a daemon", "ready, with --reserve"
COPY, REMAP = "update, by copying", "update, by remapping"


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


class Link:
    """A channel behind a slow link. A version shows there only from `reveal` on, so that no
    follower starts on it before the clock does."""

    def __init__(self, rig: Rig, channel: Path) -> None:
        self._channel, self._served = channel, channel.with_name("served")
        (self._served / "channel").mkdir(parents=True)
        port, log = processes.free_port(), channel.with_name("link.log")
        command = [sys.executable, "-m", "benchmarks.link", self._served, port, LINK_RATE]
        rig.enter_context(processes.running(command, log, cwd=processes.ROOT))
        processes.wait_until(lambda: _listens(f"http://127.0.0.1:{port}"))
        self.url = f"http://127.0.0.1:{port}/channel"

    def reveal(self) -> None:
        for version in self._channel.glob("v*"):
            with suppress(FileExistsError):
                (self._served / "channel" / version.name).symlink_to(version.resolve())
        head = Path(shutil.copy(self._channel / HEAD, self._served))
        head.replace(self._served / "channel" / HEAD)

    def until_staged(self, follower: streamer.Follower) -> None:
        """Not by `wait`, which would tell the follower when to look."""
        self.reveal()
        while follower.staged is None:
            if follower.error:
                raise follower.error
            time.sleep(0.005)


def by_deltas(rig: Rig, folder: Path, trainer: Trainer, rounds: int, times: Timings) -> float:
    """Returns a delta's size."""
    link, sizes = Link(rig, channel := folder / "channel"), []

    def follow(label: str, model: nn.Module, via: streamer.Client | None = None) -> None:
        with streamer.follow(model, link.url, via) as follower:
            for _ in range(rounds):
                version = times.time("publish a delta", publisher.publish, trainer.step())
                sizes.append(sum(it.stat().st_size for it in channel.glob(f"v{version:06}-*/*")))
                times.time(label, link.until_staged, follower)
                times.time(REMAP if via else COPY, follower.update, allocates=False)
                trainer.check(state := model.state_dict())
                if not via:
                    times.time("plain copy", plain_copy, state, trainer.tensors, allocates=False)

    with streamer.Publisher(channel) as publisher:
        times.time("publish a full version", publisher.publish, trainer.tensors)
        link.reveal()
        trainer.check(times.time("full load over the link", streamer.load, link.url))
        follow(ALONE, trainer.module("cpu"))
        for label, flags in ((DAEMON, []), (RESERVE, ["--reserve", str(trainer.nbytes)])):
            with processes.start_daemon(folder, *flags, cwd=folder) as daemon:
                follow(label, trainer.module("meta"), streamer.Client(daemon.url))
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


def measure_steps(folder: Path, trainer: Trainer, rounds: int) -> list[dict]:
    times, nbytes = Timings(trainer), trainer.nbytes
    for _ in range(min(rounds, 3)):
        save_to_disk(trainer.tensors, folder / "saved.safetensors", times)
    with Rig(folder) as rig:
        size = by_deltas(rig, folder, trainer, rounds, times)
    theirs = by_modelexpress(folder, trainer, times)
    print(f"{nbytes / 1e9:.2f} GB on {os.cpu_count()} cores\n")
    print("| Step | Seconds | Range |\n| --- | ---: | ---: |")
    for label, each in times.items():
        print(f"| {label} | {times.median(label):.4f} | {min(each):.4f} to {max(each):.4f} |")
    print(f"\nA delta has {size / 1e6:.2f} MB, which is {size / nbytes:.2%} of the model.")
    print(f"ModelExpress's: {f'{theirs / nbytes:.2%}' if theirs else 'it is not installed'}.\n")
    took, copy = times.median, times.median("plain copy")
    save = min(took("streamer.save"), took("save with safetensors, and fsync"))
    full = took("full load over the link")
    return [
        goal("a delta, in % of the model", 100 * size / nbytes, most=1),
        *(
            goal(f"{it}: times sooner than a full load", full / took(it), least=10)
            for it in (ALONE, DAEMON, RESERVE)
        ),
        goal("publishing a delta, over saving", took("publish a delta") / save, most=2),
        goal("the pause, over a plain copy", took(COPY) / copy, most=1.3),
        goal("the pause when remapping, in % of a copy", 100 * took(REMAP) / copy, most=10),
    ]


def measure_memory(folder: Path, trainer: Trainer, versions: int) -> list[dict]:
    used = in_a_row(folder, trainer, versions)
    quarter = len(used) // 4
    early, late = map(statistics.median, (used[quarter : 2 * quarter], used[-quarter:]))
    print(
        f"{len(used)} versions of {trainer.nbytes / 1e6:.0f} MB were bit-identical. Memory was "
        f"{early / 1e6:.0f} MB in the second quarter, and {late / 1e6:.0f} MB in the last.\n"
    )
    return [goal("growth of memory, in models", (late - early) / trainer.nbytes, most=0.25)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="use a model this many times smaller")
    parser.add_argument("--rounds", type=int, default=5, help="of each timed step; 0 for none")
    parser.add_argument(
        "--versions", type=int, default=200, help="in a row, on a 32nd of the model; 0 for none"
    )
    parser.add_argument("--data", type=Path, default=checkpoints.DEFAULT_FOLDER)
    options, goals = parser.parse_args(), []
    options.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        folder = Path(scratch)
        if options.rounds:
            goals += measure_steps(folder, Trainer(options.data, options.shrink), options.rounds)
        if options.versions:
            goals += measure_memory(folder, Trainer(folder, 32 * options.shrink), options.versions)
    print(goal_table(goals))


if __name__ == "__main__":
    main()
