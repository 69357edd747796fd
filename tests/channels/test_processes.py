"""Real trainers: killed ones, several ranks, and the memory that one takes."""

import multiprocessing
import os
import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import streamer
from streamer import Publisher
from streamer.writers.publishing import bucket
from tests.rigs.tensors import assert_identical, small_model

from .rig import newest, stepped

KILLS = int(os.environ.get("STREAMER_TESTS_KILLS", "2"))
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "streamer.api.publishing", "torch.distributed.tensor"])


def model_at(version):
    return stepped(small_model(layers=2), version)


def train(channel, environment, started):
    os.environ.update(environment)
    bucket.LEASE_SECONDS = 0
    with Publisher(channel, full_every=3, keep=4) as publisher:
        try:
            version = newest(channel).version
        except streamer.NotFoundError:
            version = 0
        while True:
            version += 1
            assert publisher.publish(model_at(version)) == version
            started.send(version)


def test_a_killed_trainer_leaves_whole_versions_and_carries_on(any_channel):
    chance, last = random.Random(0), 0
    for _ in range(KILLS):
        published, sender = CONTEXT.Pipe(duplex=False)
        trainer = CONTEXT.Process(target=train, args=(any_channel, dict(os.environ), sender))
        trainer.start()
        sender.close()
        try:
            assert published.recv() > last
            time.sleep(chance.uniform(0, 0.2))
            assert trainer.is_alive()
        finally:
            trainer.kill()
            trainer.join()
        last = newest(any_channel).version
        for version in (max(1, last - 3), last):
            assert_identical(streamer.load(any_channel, version=version), model_at(version))


def rank_main(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting, timeout = f"file://{folder}/meeting", timedelta(seconds=60)
    dist.init_process_group("gloo", meeting, timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))

    def spread(version):
        places = {"weight": Shard(1), "gate": Shard(0), "bias": Replicate()}
        for name, tensor in model_at(version).items():
            place = places.get(name.rpartition(".")[2])
            yield name, tensor if place is None else distribute_tensor(tensor, mesh, [place])

    with Publisher(folder / "channel") as publisher:
        assert publisher.publish(spread(1)) == 1  # It starts with a plain tensor.
        assert publisher.publish(dict(spread(2))) == 2
        for wrap in (dict, iter):
            with pytest.raises(streamer.OptionError, match="no values"):
                publisher.publish(wrap([("bad", torch.ones(1, device="meta")), *spread(9)]))
        assert publisher.publish(spread(3)) == 3
        assert_identical(streamer.load(folder / "channel"), model_at(3))
        with Publisher(folder / "channel") as second, pytest.raises(streamer.ConflictError):
            second.publish(spread(9))
    dist.destroy_process_group()


def test_every_rank_publishes_its_dtensors_and_one_writes(tmp_path):
    ranks = [CONTEXT.Process(target=rank_main, args=(rank, tmp_path)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(150)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    for version in (1, 2, 3):
        assert_identical(streamer.load(tmp_path / "channel", version=version), model_at(version))


def measure(channel, results):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    model = {f"w{n}": torch.ones(12 << 20, dtype=torch.int16) for n in range(4)}
    with Publisher(channel / "warm") as publisher:
        publisher.publish({"w": torch.ones(3)})
    before = peak()
    with Publisher(channel / "large", full_every=2) as publisher:
        publisher.publish(model)
        model["w0"] += 1
        publisher.publish(model)
        model["renamed"] = model.pop("w1")
        model["w2"] = model["w2"].view(2, -1)
        publisher.publish(model)
    results.send((peak() - before) / (96 << 20))


def test_the_publisher_holds_one_copy(channel):
    results, sender = CONTEXT.Pipe(duplex=False)
    (trainer := CONTEXT.Process(target=measure, args=(channel, sender))).start()
    sender.close()
    copies = results.recv()
    trainer.join()
    assert 0.9 < copies < 1.45
