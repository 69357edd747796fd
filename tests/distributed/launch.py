"""Running a module's scenarios on real ranks under torchrun."""

import json
import os
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from tests.rigs.processes import ROOT, free_port


def torchrun(world_size, *arguments):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"),
        *map(str, arguments),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            output = process.communicate(timeout=170)[0]
        finally:
            process.terminate()  # It stops its ranks, which killing it would leave running.
    return process.returncode, output


def run_scenarios(module, world_size, folder, *arguments):
    """What each scenario returned on each rank, or its traceback."""
    _, output = torchrun(world_size, "-m", module, folder, *arguments)
    reports = [folder / f"report-{rank}.json" for rank in range(world_size)]
    assert all(report.exists() for report in reports), output
    return [json.loads(report.read_text()) for report in reports]


def results(reports, scenario):
    for rank, report in enumerate(reports):
        assert "failure" not in report[scenario], f"rank {rank}: {report[scenario]['failure']}"
    return [report[scenario]["result"] for report in reports]


def play(scenarios):
    """A rank's main function. Each scenario is given the folder and the origin's URL."""
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, report = dist.get_rank(), {}
    for scenario in scenarios:
        started = time.monotonic()
        try:
            outcome = {"result": scenario(folder, sys.argv[2])}
        except BaseException:
            outcome = {"failure": traceback.format_exc()}
        report[scenario.__name__] = outcome | {"seconds": time.monotonic() - started}
        dist.barrier()
    (folder / f"report-{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
