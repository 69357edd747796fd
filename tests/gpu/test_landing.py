"""Nothing is handed out, reused or written to a file before the copies that fill it have ended.

Each test holds up one stream and then reads on another, which waits for nothing.
"""

import pytest
import torch
from torch import nn

import streamer
from streamer import Config, Shard
from streamer.devices import copies, cuda
from streamer.nn import filling
from tests.distributed.pieces import pieces_of
from tests.gpu.streams import copy_stream, forget_old_bytes, hold_up, hold_up_before
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import assert_identical, cast, random_blocks, small_model, write

MiB = 1 << 20
FEW_BUFFERS = Config(chunk_bytes=1 << 17, staging_bytes=1 << 19)
COLUMNS = Shard(1, 2, {"*.weight": 1})
# The stand-in starts each copy of such a daemon late. A real GPU ignores it.
LATE_COPIES = {"STANDIN_DELAY_US": "100000"}


@pytest.fixture(autouse=True)
def fresh_memory():
    forget_old_bytes()


@pytest.mark.parametrize("config", [None, FEW_BUFFERS], ids=["default", "few buffers"])
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["as stored", "cast"])
@pytest.mark.parametrize("transform", [None, lambda _, t: t.clone()], ids=["plain", "transform"])
def test_a_load(checkpoint, tensors, config, dtype, transform):
    hold_up(copy_stream())
    loading = streamer.stream(
        checkpoint, device="cuda", dtype=dtype, transform=transform, config=config
    )
    got = {name: tensor.cpu() for name, tensor in loading}
    assert_identical(got, cast(tensors, dtype) if dtype else tensors)


@pytest.mark.parametrize("tier", ["cpu", "cuda"])
def test_a_cast_of_a_resident_model(client, checkpoint, tensors, monkeypatch, tier):
    """The parameter is transposed, so the caller's stream takes the cast as soon as it is out."""
    client.load(checkpoint, name="m", device=tier)
    net = nn.ParameterDict({"w": torch.zeros(256, 256, dtype=torch.float16, device="cuda").T})
    hold_up_before(monkeypatch, copies, "scatter")
    streamer.load_into(net, checkpoint, via=client, rename={"layers.0.weight": "w"}, strict=False)
    assert_identical(net.state_dict(), {"w": tensors["layers.0.weight"].half()})


@pytest.mark.parametrize("read_to", ["cuda", "cpu"])
def test_columns(checkpoint, tensors, monkeypatch, read_to):
    """With one tensor bound for the host, parcels are read there and then uploaded."""
    wanted = pieces_of({name: it for name, it in tensors.items() if "weight" in name}, COLUMNS)
    net = nn.ParameterDict({name[7]: it.to("meta") for name, it in wanted.items()})
    hold_up_before(monkeypatch, cuda.CudaDevice, "copy", copy_stream())
    streamer.load_into(
        net,
        checkpoint,
        shard=COLUMNS,
        include="*.weight",
        rename=lambda name: name[7],
        device_map={"": "cuda", "0": read_to},
    )
    assert_identical(net.state_dict(), {name[7]: it for name, it in wanted.items()})


def test_a_transforms_results(checkpoint, tensors):
    def late(_, tensor):
        hold_up(cycles=20_000_000)
        return tensor.clone()

    with torch.cuda.stream(torch.cuda.Stream()):
        got = streamer.load(checkpoint, device="cuda", transform=late)
    assert_identical(dict(reversed(got.items())), dict(reversed(tensors.items())))


def test_parameters_that_are_not_contiguous(tmp_path, monkeypatch):
    """They are filled on the caller's stream."""
    state = nn.Conv2d(8, 8, 3, bias=False).state_dict()
    net = nn.Conv2d(8, 8, 3, bias=False).cuda().to(memory_format=torch.channels_last)
    hold_up_before(monkeypatch, filling, "copy_all")
    with torch.cuda.stream(torch.cuda.Stream()):
        streamer.load_into(net, write(state, tmp_path / "m.safetensors"))
    assert_identical(net.state_dict(), state)


def test_memory_of_a_failed_load(tmp_path, monkeypatch):
    """Its copies cannot be cancelled, so they must end before others get their destinations."""
    path, scatter = write(random_blocks(1), tmp_path / "m.safetensors"), copies.scatter

    def failing(*arguments):
        hold_up()
        scatter(*arguments)
        raise RuntimeError("no event was recorded")

    monkeypatch.setattr(copies, "scatter", failing)
    with pytest.raises(streamer.BudgetError, match="no event"):
        streamer.load(path, device="cuda")
    ones = torch.ones(8 * MiB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    assert ones.cpu().eq(1).all()


@pytest.mark.parametrize("nbytes", [1000, 3 * MiB], ids=["small", "large"])
def test_a_save(tmp_path, monkeypatch, nbytes):
    tensors = {name: it + 1 for name, it in random_blocks(2, nbytes).items()}
    on_gpu = {name: tensor.cuda() for name, tensor in tensors.items()}
    hold_up_before(monkeypatch, cuda.CudaDevice, "copying", copy_stream())
    streamer.save(on_gpu, tmp_path / "m.safetensors")
    assert_identical(streamer.load(tmp_path / "m.safetensors"), tensors)


def test_the_daemons_gpu_tier_and_its_peers(tmp_path):
    # Of more ranges than a peer has buffers.
    tensors = random_blocks(12) | small_model()
    path = write(tensors, tmp_path / "m.safetensors")
    with (
        start_daemon(tmp_path, env=LATE_COPIES) as first,
        start_daemon(tmp_path, "--peer", first.url, env=LATE_COPIES) as second,
    ):
        for daemon in (first, second):
            client = streamer.Client(daemon.url)
            client.load(path, name="m", device="cuda")
            assert_identical(client.attach("m"), tensors)
        assert "taken_from_peers" in second.log.read_text()
