"""The CPU time in which a remote load holds the GIL: `python -m benchmarks.gil`.

A timer that counts CPU time interrupts whichever thread is running, and a handler in C notes
whether that thread holds the GIL. So a holder that is only waiting for a core is not counted. It
needs `cc`.
"""

import argparse
import ctypes
import hashlib
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

import streamer

from .checkpoints import DEFAULT_FOLDER, dense
from .fingerprint import fingerprint
from .rig import Rig

GOAL_MS = 40
_INTERVAL = 0.004  # No shorter than the kernel's tick, or signals would be lost.
_HANDLER = """
#include <signal.h>
int PyGILState_Check(void);
_Atomic long held;
static void sample(int number) { held += PyGILState_Check(); }
void install(void) {
    struct sigaction action = {.sa_handler = sample, .sa_flags = SA_RESTART};
    sigaction(SIGPROF, &action, 0);
}
"""


class Sampler:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path := f"{folder}/gil.so"]
            subprocess.run(command, input=_HANDLER, text=True, check=True)
            library = ctypes.CDLL(path)
        library.install()
        self._held = ctypes.c_long.in_dll(library, "held")

    def measure(self, call: Callable[[], object]) -> tuple[float, float, object]:
        """The CPU seconds with the GIL, all the CPU seconds, and the call's result."""
        self._held.value, started = 0, time.process_time()
        signal.setitimer(signal.ITIMER_PROF, _INTERVAL, _INTERVAL)
        try:
            result = call()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return self._held.value * _INTERVAL, time.process_time() - started, result


def calibrate(sampler: Sampler) -> None:
    """Check it on one call that keeps the GIL, and on one that releases it."""
    data = bytes(1 << 29)
    for call, least, most in (
        (lambda: sum(range(30_000_000)), 0.85, 1.15),
        (lambda: hashlib.sha256(data), 0, 0.05),
    ):
        held, cpu, _ = sampler.measure(call)
        assert least <= held / cpu <= most, f"the sampler counts {held:.2f} s of {cpu:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    asked = parser.parse_args()
    calibrate(sampler := Sampler())
    file = dense(asked.data)
    expected, gigabytes = fingerprint(load_file(file)), file.stat().st_size / 1e9
    print("| Transport | With the GIL, ms/GB | Range | All CPU time, ms/GB |")
    print("| --- | ---: | ---: | ---: |")
    with Rig(asked.data) as rig:
        for name, server, config in (
            ("HTTP", rig.nginx.url, None),
            ("HTTPS", rig.nginx.tls_url, None),
            ("HTTPS, requests of 64 MiB", rig.nginx.tls_url, streamer.Config(chunk_bytes=64 << 20)),
        ):
            url, figures = f"{server}/models/{file.name}", []
            streamer.load(url, include=["model.norm.weight"])  # So that no import is counted.
            for _ in range(asked.rounds):
                *seconds, tensors = sampler.measure(partial(streamer.load, url, config=config))
                assert fingerprint(tensors) == expected, "it gave wrong bytes"
                figures.append([1000 * it / gigabytes for it in seconds])
                del tensors
            held, cpu = zip(*figures, strict=True)
            mean, spread = statistics.mean(held), f"{min(held):.0f} to {max(held):.0f}"
            print(f"| {name} | {mean:.0f} | {spread} | {statistics.mean(cpu):.0f} |")
    print(f"\nThe goal for HTTPS is at most {GOAL_MS} ms with the GIL for each GB.")


if __name__ == "__main__":
    main()
