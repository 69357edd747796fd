"""The daemon's figures on Dense: `python -m benchmarks.daemon`. Fails if a goal is missed.

With `--scale`, its figures for many models, watchers and clients instead.
"""

import argparse
import compileall
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import streamer
import streamer_app
from tests.rigs.processes import answers, free_port, running, start_daemon

from . import daemon_scale
from .checkpoints import DEFAULT_FOLDER, dense

PROBE_GOAL, ADOPTION_GOAL = 0.1, 0.2
START_GOAL, IDLE_MIB_GOAL = 0.5, 80


def probed_loads(daemon, source: Path, rounds: int) -> dict[str, float]:
    """Ask for /healthz every 2 ms, each time on a new connection, while loads run."""
    client, probes, rates = streamer.Client(daemon.url), [], []
    with ThreadPoolExecutor(1) as thread:
        for _ in range(rounds):
            for model in client.models():
                client.unload(model.id)
            loading = thread.submit(client.load, source, name="dense", device="cpu")
            while not loading.done():
                probes.append(timed(lambda: daemon.call("GET", "/healthz"))[0])
                time.sleep(0.002)
            rates.append(loading.result().stats.gbps)
    client.attach("dense")  # The first one imports.
    return {
        "load_gbps": statistics.median(rates),
        "attach_seconds": statistics.median(
            timed(lambda: client.attach("dense"))[0] for _ in range(9)
        ),
        "probes": len(probes),
        "probe_p50_seconds": statistics.median(probes),
        "probe_p99_seconds": statistics.quantiles(probes, n=100, method="inclusive")[98],
        "probe_max_seconds": max(probes),
    }


def restarts(logs: Path, full: Path, source: Path, rounds: int) -> dict[str, float]:
    """Start in turn on an empty --state-dir and on one that holds the model."""
    empty, adopting, adoption = [], [], []
    for _ in range(rounds):
        for state, seconds in ((full.with_name("empty"), empty), (full, adopting)):
            started = time.perf_counter()
            with start_daemon(logs, "--state-dir", state) as daemon:
                seconds.append(time.perf_counter() - started)
                if state is full:
                    events = map(json.loads, daemon.log.read_text().splitlines())
                    adoption += [it["seconds"] for it in events if it["event"] == "state_read"]
                    attached = streamer.Client(daemon.url).attach("dense")
    for name, tensor in load_file(source).items():
        assert torch.equal(attached[name].view(torch.int16), tensor.view(torch.int16)), name
    return {
        "start_empty_seconds": statistics.median(empty),
        "start_adopting_seconds": statistics.median(adopting),
        "adoption_seconds": max(adoption),
    }


def starts(logs: Path, rounds: int) -> dict[str, float]:
    """Start a daemon and a process that only imports torch, in turn."""
    # Compile our modules first, as an installation does.
    for package in (streamer, streamer_app):
        compileall.compile_dir(package.__path__[0], quiet=1)
    ours, torchs, idle = [], [], []
    for _ in range(rounds):
        port, started = free_port(), time.perf_counter()
        command = [sys.executable, "-m", "streamer_app", "serve", "--port", port]
        with running(command, logs / "start.log") as process:
            while not answers(f"http://127.0.0.1:{port}", "/healthz"):
                assert process.poll() is None, (logs / "start.log").read_text()
                time.sleep(0.005)
            ours.append(time.perf_counter() - started)
            time.sleep(1)
            status = Path(f"/proc/{process.pid}/status").read_text()
            idle.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024)
        # Leave at once, so that the interpreter's shutdown is not counted against torch.
        command = [sys.executable, "-c", "import os, torch; os._exit(0)"]
        torchs.append(timed(partial(subprocess.run, command, check=True))[0])
    return {
        "healthz_seconds": statistics.median(ours),
        "import_torch_seconds": statistics.median(torchs),
        "ratio": statistics.median(ours) / statistics.median(torchs),
        "idle_mib": max(idle),
    }


def timed(call):
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER, help="where Dense is kept")
    parser.add_argument("--tmpfs", type=Path, default="/dev/shm", help="must have room for Dense")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", action="store_true", help="many models, watchers and clients")
    arguments = parser.parse_args()
    if arguments.scale:
        with tempfile.TemporaryDirectory(dir=arguments.tmpfs) as name:
            return daemon_scale.report(Path(name), PROBE_GOAL)
    source = dense(arguments.data)
    with source.open("rb", buffering=0) as file:  # Warm the page cache.
        while file.read(1 << 24):
            pass
    with tempfile.TemporaryDirectory(dir=arguments.tmpfs) as name:
        folder = Path(name)
        start = starts(folder, arguments.rounds)
        with start_daemon(folder) as daemon:
            memfd = probed_loads(daemon, source, arguments.rounds)
        with start_daemon(folder, "--state-dir", folder / "full") as daemon:
            on_tmpfs = probed_loads(daemon, source, arguments.rounds)
        restart = restarts(folder, folder / "full", source, arguments.rounds)
    figures = {"start": start, "memfd": memfd, "state_dir": on_tmpfs, "restart": restart}
    print(json.dumps(figures, indent=2))
    if start["ratio"] > START_GOAL or start["idle_mib"] >= IDLE_MIB_GOAL:
        sys.exit(f"missed: starting in {START_GOAL} of torch's time, or in {IDLE_MIB_GOAL} MiB")
    if max(memfd["probe_p99_seconds"], on_tmpfs["probe_p99_seconds"]) >= PROBE_GOAL:
        sys.exit(f"missed: /healthz took {PROBE_GOAL} s or more at p99")
    if restart["adoption_seconds"] >= ADOPTION_GOAL:
        sys.exit(f"missed: adoption took {ADOPTION_GOAL} s or more")


if __name__ == "__main__":
    main()
