"""A daemon and its clients on a real card."""

import os

import pytest
import torch

import streamer
from streamer.devices import cuda
from streamer.resident.gpu import prove_gpu_sharing
from tests.rigs.processes import run_python, start_daemon, wait_until
from tests.rigs.tensors import assert_identical, random_tensor, write
from tests.standin import counters

MiB = 1 << 20


def assert_on_card(got, expected):
    assert {tensor.device.type for tensor in got.values()} == {"cuda"}
    assert_identical(got, expected)


def test_sharing_is_proved():
    prove_gpu_sharing(0)


def test_attaching_takes_no_memory_of_the_card(client, checkpoint, tensors):
    assert client.load(checkpoint, name="m").tier == "gpu"
    before = torch.cuda.memory_allocated()
    got = client.attach("m")
    assert torch.cuda.memory_allocated() == before
    assert_on_card(got, tensors)
    assert_identical(client.attach("m", device="cpu"), tensors)
    del got
    wait_until(lambda: client.status("m").clients == 0)


@pytest.mark.skipif(
    not counters.is_active() and os.environ.get("STREAMER_TESTS_FAULT_GPU") != "1",
    reason="faults the GPU on purpose; set STREAMER_TESTS_FAULT_GPU=1 if no one else uses it",
)
def test_a_write_reaches_no_one_else(daemon, client, checkpoint, tensors, take_remarks):
    client.load(checkpoint, name="m", device="cuda")
    script = """
        import os, sys, streamer, torch
        weight = streamer.Client(sys.argv[1]).attach("m")["layers.0.weight"]
        try:
            weight.zero_()
            torch.cuda.synchronize()
        except RuntimeError:
            print("refused", flush=True)
        os._exit(0)  # The fault has spoilt this process's context.
    """
    assert run_python(script, daemon.url) == "refused\n"
    if counters.is_active():
        [remark] = take_remarks()
        assert "FAULT" in remark and "may not write" in remark
    assert_on_card(client.attach("m"), tensors)


def test_tensors_survive_the_daemons_death(tmp_path, checkpoint, tensors):
    with start_daemon(tmp_path) as daemon:
        client = streamer.Client(daemon.url)
        client.load(checkpoint, name="m", device="cuda")
        got = client.attach("m")
        daemon.process.kill()
        daemon.process.wait()
    torch.full((256 * MiB,), 0xFF, dtype=torch.uint8, device="cuda")  # Would reuse freed memory.
    assert_on_card(got, tensors)


def test_a_daemon_without_a_card_serves_a_client_with_one(tmp_path, checkpoint, tensors):
    with start_daemon(tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}) as daemon:
        client = streamer.Client(daemon.url)
        assert client.load(checkpoint, name="m").tier == "host"
        assert_on_card(client.attach("m", device="cuda"), tensors)
        assert_on_card(streamer.load(checkpoint, device="cuda", via=client), tensors)


def test_a_model_that_moved_to_the_host_still_attaches_on_the_card(tmp_path):
    models = [{"w": random_tensor((96 * MiB,), torch.uint8, seed)} for seed in range(2)]
    with start_daemon(tmp_path, "--gpu-memory", "128MiB") as daemon:
        client = streamer.Client(daemon.url)
        for n, tensors in enumerate(models):
            client.load(write(tensors, tmp_path / f"{n}.safetensors"), name=f"m{n}")
        assert [model.tier for model in client.models()] == ["host", "gpu"]
        for n, tensors in enumerate(models):
            assert_on_card(client.attach(f"m{n}"), tensors)


def test_cards_are_matched_by_uuid(two_gpus, tmp_path, checkpoint, tensors):
    reversed_order = {"CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{cuda.gpu_uuid(n)}" for n in (1, 0))}
    with start_daemon(tmp_path, env=reversed_order) as daemon:
        streamer.Client(daemon.url).load(checkpoint, name="m", device="cuda:0")
        script = """
            import sys, streamer, torch
            tensor = streamer.Client(sys.argv[1]).attach("m")["layers.0.weight"]
            print(tensor.device, torch._C._cuda_hasPrimaryContext(0))
        """
        assert run_python(script, daemon.url, env=os.environ).split() == ["cuda:1", "False"]
