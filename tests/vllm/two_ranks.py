"""Two real ranks, each of which compares its parameters with the default loader's."""

import multiprocessing.connection
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import streamer
from tests.rigs.tensors import assert_identical
from tests.vllm import engine
from tests.vllm.engine import FOLLOWING, build, configure, default, ours, parameters
from tests.vllm.models import weights_of

FIRST = 1
TENSOR, PIPELINE = ["--tensor-parallel-size", "2"], ["--pipeline-parallel-size", "2"]


def with_and_without_a_plan(name, folder, url, flags):
    expected = default(folder, *flags)
    assert_identical(ours(folder, *flags, source=f"{url}/{name}/"), expected)
    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE="layerwise"):
        assert_identical(ours(folder, *flags, source=f"{url}/{name}-whole/"), expected)


def by_tensors(stand_in, root, url):
    expected = default(root / "dense", *TENSOR)
    assert expected["model.layers.0.mlp.down_proj.weight"].shape == (256, 256)
    model = build(config := configure(stand_in, *TENSOR))
    assert_identical(parameters(model), expected)
    for parameter in model.parameters():
        parameter.data.zero_()
    engine.reload(config, model, f"{url}/reload/")
    assert_identical(parameters(model), expected)
    with pytest.raises(streamer.FormatError, match="of its own"):
        ours(root / "dense", *TENSOR, source=str(root / "own_head"))
    with_and_without_a_plan("tensor", root / "dense", url, TENSOR)
    with_and_without_a_plan("experts", root / "moe", url, [*TENSOR, "--enable-expert-parallel"])


def by_stages(_, root, url):
    with_and_without_a_plan("pipeline", root / "dense", url, PIPELINE)
    with pytest.raises(streamer.FormatError, match="of its own"):  # Only the last stage reads it.
        ours(root / "dense", *PIPELINE, source=str(root / "own_head"))
    # Only the last stage needs this tensor, and the first must stop too.
    whole, last = weights_of(root / "dense"), "model.norm.weight"
    partial = {name: it for name, it in whole.items() if name != last}
    newer = {name: -it for name, it in whole.items()}
    if dist.get_rank() == 0:
        streamer.save(partial, root / "partial.safetensors")
        streamer.save(newer, root / "newer.safetensors")
        with streamer.Publisher(root / "channel") as publisher:
            assert [publisher.publish(it) for it in (whole, partial, newer)] == [
                FIRST,
                FIRST + 1,
                FIRST + 2,
            ]
    dist.barrier()
    with pytest.raises(streamer.FormatError, match=last):
        ours(root / "dense", *PIPELINE, source=str(root / "partial.safetensors"))

    model = build(config := configure(root / "dense", *PIPELINE, *FOLLOWING))
    worker, old = engine.worker(config, model), parameters(model)
    worker.init_weight_transfer_engine({"source": str(root / "channel")})
    with pytest.raises(streamer.FormatError, match=last):
        engine.update(worker, version=FIRST + 1)
    with pytest.raises(streamer.ConflictError, match="different versions"):
        engine.update(worker, version=FIRST + 2 * dist.get_rank())
    assert_identical(parameters(model), old)
    engine.update(worker)  # One rank holds the first version, and the other the last.
    assert_identical(
        parameters(model), ours(root / "dense", *PIPELINE, source=str(root / "newer.safetensors"))
    )
    worker.shutdown_weight_transfer_engine()


def rank_main(rank, stand_in, root, url):
    torch.set_num_threads(1)
    for scenario, flags in [(by_tensors, TENSOR), (by_stages, PIPELINE)]:
        with engine.ranks(configure(root / "moe", *flags), root / scenario.__name__, rank):
            scenario(stand_in, root, url)


if __name__ == "__main__":
    given = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    # Fork, so that vLLM is imported once.
    process = multiprocessing.get_context("fork").Process
    both = [process(target=rank_main, args=(rank, *given), daemon=True) for rank in range(2)]
    for it in both:
        it.start()
    ended = multiprocessing.connection.wait([it.sentinel for it in both])
    for it in sorted(both, key=lambda it: it.sentinel not in ended):
        it.join()
        if it.exitcode:
            sys.exit(1)
