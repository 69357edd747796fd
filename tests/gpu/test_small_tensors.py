"""Small tensors travel together: no path spends a copy, a kernel, an event or a wait on each."""

import pytest
import torch
from torch import nn

import streamer
from streamer import Shard
from streamer.devices.tensors import BITS
from tests.distributed.pieces import pieces_of, views
from tests.rigs.tensors import assert_identical, cast, random_tensor, write
from tests.standin import counters

COUNT, MOST_CALLS = 4608, 400
CALLS = ("copies ", "kernels: ", "cudaEventRecord", "cudaEventSynchronize", "cudaStreamWaitEvent")
WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cuCtxSynchronize")


@pytest.fixture(scope="module")
def many():
    values = torch.randn(COUNT + 63 * 133, generator=torch.Generator().manual_seed(0)).bfloat16()
    widths = {f"w{n:04}": 125 + 2 * (n % 5) for n in range(COUNT)}
    return {
        name: values[n : n + 63 * width].view(63, width).clone()
        for n, (name, width) in enumerate(widths.items())
    }


@pytest.fixture(scope="module")
def path(many, tmp_path_factory):
    return write(many, tmp_path_factory.mktemp("many") / "m.safetensors")


def in_few_calls(work):
    """Its result. Calls are counted on the stand-in only."""
    if not counters.is_active():
        return work()
    counters.counts()
    result = work()
    calls = {name: n for name, n in counters.counts().items() if name.startswith(CALLS + WAITS)}
    assert 0 < sum(calls.values()) < MOST_CALLS, calls
    return result


def module_like(tensors, **placing):
    return nn.ParameterDict({name: torch.empty_like(it, **placing) for name, it in tensors.items()})


def keep(_, tensor):
    return tensor


@pytest.mark.parametrize("transform", [None, keep], ids=["plain", "transform"])
@pytest.mark.parametrize("dtype", [None, torch.float32], ids=["as stored", "cast"])
def test_load(path, many, dtype, transform):
    got = in_few_calls(lambda: streamer.load(path, device="cuda", dtype=dtype, transform=transform))
    assert_identical(got, cast(many, dtype) if dtype else many)


@pytest.mark.parametrize("transform", [None, keep], ids=["plain", "transform"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["as stored", "cast"])
@pytest.mark.parametrize("start", ["cuda", "meta"])
def test_load_into(path, many, start, dtype, transform):
    net = module_like(many, device=start, dtype=dtype)
    in_few_calls(lambda: streamer.load_into(net, path, device="cuda", transform=transform))
    assert_identical(net.state_dict(), cast(many, dtype))


@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "columns"])
def test_slices(path, many, dim):
    shard = Shard(1, 2, {"*": dim})
    got = in_few_calls(lambda: streamer.load(path, device="cuda", shard=shard))
    assert_identical(got, pieces_of(many, shard))


def test_every_other_tensor(path, many):
    got = in_few_calls(lambda: streamer.load(path, device="cuda", include="*[02468]"))
    assert_identical(got, {name: many[name] for name in list(many)[::2]})


@pytest.mark.parametrize("tier", ["cpu", "cuda"])
@pytest.mark.parametrize("transform", [None, keep], ids=["plain", "transform"])
def test_from_a_daemon(client, path, many, tier, transform):
    client.load(path, name="m", device=tier)
    net = module_like(many, device="cuda")
    in_few_calls(lambda: streamer.load_into(net, path, via=client, transform=transform))
    assert_identical(net.state_dict(), many)
    shard = Shard(0, 2, {"*": 0 if tier == "cpu" else 1})  # On a GPU, rows would just be mapped.
    got = in_few_calls(lambda: streamer.load(path, device="cuda", via=client, shard=shard))
    assert_identical(got, pieces_of(many, shard))
    other = "cuda" if tier == "cpu" else "cpu"
    assert_identical(in_few_calls(lambda: client.attach("m", device=other)), many)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".tensors"])
def test_saving_and_loading_each_format(path, many, tmp_path, suffix):
    on_gpu, saved = streamer.load(path, device="cuda"), tmp_path / f"m{suffix}"
    in_few_calls(lambda: streamer.save(on_gpu, saved))
    assert_identical(in_few_calls(lambda: streamer.load(saved, device="cuda")), many)


def test_every_bit_of_every_dtype_survives_a_scatter(tmp_path):
    """Random bits include NaNs, which a copy by way of float32 would change."""
    rare = [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.complex64]
    dtypes = [torch.bool, torch.float16, torch.bfloat16, torch.float64, *BITS.values(), *rare]
    tensors = {
        f"t{n}": random_tensor((n % 7, 301) if n % 11 else (), dtypes[n % len(dtypes)], n)
        for n in range(200)
    }
    streamer.save(tensors, path := tmp_path / "m.pt")
    got = streamer.load(path, device="cuda")
    assert_identical(got, tensors)
    streamer.save(got, path)
    assert_identical(streamer.load(path), tensors)


def test_views_keep_their_strides_and_ties(tmp_path):
    tensors = views() | {f"plain{n}": torch.full((n,), n) for n in range(20)}
    torch.save(tensors, path := tmp_path / "m.pt")
    got = streamer.load(path, device="cuda")
    assert_identical({name: it.cpu() for name, it in got.items()}, tensors)
    assert got["tied"].data_ptr() == got["base"].data_ptr() and got["turned"].stride() == (1, 48)


def echo(connection):
    connection.send({name: tensor.tolist() for name, tensor in connection.recv().items()})


def test_they_pass_to_another_process(tmp_path):
    tensors = {f"t{n:02}": torch.arange(n + 1) for n in range(20)}
    got = streamer.load(write(tensors, tmp_path / "m.safetensors"), device="cuda")
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=echo, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    ours.send(got)
    assert ours.recv() == {name: tensor.tolist() for name, tensor in tensors.items()}
    child.join()
    del got
    torch.cuda.ipc_collect()
