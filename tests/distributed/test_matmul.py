import json
import subprocess
import sys

from tests.rigs.processes import ROOT


def test_the_sharded_products_match_one_process(tmp_path):
    """The benchmark fails unless they do. 50 rows go round unevenly, and so do chunks of 7."""
    flags = ["--size", "50", "--ranks", "3", "--chunk-rows", "7", "99", "--json", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "benchmarks.matmul", *flags], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "out").read_text())
    for name, whole in report["one_process"].items():
        assert (whole["input_bytes"], whole["output_bytes"]) == (20_000, 10_000)
        for run in report["mean_per_rank"]:
            assert round(3 * run[name]["output_bytes"]) == whole["output_bytes"]
