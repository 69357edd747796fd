"""One rank, since NCCL allows no two on one card. A column piece is always exchanged."""

import pytest
import torch
import torch.distributed as dist

import streamer
from streamer import Config, Shard
from tests.distributed.pieces import DIMS, pieces_of
from tests.rigs.tensors import assert_identical, cast


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield dist.group.WORLD
        dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_pieces_pass_through_nccl(group, checkpoint, tensors, device, dtype):
    shard, config = Shard(1, 3, DIMS), Config(chunk_bytes=1 << 16, staging_bytes=1 << 18)
    got = streamer.load(
        checkpoint, device=device, dtype=dtype, shard=shard, group=group, config=config
    )
    assert {tensor.device.type for tensor in got.values()} == {device}
    assert_identical(got, pieces_of(cast(tensors, dtype) if dtype else tensors, shard))


def test_a_failure_leaves_the_group_usable(group, checkpoint, tensors, tmp_path):
    with pytest.raises(streamer.SourceError):
        streamer.load(tmp_path / "absent", device="cuda", group=group)
    assert_identical(streamer.load(checkpoint, device="cuda", group=group), tensors)


def test_columns_without_a_group(checkpoint, tensors):
    shard = Shard(0, 2, DIMS)
    got = streamer.load(checkpoint, device="cuda", shard=shard)
    assert_identical(got, pieces_of(tensors, shard))
