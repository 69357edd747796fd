"""The daemon with many models, watchers and clients: `python -m benchmarks.daemon --scale`."""

import asyncio
import json
import resource
import selectors
import socket
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

import streamer
from tests.rigs.origin import start_origin
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import write, write_sparse

MODELS, EVICTED, WATCHERS, CLIENTS = 500, 400, 1000, 200
_MODEL_BYTES = 4096


@contextmanager
def probing(daemon, figures: dict, name: str):
    """Ask for /healthz every 5 ms while the body runs, and record the slowest answer."""
    done = threading.Event()

    def probe() -> float:
        slowest = 0.0
        while not (slowest and done.wait(0.005)):
            started = time.perf_counter()
            daemon.call("GET", "/healthz")
            slowest = max(slowest, time.perf_counter() - started)
        return slowest

    with ThreadPoolExecutor(1) as thread:
        slowest = thread.submit(probe)
        try:
            yield
        finally:
            done.set()
    figures[f"probe_max_seconds_{name}"] = slowest.result()


def load(daemon, source, **fields) -> float:
    started = time.perf_counter()
    status, reply = daemon.call("POST", "/load", {"source": str(source), "device": "cpu", **fields})
    assert status < 300, reply
    return time.perf_counter() - started


def many_models(folder: Path) -> dict[str, float]:
    flags = "--state-dir", folder / "state", "--host-memory", MODELS * _MODEL_BYTES
    with start_daemon(folder, *flags) as daemon:
        paths = (write_sparse(folder / f"m{n}", [_MODEL_BYTES]) for n in range(MODELS))
        seconds = [load(daemon, path) for path in paths]
        figures = {
            "first_50_load_seconds": statistics.median(seconds[:50]),
            "last_50_load_seconds": statistics.median(seconds[-50:]),
        }
        large = write_sparse(folder / "large", [EVICTED * _MODEL_BYTES])
        with probing(daemon, figures, "evicting"):
            load(daemon, large)
        assert len(daemon.call("GET", "/models")[1]) == MODELS - EVICTED + 1
    return figures


def many_watchers(daemon, origin, name: str) -> dict[str, float]:
    """They watch a load that is held back for 3 s, and then ends."""
    figures: dict[str, float] = {}
    request = f"GET /models/{name}/events HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with ExitStack() as stack, selectors.DefaultSelector() as open_streams:
        for _ in range(WATCHERS):
            watcher = socket.create_connection(("127.0.0.1", int(daemon.url.rpartition(":")[2])))
            stack.enter_context(watcher).sendall(request.encode())
            assert watcher.recv(12) == b"HTTP/1.1 200"
            open_streams.register(watcher, selectors.EVENT_READ)
        with probing(daemon, figures, "watched"):
            time.sleep(3)
            origin.gate.set()
            while open_streams.get_map():
                for key, _ in open_streams.select():
                    if not key.fileobj.recv(1 << 16):
                        open_streams.unregister(key.fileobj)
    return figures


async def many_clients(daemon, path: Path) -> dict[str, float]:
    via, started = streamer.AsyncClient(daemon.url), time.perf_counter()
    loads = (streamer.aload(path, via=via) for _ in range(CLIENTS))
    results = await asyncio.gather(*loads, return_exceptions=True)
    failed = sum(isinstance(result, Exception) for result in results)
    return {"via_calls_failed": failed, "via_calls_seconds": time.perf_counter() - started}


def report(folder: Path, probe_goal: float) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    figures = many_models(folder)
    small = write({"w": torch.ones(32)}, folder / "small")
    with start_daemon(folder) as daemon, start_origin(folder) as origin:
        origin.hold_tensors()
        for name in "abcd":
            write_sparse(folder / name, [1 << 20])
            load(daemon, f"{origin.url}/{name}", name=name, wait=False)
        figures["local_load_beside_four_remote_seconds"] = load(daemon, small)
        figures |= many_watchers(daemon, origin, "a")
        figures |= asyncio.run(many_clients(daemon, small))
    print(json.dumps(figures, indent=2))
    if max(value for name, value in figures.items() if name.startswith("probe")) >= probe_goal:
        sys.exit(f"missed: /healthz took {probe_goal} s or more")
    if figures["via_calls_failed"]:
        sys.exit("missed: some via= calls failed")
