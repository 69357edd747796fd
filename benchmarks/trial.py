"""One timed load in a fresh process: `python -m benchmarks.trial`.

It prints `imported`, reads its spec, sets up, prints `ready`, waits for a line, and then prints the
figures of each load. `launcher.py` is the other side.
"""

import gc
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch

from . import loaders
from .fingerprint import fingerprint


def set_page_cache(path: str, warm: bool) -> None:
    with open(path, "rb", buffering=0) as file:
        if warm:
            with open(os.devnull, "wb") as nowhere:
                while os.sendfile(nowhere.fileno(), file.fileno(), None, 1 << 30):
                    pass
        else:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    found = (int(line.split()[1]) for line in lines if line.startswith(field))
    return next(found, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) << 10  # For gVisor.


def timed(run, on_gpu: bool) -> tuple[dict, dict[str, torch.Tensor]]:
    if on_gpu:
        torch.cuda.synchronize()
    modules = set(sys.modules)
    before, cpu, started = memory("VmRSS"), time.process_time(), time.perf_counter()
    result = run()
    if on_gpu:
        torch.cuda.synchronize()
    figures = {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu,
        "peak_bytes": memory("VmHWM") - before,
        "timed_imports": len(set(sys.modules) - modules),
    }
    if hasattr(run, "lap"):
        figures["lap_seconds"] = run.lap - started
    # A function defers what must not be timed. A number counts bytes that went nowhere.
    result = result() if callable(result) else result
    if isinstance(result, int):
        return figures | {"bytes": result, "fingerprint": None}, {}
    nbytes = sum(tensor.nbytes for tensor in result.values())
    return figures | {"bytes": nbytes, "fingerprint": fingerprint(result)}, result


def discard(tensors: dict[str, torch.Tensor]) -> None:
    """Free a load's memory. Wipe it first, or the next load could pass on the old bytes."""
    while tensors:
        tensors.popitem()[1].detach().zero_()
    gc.collect()
    torch.cuda.empty_cache()


def main(spec: dict) -> None:
    signal.setitimer(signal.ITIMER_REAL, spec["seconds"])  # The signal ends native code too.
    os.environ |= spec["environment"]
    on_gpu = str(spec["options"].get("device")).startswith("cuda")
    if on_gpu:
        torch.zeros(1, device="cuda")  # Every contender needs the context, so none is charged.
    if endpoint := spec["options"].pop("endpoint", None):
        os.environ["AWS_ENDPOINT_URL"] = endpoint
    collects = spec["options"].pop("collect", True)
    run = getattr(loaders, spec["loader"])(spec["source"], **spec["options"])
    if spec["file"]:
        set_page_cache(spec["file"], spec["warm"])
    if collects:  # The imports leave a full collection due, which any few thousand objects set off.
        gc.collect()
    print("ready", flush=True)
    sys.stdin.readline()
    figures, tensors = timed(run, on_gpu)
    print("figures", json.dumps(figures), flush=True)
    if spec["twice"]:
        discard(tensors)
        figures, tensors = timed(run, on_gpu)
        print("figures", json.dumps(figures), flush=True)
    os._exit(0)  # Some peers take seconds to wind down.


if __name__ == "__main__":
    print("imported", flush=True)
    if line := sys.stdin.readline():
        main(json.loads(line))
