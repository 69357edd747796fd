"""Real cuFile. The bytes must be right on any machine; a fallback is then reported as a skip."""

import warnings
from contextlib import contextmanager

import pytest
import torch

import streamer
from tests.rigs.tensors import assert_identical, random_tensor, small_model

GDS = streamer.Config(gds=True)
each_format = pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".tensors"])


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # cuFile logs to the current folder.
    return small_model() | {"large": random_tensor((5_000_001,), torch.float64)}


@contextmanager
def fallbacks():
    reasons = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield reasons
    reasons += [str(w.message) for w in caught if "GPUDirect" in str(w.message)]


@each_format
def test_loading(tmp_path, model, suffix):
    path, seen = tmp_path / f"m{suffix}", []
    streamer.save(model, path)
    with fallbacks() as reasons:
        got = streamer.load(path, device="cuda", config=GDS, progress=seen.append)
    assert_identical(got, model)
    assert seen[-1].path == ("pinned" if reasons else "gds")
    if reasons:
        pytest.skip(reasons[0])


@each_format
def test_saving(tmp_path, model, suffix):
    host, card = tmp_path / f"host{suffix}", tmp_path / f"card{suffix}"
    streamer.save(model, host)
    with fallbacks() as reasons:
        streamer.save({name: tensor.cuda() for name, tensor in model.items()}, card, config=GDS)
    assert card.read_bytes() == host.read_bytes()
    if reasons:
        pytest.skip(reasons[0])
