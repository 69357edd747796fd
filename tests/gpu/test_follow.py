"""`follow` into GPU parameters: through the pinned pool, and in order with the caller's work."""

import pytest
import torch
from torch import nn

import streamer
from tests.gpu.streams import copy_stream, hold_up
from tests.gpu.test_small_tensors import in_few_calls
from tests.rigs.policies import Policy, addresses, assert_holds, on_meta, policy_at
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical, cast
from tests.standin import counters


@pytest.fixture
def channel(tmp_path):
    return tmp_path / "channel"


@pytest.fixture
def publisher(channel):
    with streamer.Publisher(channel) as publisher:
        yield publisher


def stage(follower, publisher, tensors):
    follower.wait(publisher.publish(tensors), timeout=60)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_keep_their_addresses(channel, publisher, dtype):
    publisher.publish(policy_at(1))
    model = Policy(9).to(dtype)
    model.down.cuda(), model.embed.cuda()  # The rest stays on the host.
    model.down.weight = nn.Parameter(torch.empty(254, 130, dtype=dtype, device="cuda").T)
    before = addresses(model)
    with streamer.follow(model, channel) as follower:
        stage(follower, publisher, policy_at(2))
        counters.is_active() and counters.counts()
        assert follower.update() == 2
        if counters.is_active():
            moved = counters.counts()
            assert moved["bytes H2D pinned"] > 100_000 and not moved["bytes H2D pageable"]
    assert addresses(model) == before
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    assert_identical(state, cast(policy_at(2).state_dict(), dtype))


def test_a_module_on_meta(channel, publisher):
    publisher.publish(policy_at(1))
    with streamer.follow(model := on_meta(), channel, device="cuda") as follower:
        before = addresses(model)
        stage(follower, publisher, policy_at(2))
        follower.update()
    assert_holds(model, 2)
    assert model.up.weight.is_cuda and addresses(model) == before


def test_queued_work_on_any_stream_sees_one_version(channel, publisher):
    publisher.publish(policy_at(1))
    model = Policy(9).cuda()
    weight, request = model.up.weight.detach(), torch.cuda.Stream()
    early, late = torch.empty_like(weight), torch.empty_like(weight)
    with streamer.follow(model, channel) as follower:
        stage(follower, publisher, policy_at(2))
        with torch.cuda.stream(request):
            hold_up(cycles=2_000_000_000)
            early.copy_(weight)
        follower.update()
        stage(follower, publisher, policy_at(3))
        hold_up(copy_stream())
        follower.update()
        with torch.cuda.stream(request):
            late.copy_(weight)
    torch.cuda.synchronize()
    expected = {"early": policy_at(1).up.weight, "late": policy_at(3).up.weight}
    assert_identical({"early": early, "late": late}, expected)


def test_thousands_of_small_tensors_go_through_the_pool_in_a_few_calls(channel, publisher):
    def experts(value):
        return {f"{n}": torch.full((64, 8), value + n) for n in range(3000)}

    publisher.publish(experts(0.25))
    model = nn.ParameterList(torch.empty(64, 8, device="cuda") for _ in range(3000))
    with streamer.follow(model, channel) as follower:
        stage(follower, publisher, experts(0.5))
        assert in_few_calls(follower.update) == 2
    assert_identical(model.state_dict(), experts(0.5))


def test_weights_in_the_daemons_gpu_memory_are_remapped(channel, publisher, start):
    _, client = start()
    publisher.publish(policy_at(1))
    with streamer.follow(model := on_meta(), channel, client, device="cuda") as follower:
        [first] = client.models()
        weight, allocated = model.up.weight, torch.cuda.memory_allocated()
        stage(follower, publisher, policy_at(2))
        assert follower.update() == 2
        assert torch.cuda.memory_allocated() == allocated and first.tier == "gpu"
        wait_until(lambda: client.status(first.id).clients == 0, 20)
    assert_holds(model, 2)
    assert model.up.weight is weight and weight.is_cuda
    own = Policy(9)
    own.up.cuda()
    with streamer.follow(own, f"streamer://{first.name}", client):
        assert_holds(own, 2)
