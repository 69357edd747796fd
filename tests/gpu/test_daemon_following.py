"""A daemon applies deltas to a version that it holds on a GPU."""

import torch

import streamer
from tests.app.loading.test_following import step
from tests.rigs.daemons import MiB, used
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical


def test_a_name_on_a_gpu_follows_by_deltas_and_rolls_back(daemon, client, origin):
    def on_host():
        attached = client.attach("policy")
        assert attached["a"].device == torch.device("cuda:0")
        return {name: tensor.cpu() for name, tensor in attached.items()}

    with streamer.Publisher(origin.root / "channel") as publisher:
        publisher.publish(step(1))
        status = client.load(f"{origin.url}/channel", name="policy", device="cuda:0", follow=True)
        assert status.tier == "gpu"
        origin.answers.clear()
        for version in (2, 3):
            publisher.publish(step(version))
            wait_until(lambda: client.status("policy").version == version)  # noqa: B023
            assert_identical(on_host(), step(version))
    assert origin.served < MiB // 4
    wait_until(lambda: used(daemon, "gpu") == 4 * MiB)
    client.rollback("policy")
    assert_identical(on_host(), step(2))
