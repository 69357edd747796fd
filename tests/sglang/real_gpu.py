"""The GPU path, on the stand-in driver and with the CUDA torch of `make test-cuda`."""

import json

import pytest
from safetensors.torch import load_file

from tests.standin.engines import run_with_cuda_torch

from .rig import save


@pytest.mark.timeout(300)
def test_weights_come_through_the_pinned_pool(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    first, second = (save(tmp_path / str(it), "Qwen3Moe", it, **experts) for it in range(2))
    output = run_with_cuda_torch("tests.sglang.on_standin", first, second, scratch=tmp_path)
    report = json.loads(output.splitlines()[-1])
    nbytes = sum(it.nbytes for it in load_file(first / "model.safetensors").values())
    for step in ("start", "update"):
        assert report[f"{step} is right"]
        assert report[step]["bytes H2D pinned"] >= nbytes
        assert "bytes H2D pageable" not in report[step]
    assert report["in place"]
    assert (report["kept"], report["dropped"]) == (["cuda"] * 3 + ["cpu"] * 2, ["cuda"] * 5)
    assert not (tmp_path / "remarks").exists(), (tmp_path / "remarks").read_text()
