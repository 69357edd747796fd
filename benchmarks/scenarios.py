"""The benchmarks that are programs of their own. Each prints its figures, and checks its bytes."""

import subprocess
import sys

from tests.rigs.processes import ROOT

SCENARIOS = {
    "gil": ["gil"],
    "throttled": ["throttled"],
    "startup": ["startup"],
    "updates": ["updates"],
    "fleet": ["fleet"],
    "fleet-delayed": ["fleet", "--delay", "20", "--mebibytes", "128"],
    "fleet-simulated": ["fleet_simulation"],
    "dcp": ["distributed_checkpoint"],
    "registry": ["registry"],
}
"""The module of each, and its arguments."""


def run_scenario(key: str) -> dict:
    """Its status is not zero if it failed, or missed a goal."""
    module, *arguments = SCENARIOS[key]
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    ended = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(f"### {key}\n\n{ended.stdout}", flush=True)
    return {"status": ended.returncode, "output": ended.stdout.splitlines()}
