"""Loading on many ranks and many daemons, on loopback.

python -m benchmarks.ranks capped    a group against ranks that each load alone, on slow links
python -m benchmarks.ranks chunks    the chunk size's trade of time against memory
python -m benchmarks.ranks peers     a daemon's serving against nginx's sendfile
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import load_file, save_file

import streamer
from tests.distributed.pieces import pieces_of
from tests.rigs.origin import start_origin
from tests.rigs.processes import call, start_daemon, start_nginx
from tests.rigs.tensors import assert_identical

from . import checkpoints
from .torchrun import launch, watched

MiB = 1 << 20
_TENSOR_PARALLEL = {"*.o_proj.weight": 1, "*.down_proj.weight": 1, "*_proj.weight": 0}


class CappedLink:
    """Passes writes on at a rate that all of one rank's connections share."""

    def __init__(self, rate):
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def write(self, send, data):
        for start in range(0, len(data), MiB // 4):
            piece = memoryview(data)[start : start + MiB // 4]
            with self._lock:
                due = self._free_at = max(self._free_at, time.monotonic()) + len(piece) / self._rate
            time.sleep(max(0, due - time.monotonic()))
            send(piece)


def write_layers(folder, layers):
    """Dense without its embedding, which would be most of so few layers."""
    tensors = load_file(checkpoints.dense(layers=layers))
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, path := folder / "model.safetensors")
    path.chmod(0o644)
    return path


def rank_main(folder, url, runs):
    rank, reports = dist.get_rank(), []
    for run in runs:
        shard = streamer.Shard(
            rank, dist.get_world_size(), _TENSOR_PARALLEL if run["shard"] else {}
        )
        load = partial(
            streamer.load,
            # The user's name tells the origin whose link a connection is on.
            url.replace("//", f"//rank{rank}:@").format(**run),
            group=dist.group.WORLD if run["group"] else None,
            shard=shard,
            config=streamer.Config(**run.get("config", {})),
        )
        dist.barrier()
        tensors, seconds, grown = watched(load)
        dist.barrier()
        assert_identical(tensors, pieces_of(load_file(folder / "model.safetensors"), shard))
        reports.append((seconds, grown - sum(tensor.nbytes for tensor in tensors.values())))
        del tensors
    return reports


def on_ranks(arguments, folder, url, runs):
    """For each run, its slowest rank's time and its greediest rank's memory beyond the tensors."""
    reports = launch(arguments.ranks, "benchmarks.ranks", folder, url, runs)
    return [
        run | {"seconds": max(s for s, _ in each), "extra_mib": max(b for _, b in each) / MiB}
        for run, each in zip(runs, zip(*reports, strict=True), strict=True)
    ]


def capped(arguments, folder, path):
    runs = [{"group": group, "shard": shard} for shard in (False, True) for group in (False, True)]
    links = defaultdict(partial(CappedLink, arguments.cap * 1e6))

    def cap(answer):
        link = links[answer.request.headers["Authorization"]]
        answer.request.wfile.write = partial(link.write, answer.request.connection.sendall)

    for run in runs:
        (folder / "{group}-{shard}.safetensors".format(**run)).hardlink_to(path)
    with start_origin(folder) as origin:
        served = defaultdict(int)

        class Tally(list):
            def append(self, answer):  # Keeping the answers would keep several models.
                served[answer.path] += len(answer.body)

        origin.meddle, origin.answers = cap, Tally()
        rows = on_ranks(arguments, folder, origin.url + "/{group}-{shard}.safetensors", runs)
    for row in rows:
        nbytes = served["/{group}-{shard}.safetensors".format(**row)]
        alone = next(it for it in rows if not it["group"] and it["shard"] == row["shard"])
        row["origin_over_model"] = nbytes / path.stat().st_size
        row["speedup"] = alone["seconds"] / row["seconds"]
    return rows


def chunks(arguments, folder, path):
    sizes = [(4, 16), (1, 256), (4, 256), (16, 256)]
    runs = [
        {
            "group": True,
            "shard": shard,
            "config": {"chunk_bytes": a * MiB, "staging_bytes": b * MiB},
        }
        for shard in (False, True)
        for a, b in sizes
    ]
    return on_ranks(arguments, folder, str(path), runs[:1] + runs)[1:]  # The first warms up.


def drain(url, size, lanes=4):
    """Fetch a file in ranges of 16 MiB and drop it, so that the server is what is timed."""
    authority, _, path = url.removeprefix("http://").partition("/")

    def lane(number):
        connection, buffer = HTTPConnection(authority), bytearray(MiB)
        for start in range(number * 16 * MiB, size, lanes * 16 * MiB):
            span = f"bytes={start}-{start + 16 * MiB - 1}"
            connection.request("GET", f"/{path}", headers={"Range": span})
            reply = connection.getresponse()
            assert reply.status == 206
            while reply.readinto(buffer):
                pass
        connection.close()

    with ThreadPoolExecutor(lanes) as threads:
        list(threads.map(lane, range(lanes)))


def peers(arguments, folder, path):
    size, rates, waits = path.stat().st_size - MiB, defaultdict(list), []
    with ExitStack() as stack:
        nginx = stack.enter_context(start_nginx(folder, folder))
        source = f"{nginx.url}/{path.name}"
        giver = stack.enter_context(start_daemon(folder))
        taker = stack.enter_context(start_daemon(folder, "--peer", giver.url))
        loner = stack.enter_context(start_daemon(folder))
        streamer.Client(giver.url).load(source, name="m")
        served = f"{giver.url}/models/m/model.safetensors"
        for _ in range(7):
            for label, url in {"nginx serves": source, "a daemon serves": served}.items():
                rates[label].append(size / watched(partial(drain, url, size))[1] / 1e9)
            for label, daemon in {"load from nginx": loner, "load from a peer": taker}.items():
                client = streamer.Client(daemon.url)
                rates[label].append(client.load(source, name="m").stats.gbps)
                client.unload("m")
        with ThreadPoolExecutor(1) as background:
            serving = background.submit(lambda: [drain(served, size, 16) for _ in range(10)])
            while not serving.done():
                waits.append(watched(partial(call, giver.url, path="/healthz"))[1] * 1000)
                time.sleep(0.01)
            serving.result()
    return {
        "gbps": {label: statistics.median(each) for label, each in rates.items()},
        "healthz_ms_while_serving": {"median": statistics.median(waits), "max": max(waits)},
    }


def main():
    modes = {mode.__name__: mode for mode in (capped, chunks, peers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=4, help="122 MB each")
    parser.add_argument("--cap", type=float, default=40, help="each rank's link, in MB/s")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        path = write_layers(Path(name), arguments.layers)
        results = modes[arguments.mode](arguments, Path(name), path)
        print(json.dumps({"model_bytes": path.stat().st_size, "results": results}, indent=2))


if __name__ == "__main__":
    main()
