"""Everything that needs a GPU, offline and from a bare checkout: `python -m benchmarks.gpu`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import torch

from .checkpoints import DEFAULT_FOLDER
from .suite import failures, run_rows, write_results

ROOT = Path(__file__).parents[1]
# The whole run keeps within 8 minutes, and the tests leave half of that to the figures.
TEST_SECONDS, SECONDS = 220, 460
NEEDED = (
    *("cuda", "fastapi", "h11", "hypothesis", "prometheus_client", "psutil", "pydantic"),
    *("pydantic_settings", "pytest", "pytest_timeout", "rich", "typer", "uvicorn", "uvloop"),
    "xxhash",
)


def expose_checkout(scratch: Path) -> None:
    """Make both packages importable, here and in child processes, without installing them."""
    (scratch / "streamer_app").symlink_to(ROOT / "app")
    paths = [str(ROOT), str(scratch), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["HF_HUB_OFFLINE"] = "1"


def run_tests(scratch: Path) -> tuple[int, dict[str, str]]:
    report = scratch / "tests.xml"
    # Interrupted, pytest still writes its report.
    command = ["timeout", "--signal=INT", "--kill-after=10", str(TEST_SECONDS), sys.executable]
    command += ["-m", "pytest", "tests/gpu", "--timeout=90", f"--junitxml={report}"]
    status = subprocess.run(command, cwd=ROOT).returncode
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    return status, {
        f"{case.get('classname')}.{case.get('name')}": (
            f"{case[0].tag}: {case[0].get('message')}" if len(case) else "passed"
        )
        for case in cases
        if case.get("name")
    }


def main() -> int | str:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--json", type=Path, default=Path("build/gpu.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU")
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"error: cannot import {', '.join(missing)}; see docs/benchmarks.md")
    with tempfile.TemporaryDirectory() as scratch:
        expose_checkout(Path(scratch))
        status, tests = run_tests(Path(scratch))
        # Kept even if a row then fails.
        write_results({"tests": tests, "rows": {}}, arguments.json)
        run = run_rows(["gpu"], arguments.rounds, arguments.data, deadline)
    write_results({"tests": tests, **run}, arguments.json)
    return failures(run) or status


if __name__ == "__main__":
    sys.exit(main())
