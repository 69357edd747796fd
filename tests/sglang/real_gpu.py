"""The GPU path, on the stand-in driver and with the CUDA torch of `make test-cuda`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.conftest import missing

from .rig import save

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(300)
def test_weights_come_through_the_pinned_pool(tmp_path):
    venv = ROOT / os.environ.get("CUDA_VENV", ".venv-cuda")
    packages = next(venv.glob("lib/*/site-packages"), None)
    if not (packages and (ROOT / "build/standin/libcuda.so.1").exists()):
        missing("the stand-in driver, which `make test-cuda` builds,")
    # Only torch is taken from there, since SGLang pins its other packages.
    (ahead := tmp_path / "ahead").mkdir()
    for pattern in ("torch", "torch-*", "torchgen", "functorch", "nvidia*", "cuda*"):
        for it in packages.glob(pattern):
            (ahead / it.name).symlink_to(it)
    path = os.pathsep.join(filter(None, [str(ahead), os.environ.get("PYTHONPATH")]))
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    first, second = (save(tmp_path / str(it), "Qwen3Moe", it, **experts) for it in range(2))
    environment = os.environ | {"PYTHONPATH": path, "STANDIN_LOG": str(tmp_path / "remarks")}
    command = ["tests/standin/run", sys.executable, "-m", "tests.sglang.on_standin", first, second]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    nbytes = sum(it.nbytes for it in load_file(first / "model.safetensors").values())
    for step in ("start", "update"):
        assert report[f"{step} is right"]
        assert report[step]["bytes H2D pinned"] >= nbytes
        assert "bytes H2D pageable" not in report[step]
    assert report["in place"]
    assert (report["kept"], report["dropped"]) == (["cuda"] * 3 + ["cpu"] * 2, ["cuda"] * 5)
    assert not (tmp_path / "remarks").exists(), (tmp_path / "remarks").read_text()
