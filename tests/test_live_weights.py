import re
import subprocess
import sys

from tests.rigs.processes import ROOT


def test_a_server_follows_real_training_steps_through_minio(smollm, minio):
    command = [sys.executable, ROOT / "examples/live_weights.py", "s3://models/live", "2", smollm]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    versions = re.findall(r"version (\d): .* ([\d.]+)% of the model; .* sum to (\S+)", done.stdout)
    numbers, shares, sums = zip(*versions, strict=True)
    assert numbers == ("1", "2", "3") and len(set(sums)) == 3
    assert float(shares[0]) >= 99 and all(0 < float(share) < 5 for share in shares[1:])
