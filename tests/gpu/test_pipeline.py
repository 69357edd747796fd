import io

import pytest
import torch

import streamer
from streamer import Config, memory
from streamer.devices import open_device
from tests.rigs.tensors import assert_identical, cast, random_tensor, write, write_sparse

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


def test_the_pool_is_pinned_only_while_it_is_in_use():
    region = memory.allocate(3 << 20)
    with open_device("cuda").pinned(region):
        assert torch.from_numpy(region[1 << 20 :]).is_pinned()
    assert not torch.from_numpy(region).is_pinned()


@pytest.mark.parametrize("transform", [None, lambda name, tensor: tensor.clone()])
def test_tensors_are_safe_on_a_busy_stream_of_the_callers(transform, tmp_path):
    tensors = {f"t{n}": random_tensor((8 << 20,), torch.uint8, n) for n in range(24)}
    path = write(tensors, tmp_path / "m.safetensors")
    copies = {}
    with torch.cuda.stream(torch.cuda.Stream()):
        config = Config(staging_bytes=16 << 20)
        for name, tensor in streamer.stream(
            path, device="cuda", config=config, transform=transform
        ):
            # The clone is still queued when the tensor is dropped and its memory handed on.
            torch.cuda._sleep(20_000_000)
            copies[name] = tensor.clone()
        assert_identical(copies, tensors)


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
