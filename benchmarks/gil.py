"""How much of a remote load holds the GIL: `python -m benchmarks.gil [FOLDER]`.

py-spy samples a process that loads Dense again and again. It needs the right to trace a child.
"""

import re
import subprocess
import sys
from pathlib import Path

from .checkpoints import DEFAULT_FOLDER, dense
from .rig import Rig

RATE, SECONDS = 200, 8
LOADING = """
import sys, streamer
while True:
    seen = []
    streamer.load(sys.argv[1], progress=seen.append)
    print(seen[-1].gbps, flush=True)
"""


def sample(url: str) -> tuple[float, float]:
    """The share of the time in which some thread held the GIL, and the median GB/s."""
    command = [sys.executable, "-c", LOADING, url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as loading:
        try:
            loading.stdout.readline()
            spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--idle"]
            spy += ["--nonblocking", "--format=raw", "--output=/dev/null", f"--pid={loading.pid}"]
            spy += [f"--rate={RATE}", f"--duration={SECONDS}"]
            report = subprocess.run(spy, capture_output=True, text=True, check=True).stdout
        finally:
            loading.kill()
        rates = sorted(map(float, loading.stdout))
    held, unreadable = map(int, re.search(r"Samples: (\d+) Errors: (\d+)", report).groups())
    return held / (RATE * SECONDS - unreadable), rates[len(rates) // 2]


if __name__ == "__main__":
    with Rig(Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_FOLDER) as rig:
        for url in (rig.nginx.url, rig.nginx.tls_url):
            share, gbps = sample(f"{url}/models/{dense(rig.data).name}")
            print(f"{url.partition(':')[0]}: {share:.0%} of the time, at {gbps:.2f} GB/s")
