"""A daemon that has no torch serves a client that has a GPU."""

import streamer
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import assert_identical
from tests.rigs.without_torch import command_without_torch


def test_via_and_attach_copy_from_the_host(checkpoint, tensors, tmp_path):
    with start_daemon(tmp_path, program=command_without_torch(tmp_path / "venv")) as daemon:
        client = streamer.Client(daemon.url)
        loaded = streamer.load(checkpoint, device="cuda", via=client)
        [model] = client.models()
        attached = client.attach(model.id, device="cuda")
    assert model.tier == "host"
    for got in (loaded, attached):
        assert all(tensor.is_cuda for tensor in got.values())
        assert_identical(got, tensors)
