"""Our loader and vLLM's real model code, with the parameters on the stand-in driver's GPU.

vLLM's CUDA platform needs a real GPU, so its CPU platform builds the models, on that device.
"""
# ruff: noqa: E402

import os
import sys
from pathlib import Path

import torch

torch.cuda.init()
os.environ["STANDIN_SKIP_KERNELS"] = "1"  # Those that make the rotary tables.

import streamer
from tests.rigs.tensors import assert_identical
from tests.standin.counters import counts
from tests.vllm import engine, models
from tests.vllm.engine import FOLLOWING, addresses, build, configure, default, parameters


def on_gpu(folder, *flags):
    config = configure(folder, *flags)
    config.load_config.device = "cuda:0"
    return config


def assert_pooled(model, folder):
    """The bytes since the last count. The host casts them to bfloat16 or the GPU does."""
    seen, least = counts(), sum(2 * it.numel() for it in models.weights_of(folder).values())
    assert seen["bytes H2D pinned"] >= least and seen["bytes H2D pageable"] < least / 100, seen
    assert all(it.is_cuda for it in model.parameters())
    assert_identical(parameters(model), default(folder))


root = Path(sys.argv[1])
first, second, moe = models.dense(root / "a"), models.dense(root / "b"), models.moe(root / "moe")
with engine.ranks(configure(moe), root / "store"):
    for mode in ("layerwise", "auto"):  # Without a plan, and with one.
        os.environ["VLLM_RELOAD_MODE"] = mode
        for folder in (moe, first):
            config = on_gpu(folder, *FOLLOWING)
            counts()
            assert_pooled(model := build(config), folder)
        before = addresses(model)
        counts()
        engine.reload(config, model, second)
        assert_pooled(model, second)

        worker = engine.worker(config, model)
        worker.init_weight_transfer_engine({"source": str(root / mode)})
        with streamer.Publisher(root / mode) as publisher:
            engine.update(worker, version=publisher.publish(models.weights_of(first)))
        worker.shutdown_weight_transfer_engine()
        assert_identical(parameters(model), default(first))
        assert addresses(model) == before
