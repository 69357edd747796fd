import io
import os

import pytest
import torch

import streamer
from streamer import Config, Shard
from streamer.devices import cuda, memory
from tests.distributed.pieces import pieces_of
from tests.formats.distributed import Cut, rows, save, wholes
from tests.rigs.processes import run_python
from tests.rigs.tensors import (
    assert_identical,
    cast,
    random_blocks,
    random_tensor,
    write,
    write_sparse,
)

SMALL = Config(readers=4, chunk_bytes=1 << 17, staging_bytes=1 << 18)


@pytest.mark.parametrize("config", [None, SMALL])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float64])
def test_values(config, dtype, checkpoint, tensors):
    reports = []
    got = streamer.load(
        checkpoint, device="cuda", dtype=dtype, config=config, progress=reports.append
    )
    assert all(tensor.is_cuda for tensor in got.values())
    assert_identical(got, cast(tensors, dtype) if dtype else tensors)
    assert reports[-1].path == "pinned"


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("config", [None, SMALL])
def test_a_distributed_checkpoint(config, dtype, tensors, tmp_path):
    weight = tensors["layers.0.weight"]
    state = rows(tensors) | {"columns": Cut(weight, 1), "turned": Cut(weight, 0, strided=True)}
    folder, expected = save(state, (3,), tmp_path), wholes(state)
    expected = cast(expected, dtype) if dtype else expected
    for shard in (Shard(0, 1, {}), Shard(1, 2, {"*.weight": 0, "*.gate": 1, "columns": 0})):
        options = {"dtype": dtype, "config": config, "shard": shard, "verify": bool(dtype)}
        got = streamer.load(folder, device="cuda", **options)
        assert all(tensor.is_cuda for tensor in got.values())
        assert_identical(got, pieces_of(expected, shard))


def test_the_pool_is_pinned_only_while_it_is_in_use():
    region = memory.allocate(3 << 20)
    cuda.gpu(0).pin(region)
    assert torch.from_numpy(region[1 << 20 :]).is_pinned()
    cuda.gpu(0).unpin(region)
    assert not torch.from_numpy(region).is_pinned()


def test_tensors_own_their_storage_and_free_it(checkpoint):
    before = torch.cuda.memory_allocated()
    got = streamer.load(checkpoint, device="cuda")
    torch.save(got["mask"], saved := io.BytesIO())
    assert saved.tell() < 4096
    del got
    assert torch.cuda.memory_allocated() == before


def test_a_model_larger_than_the_card_is_refused(tmp_path):
    path = write_sparse(tmp_path / "m.safetensors", [1 << 30] * 2000)
    with pytest.raises(streamer.BudgetError, match="on cuda:"):
        streamer.load(path, device="cuda")


def test_a_card_that_does_not_exist(checkpoint):
    with pytest.raises(streamer.StreamerError, match="choose from cuda:0"):
        streamer.load(checkpoint, device=f"cuda:{torch.cuda.device_count()}")


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".tensors"])
@pytest.mark.parametrize("config", [None, SMALL])
def test_round_trip(tmp_path, tensors, suffix, config):
    device = f"cuda:{torch.cuda.device_count() - 1}"  # Not the current GPU, if there is another.
    tensors |= {
        "empty": torch.empty(0, 3),
        "f8": random_tensor((5, 7), torch.float8_e4m3fn),
        "view": tensors["layers.0.weight"].t(),
        "big": random_tensor(((20 << 20) + 1,), torch.uint8),
    }
    streamer.save(tensors, tmp_path / f"a{suffix}")
    got = streamer.load(tmp_path / f"a{suffix}", device=device, config=config, verify=True)
    assert {str(tensor.device) for tensor in got.values()} == {device}
    assert_identical(got, tensors)
    streamer.save(got, tmp_path / f"b{suffix}")
    assert_identical(streamer.load(tmp_path / f"b{suffix}", verify=True), tensors)


async def test_http_async_and_cold_loads(tmp_path, origin):
    tensors = random_blocks(10)
    path = write(tensors, tmp_path / "m.safetensors")
    assert_identical(await streamer.aload(f"{origin.url}/m.safetensors", device="cuda"), tensors)
    assert_identical({n: t async for n, t in streamer.astream(path, device="cuda")}, tensors)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_identical(streamer.load(path, device="cuda"), tensors)


def test_running_out_of_memory_in_mid_load_frees_everything(tmp_path):
    path = write(random_blocks(8, 11 << 19), tmp_path / "m.safetensors")
    script = """
        import sys, streamer, torch
        torch.cuda.set_per_process_memory_fraction((16 << 20) / torch.cuda.mem_get_info()[1])
        try:
            streamer.load(sys.argv[1], device="cuda")
        except streamer.BudgetError:
            print(torch.cuda.memory_allocated())
    """
    assert run_python(script, path) == "0\n"
