"""What each of two ranks does for test_follow.py."""

import threading
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import streamer
from streamer.nn.following import feeds
from tests.distributed.launch import play
from tests.rigs.policies import Policy, assert_holds, is_attached, on_meta, policy_at


@contextmanager
def publishing(channel):
    """Gives a collective function that publishes a version. The first is there already."""
    publisher = streamer.Publisher(channel) if dist.get_rank() == 0 else None

    def publish(version):
        if publisher:
            assert publisher.publish(policy_at(version)) == version
        dist.barrier()

    publish(1)
    yield publish
    if publisher:
        publisher.close()


def follow(*arguments, **options):
    return streamer.follow(*arguments, group=dist.group.WORLD, interval=0.01, **options)


def update_until(follower, version):
    """The versions that this rank held on the way."""
    seen = [follower.update()]
    while seen[-1] != version:
        assert len(seen) < 3000, follower.error
        time.sleep(0.01)
        seen.append(follower.update())
    return seen


def require_version(model, version):
    state = model.state_dict().items()
    assert_holds({n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in state}, version)


def a_rank_that_is_ahead_waits(folder, _):
    gate, fetch = threading.Event(), feeds.resolve_update

    async def slowly(job, *arguments):
        await job.run(gate.wait, 60)
        return await fetch(job, *arguments)

    with (
        publishing(folder / "ahead") as publish,
        follow(model := Policy(9), folder / "ahead") as it,
    ):
        if dist.get_rank() == 1:
            feeds.resolve_update = slowly
        dist.barrier()
        for version in (2, 3):
            publish(version)
            if dist.get_rank() == 0:
                it.wait(version, timeout=60)
            assert it.update() == 1
        publish(4)
        assert_holds(model, 1)
        gate.set()
        seen = update_until(it, 4)
    feeds.resolve_update = fetch
    assert_holds(model, 4)
    return seen


def a_rank_that_fails_on_entry_fails_all(folder, _):
    with publishing(folder / "failing"):
        odd = dist.get_rank() == 1
        with pytest.raises(streamer.FormatError, match="misshapen"):
            follow(Policy(width=7 if odd else 130), folder / "failing")
        with pytest.raises(streamer.OptionError, match="version must be"):
            follow(Policy(), folder / "failing", version=0.5 if odd else 1)


def fsdp_from_meta(folder, _):
    model, tokens = fully_shard(on_meta(), mesh=init_device_mesh("cpu", (2,))), torch.arange(5)
    with publishing(folder / "fsdp") as publish, follow(model, folder / "fsdp") as follower:
        address = model.up.weight.to_local().data_ptr()
        for version in (2, 3):
            publish(version)
            follower.wait(version, timeout=60)
            assert follower.update(version) == version
            with torch.no_grad():  # This leaves the whole parameters in the module.
                torch.testing.assert_close(model(tokens), policy_at(version)(tokens))
    require_version(model, 3)
    assert model.up.weight.to_local().data_ptr() == address


def tensor_parallel_through_a_daemon(folder, url):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(on_meta(), init_device_mesh("cpu", (2,)), plan)
    channel, client = folder / "split", streamer.Client(url)
    with publishing(channel) as publish, follow(model, channel, via=client) as follower:
        columns = model.down.weight.to_local().data_ptr()
        publish(2)
        seen = update_until(follower, 2)
    require_version(model, 2)
    assert is_attached(model.up.weight.to_local())
    assert model.down.weight.to_local().data_ptr() == columns
    return seen


SCENARIOS = [
    a_rank_that_is_ahead_waits,
    a_rank_that_fails_on_entry_fails_all,
    fsdp_from_meta,
    tensor_parallel_through_a_daemon,
]

if __name__ == "__main__":
    play(SCENARIOS)
