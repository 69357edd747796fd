"""The GPU path's own pool, queue and worker, against a device that is late and out of order."""

import pytest
import torch

import streamer
from streamer import Config
from streamer.devices.tensors import _storage_cutter
from tests.rigs.late_device import LateDevice, LateEvent
from tests.rigs.tensors import assert_identical, cast, random_tensor, write

SMALL = Config(readers=4, chunk_bytes=1 << 17, staging_bytes=1 << 18)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float64])
def test_values_survive_late_and_unordered_copies(dtype, checkpoint, tensors):
    device = LateDevice(delay=0.03)  # Long enough for copies to overlap on a busy machine.
    got = streamer.load(checkpoint, device=device, dtype=dtype, config=SMALL)
    assert_identical(got, cast(tensors, dtype) if dtype else tensors)
    assert device.completed != sorted(device.completed)
    assert device.faults == []


def test_the_device_does_catch_a_buffer_that_is_reused_early(checkpoint, tensors, monkeypatch):
    # What a worker that did not heed its events would do.
    monkeypatch.setattr(LateEvent, "query", lambda self: True)
    got = streamer.load(checkpoint, device=LateDevice(delay=0.05), config=SMALL)
    with pytest.raises(AssertionError):
        assert_identical(got, tensors)


def test_a_tensor_is_whole_when_it_is_handed_out(checkpoint, tensors):
    arriving = streamer.stream(checkpoint, device=LateDevice(delay=0.02), config=SMALL)
    assert_identical({name: tensor.clone() for name, tensor in arriving}, tensors)


def test_small_neighbours_share_a_copy(tmp_path):
    tensors = {f"t{n}": random_tensor((256,), torch.float32, n) for n in range(1000)}
    device = LateDevice()
    assert_identical(streamer.load(write(tensors, tmp_path / "m"), device=device), tensors)
    assert device.copies == 1


def test_figures(checkpoint, tensors):
    reports, device = [], LateDevice(delay=0.02)
    streamer.load(checkpoint, device=device, config=SMALL, progress=reports.append)
    stats = reports[-1]
    assert (stats.path, stats.copy_bytes) == ("pinned", sum(t.nbytes for t in tensors.values()))
    assert 0 < stats.copy_seconds < stats.seconds
    assert 0 < stats.buffer_wait_seconds < stats.seconds
    full = device.allocated
    assert stats.gpu_memory == streamer.MemoryUse(before=0, peak=full, after=full)


def test_a_full_card_is_refused_before_anything_is_allocated(checkpoint):
    device = LateDevice(capacity=1 << 20)
    with pytest.raises(streamer.BudgetError, match=r"on late:0, which has 1\.0 MiB"):
        streamer.load(checkpoint, device=device)
    assert (device.allocated, device.pinned_bytes) == (0, [])


def test_tensors_cut_from_a_device_slab_own_their_storage_and_outlive_it():
    slab = torch.arange(1024, dtype=torch.int32)
    piece = _storage_cutter(slab.view(torch.uint8)[256:])(256, 16, torch.int32)
    assert piece.data_ptr() == slab.data_ptr() + 512
    del slab
    assert (piece.tolist(), piece.untyped_storage().nbytes()) == ([128, 129, 130, 131], 16)
