"""One timed load in a fresh process: `python -m benchmarks.trial SPEC` prints its figures."""

import json
import os
import resource
import sys
import time
import zlib
from pathlib import Path

import torch

from . import loaders


def fingerprint(tensors) -> int:
    crc = 0
    for name in sorted(tensors):
        flat = tensors[name].detach().cpu().reshape(-1).view(torch.uint8)
        crc = zlib.crc32(flat.numpy(), zlib.crc32(name.encode(), crc))
    return crc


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


def main(spec: dict) -> None:
    on_gpu = str(spec["options"].get("device")).startswith("cuda")
    if on_gpu:
        torch.zeros(1, device="cuda")  # Every contender needs the context, so none is charged.
    if endpoint := spec["options"].pop("endpoint", None):
        os.environ["AWS_ENDPOINT_URL"] = endpoint
    run = getattr(loaders, spec["loader"])(spec["source"], **spec["options"])
    if spec["file"]:
        set_page_cache(spec["file"], spec["warm"])
    print("ready", flush=True)
    sys.stdin.readline()
    before, cpu, started = memory("VmRSS"), time.process_time(), time.perf_counter()
    result = run()
    if on_gpu:
        torch.cuda.synchronize()
    figures = {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu,
        "peak_bytes": memory("VmHWM") - before,
    }
    # A function defers what must not be timed. A number counts bytes that went nowhere.
    result = result() if callable(result) else result
    if isinstance(result, int):
        figures |= {"bytes": result, "fingerprint": None}
    else:
        figures |= {
            "bytes": sum(tensor.nbytes for tensor in result.values()),
            "fingerprint": fingerprint(result),
        }
    print(json.dumps(figures), flush=True)
    os._exit(0)  # Some peers take seconds to wind down.


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
