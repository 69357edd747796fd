"""`streamer.open` on a GPU. Each test of ordering fails if the wait that it names is deleted."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamer
from streamer import Config, OptionError, Read
from streamer.api import reads
from tests.gpu.streams import forget_old_bytes, hold_up, hold_up_before
from tests.rigs.slices import assert_random_reads, assert_same, awkward_tensors, with_views
from tests.rigs.tensors import random_tensor

WEIGHT = "layers.0.weight"
SLICES = {"rows": (slice(8, 24),), "columns": (slice(None), slice(8, 24))}


@pytest.fixture
def opened(checkpoint):
    with streamer.open(checkpoint, device="cuda") as opened:
        yield opened


@pytest.mark.parametrize("route", ["plain", "verify", "via"])
def test_random_reads_agree_with_torch(route, tmp_path, request):
    tensors = with_views(awkward_tensors())
    torch.save(tensors, path := tmp_path / "m.pt")
    via = request.getfixturevalue("client") if route == "via" else None
    devices = ["cpu", "cuda", "cuda", torch.cuda.device_count() - 1]
    with streamer.open(path, device="cuda", verify=route == "verify", via=via) as opened:
        assert_random_reads(opened, tensors, random.Random(route), 15, devices)


def test_the_nearest_device_wins(two_gpus, opened):
    into = torch.empty(256, 256)
    wanted = [WEIGHT, Read(WEIGHT, device="cuda:0"), Read(WEIGHT, into=into)]
    assert [str(it.device) for it in opened.read(wanted)] == ["cuda:0", "cuda:0", "cpu"]
    assert [str(it.device) for it in opened.read(wanted, device=1)] == ["cuda:1", "cuda:0", "cpu"]


def test_into_takes_no_other_gpu_memory(opened, tensors):
    into = torch.empty(256, 256, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    opened.read([Read(WEIGHT, into=into)])
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert_same([into], [tensors[WEIGHT]])


def test_into_attached_memory_is_refused(opened, checkpoint, client):
    client.load(checkpoint, name="m", device="cuda")
    with pytest.raises(OptionError, match="attached memory"):
        opened.read([Read(WEIGHT, into=client.attach("m")[WEIGHT])])


@pytest.mark.parametrize("slices", SLICES)
def test_into_follows_the_stream_that_is_current_at_the_read(opened, tensors, slices):
    """`follow_caller`, in the allocator for rows and in the gatherer for columns."""
    expected = tensors[WEIGHT][SLICES[slices]]
    into = torch.empty(expected.shape, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up()
        into.zero_()
        opened.read([Read(WEIGHT, SLICES[slices], into)])
    torch.cuda.synchronize()
    assert_same([into], [expected])


def test_a_strided_into_is_filled_on_the_callers_stream(opened, tensors, monkeypatch):
    """`adopted` in `ReadBatch.finish`. The work is queued too late for the allocator's wait."""
    into, stream = torch.empty(256, 256, device="cuda").T, torch.cuda.Stream()
    finish = reads.ReadBatch.finish

    def after_queuing_work(*arguments):
        with torch.cuda.stream(stream):
            hold_up()
            into.T.zero_()
        return finish(*arguments)

    monkeypatch.setattr(reads.ReadBatch, "finish", after_queuing_work)
    with torch.cuda.stream(stream):
        opened.read([Read(WEIGHT, into=into)])
    torch.cuda.synchronize()
    assert_same([into], [tensors[WEIGHT]])


@pytest.mark.parametrize("copied", ["strided", "repeated"])
def test_a_copy_has_ended_when_read_returns(opened, tensors, monkeypatch, copied):
    """`synchronize` in `ReadBatch.finish`."""
    forget_old_bytes()
    into = torch.zeros(256, 256, device="cuda").T if copied == "strided" else None
    hold_up_before(monkeypatch, reads, "copy_all")
    with torch.cuda.stream(torch.cuda.Stream()):
        got = opened.read([Read(WEIGHT, into=into), WEIGHT])
    assert_same(got, [tensors[WEIGHT]] * 2)


def test_fresh_memory_follows_the_stream_that_is_current_at_the_read(opened, tensors):
    """The read opens its device anew. Or its tensors would belong to the stream of `open`."""
    forget_old_bytes()
    with torch.cuda.stream(torch.cuda.Stream()):
        copy = torch.empty(256, 256, device="cuda")
        [first] = opened.read([WEIGHT])
        hold_up()
        copy.copy_(first)
        del first
        opened.read(["layers.1.weight"])
        assert_same([copy], [tensors[WEIGHT]])


def test_move_goes_through_pinned_memory(counts, checkpoint):
    hosts = [random_tensor((size,), torch.uint8, size) for size in (1, 1000, 3 << 20, 5 << 20)]
    with streamer.open(checkpoint, config=Config(staging_bytes=1 << 20)) as opened:
        with ThreadPoolExecutor(6) as pool:
            moved = list(pool.map(lambda host: opened.move(host, "cuda"), hosts * 3))
        assert counts()["bytes H2D pageable"] == 0
        others = [torch.tensor(1.5), torch.empty(0), torch.arange(6.0).view(2, 3).T]
        moved += [opened.move(host, 0, torch.half) for host in others]
    assert all(tensor.is_cuda for tensor in moved)
    assert_same(moved, [*hosts * 3, *(host.half() for host in others)])


def test_move_uses_the_stream_of_the_thread_that_opened(checkpoint, tensors):
    """`adopted` in `move`."""
    forget_old_bytes()
    with torch.cuda.stream(torch.cuda.Stream()), streamer.open(checkpoint) as opened:
        [weight] = opened.read([WEIGHT], device="cuda")
        hold_up(torch.cuda.default_stream())
        with ThreadPoolExecutor() as pool:
            moved = pool.submit(opened.move, weight, None, torch.half).result()
        assert_same([moved], [tensors[WEIGHT].half()])
