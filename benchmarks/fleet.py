"""Eight real daemons that are asked at once: `python -m benchmarks.fleet`.

The origin's rate is capped over all its connections, so that one copy takes 8 s. With `--delay`, as
root, every daemon is in a network namespace of its own. Each daemon's bytes are checked.
"""

import argparse
import hashlib
import itertools
import os
import re
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple

import streamer
from streamer.units import MiB
from tests.rigs.processes import answers, free_port, running, wait_until
from tests.rigs.tensors import random_blocks, write

from .fingerprint import fingerprint
from .links import Host, delayed_hosts
from .shaped import Server

DAEMONS, COPY_SECONDS, TENSORS = 8, 8.0, 32
MOST_COPIES, MOST_TIME = 1.2, 1.5
TOKEN = "the-token-of-the-benchmark"
_BURST = 128 << 10
_INSIDE = "STREAMER_BENCH_HAS_NAMESPACE"


class Origin(Server):
    """Serves one file under any name, and counts what it sends."""

    def __init__(self, address: str, path: Path) -> None:
        super().__init__((address, 0), _Handler)
        self.path, self.size = path, path.stat().st_size
        self.url = f"http://{address}:{self.server_port}"
        self.sent, self._free_at, self._lock = 0, 0.0, threading.Lock()

    def wait_to_send(self, nbytes: int) -> None:
        with self._lock:
            self.sent += nbytes
            turn = max(self._free_at, time.monotonic() - 0.02)
            self._free_at = until = turn + nbytes / self.size * COPY_SECONDS
        time.sleep(max(0, until - time.monotonic()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        origin, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (asked and self.path.endswith("/model.safetensors")):
            return self.send_error(404)
        start, stop = int(asked[1]), min(int(asked[2]) + 1, origin.size)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{origin.size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", f'"{hashlib.md5(self.path.encode()).hexdigest()}"')
        self.end_headers()
        with origin.path.open("rb") as file:
            for position in range(start, stop, _BURST):
                origin.wait_to_send(nbytes := min(_BURST, stop - position))
                self.connection.sendfile(file, position, nbytes)

    def log_message(self, *arguments):
        pass


class Daemon(NamedTuple):
    pid: int
    client: streamer.Client


@contextmanager
def start_fleet(folder: Path, hosts: list[Host], origin: str):
    (token := folder / "token").write_text(TOKEN)
    ports = [free_port() for _ in hosts]
    urls = [f"http://{host.address}:{port}" for host, port in zip(hosts, ports, strict=True)]
    flags = ["--token-file", token, "--allow", f"{origin}/", "--host-memory", "2GiB"]
    flags += [word for url in urls for word in ("--peer", url)]
    with ExitStack() as held:
        daemons = []
        for host, port, url in zip(hosts, ports, urls, strict=True):
            command = [*host.prefix, sys.executable, "-m", "streamer_app", "serve", *flags]
            command += ["--host", host.address, "--port", port]
            process = held.enter_context(running(command, folder / f"{port}.log"))
            daemons.append(Daemon(process.pid, streamer.Client(url, token=TOKEN)))
        wait_until(lambda: all(answers(url, "/healthz") for url in urls))
        yield daemons


def trial(origin: Origin, name: str, asked: list[Daemon], expected: int, faults: int = 0):
    """The seconds until all are ready, and the copies sent. The last `faults` are stopped."""
    source, healthy = f"{origin.url}/{name}/model.safetensors", asked[: len(asked) - faults]
    origin.sent, started = 0, time.perf_counter()
    with ThreadPoolExecutor(len(asked)) as pool:
        list(pool.map(lambda it: it.client.load(source, name="m", device="cpu", wait=False), asked))
        if faults:
            wait_until(lambda: origin.sent > 0.4 * origin.size)
            os.kill(asked[-1].pid, signal.SIGKILL)
            os.kill(asked[-2].pid, signal.SIGSTOP)
        try:
            list(pool.map(lambda it: it.client.load(source, name="m", device="cpu"), healthy))
            figures = time.perf_counter() - started, origin.sent / origin.size
        finally:
            if faults:
                os.kill(asked[-2].pid, signal.SIGKILL)
    for daemon in healthy:
        assert fingerprint(daemon.client.attach("m")) == expected, "a daemon has wrong bytes"
        daemon.client.unload("m", force=True)
    return figures


def measure(folder: Path, own: Host, hosts: list[Host], mebibytes: int, rounds: int) -> bool:
    tensors = random_blocks(TENSORS, mebibytes * MiB // TENSORS)
    expected, path = fingerprint(tensors), write(tensors, folder / "model.safetensors")
    names = map(str, itertools.count())
    with Origin(own.address, path) as origin, start_fleet(folder, hosts, origin.url) as daemons:
        threading.Thread(target=origin.serve_forever, daemon=True).start()
        rows = {"1": [], "8": [], "3": []}
        for _, (count, figures) in itertools.product(range(rounds), rows.items()):
            figures.append(trial(origin, next(names), daemons[-int(count) :], expected))
        faulty = trial(origin, next(names), daemons[::-1], expected, faults=2)
        origin.shutdown()
    one = statistics.median(seconds for seconds, _ in rows["1"])
    print("| Asked | Seconds | Times one daemon's | Copies from the origin |")
    print("| --- | ---: | ---: | ---: |")
    met = True
    for label, figures in (rows | {"8, one killed and one frozen": [faulty]}).items():
        times, copies = zip(*figures, strict=True)
        ratio = statistics.median(times) / one
        print(f"| {label} | {_spread(times)} | {ratio:.2f} | {_spread(copies)} |")
        met &= label not in rows or (ratio <= MOST_TIME and max(copies) <= MOST_COPIES)
    return met


def _spread(values) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, metavar="MS", help="a link's round trip")
    parser.add_argument("--mebibytes", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    if asked.delay and not os.environ.get(_INSIDE):
        command = ["unshare", "--net", sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1", "no_proxy": "*"})
    with ExitStack() as held:
        own, *hosts = [Host("127.0.0.1")] * (DAEMONS + 1)
        if asked.delay:
            own, *hosts = held.enter_context(delayed_hosts(DAEMONS, asked.delay / 2000))
        folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        met = measure(folder, own, hosts, asked.mebibytes, asked.rounds)
    goals = f"{MOST_COPIES} copies and {MOST_TIME} times one daemon's time"
    print(f"\nThe goals, at most {goals}, are {'met' if met else 'NOT met'}.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
