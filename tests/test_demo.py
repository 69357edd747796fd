import os
import subprocess
import sys

from tests.rigs.processes import ROOT


def run_demo(**environment):
    command = [sys.executable, ROOT / "examples/demo.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    assert "GB/s" in done.stdout
    return done.stdout


def test_demo_generates_a_sentence(smollm):
    output = run_demo()
    assert "attached 272 tensors" in output
    assert "water" in output.partition("The model says:")[2]


def test_offline_demo_makes_a_checkpoint_and_says_so(tmp_path):
    output = run_demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "random weights" in output
    assert "The model says: token ids [1, 2, 3, " in output
