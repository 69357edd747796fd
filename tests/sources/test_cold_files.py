"""Files that are not in the page cache are read with `O_DIRECT`, where that is allowed."""

import errno
import fcntl
import os
import random
from contextlib import closing

import numpy as np
import pytest
import torch

import streamer
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.local import direct
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, cast, raw_file, write

MiB = 1 << 20


@pytest.fixture(params=[0, 3], ids=["aligned", "misaligned"])
def cold(request, tmp_path, monkeypatch):
    """A file that counts as cold, its tensors, and the bytes that direct reads have moved."""
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder's file system has no direct reads")
    lead, weight = request.param, torch.randn(5 * MiB + 7)
    header = {
        "lead": {"dtype": "U8", "shape": [lead], "data_offsets": [0, lead]},
        "w": {"dtype": "F32", "shape": [len(weight)], "data_offsets": [lead, lead + weight.nbytes]},
    }
    text = str(header).replace("'", '"').encode().ljust(400)
    (tmp_path / "m").write_bytes(raw_file(text, b"\7" * lead + weight.numpy().tobytes()))
    monkeypatch.setattr("streamer.sources.local.source.is_cached", lambda fd, size: False)
    moved, preadv = [], os.preadv

    def counting(fd, *arguments):
        count = preadv(fd, *arguments)
        moved.append(count if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT else 0)
        return count

    monkeypatch.setattr(os, "preadv", counting)
    return tmp_path / "m", {"lead": torch.full((lead,), 7, dtype=torch.uint8), "w": weight}, moved


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_direct_reads(cold, staged, dtype):
    path, tensors, moved = cold
    got = streamer.load(path, dtype=dtype, device=LateDevice() if staged else "cpu")
    assert_identical(got, cast(tensors, dtype) if dtype else tensors)
    assert sum(moved) > 18 * MiB


def test_any_buffers_are_filled_and_their_surroundings_left_alone(cold):
    path, _, moved = cold
    data, chance = np.fromfile(path, np.uint8), random.Random(0)
    kinds = [[1, 64, 4095, 4096, 4097, 9000], [1500], [0, 3, 8192, MiB + 1], [MiB, 2 * MiB]]
    with closing(Job(streamer.Config())) as job:
        source = locate(job, str(path)).open()
        for sizes in kinds * 15:
            arena, spans, position, nbytes = np.zeros(16 * MiB, np.uint8), [], 0, 0
            while nbytes < 2 * MiB:
                position += chance.choice([0, 1, -(position + arena.ctypes.data) % 4096])
                spans.append(slice(position, position + (size := chance.choice(sizes))))
                position, nbytes = position + size, nbytes + size
            last = len(data) - nbytes
            offset = chance.choice([0, 8192, last, chance.randrange(last)])
            expected, taken = arena.copy(), offset
            for span in spans:
                expected[span] = data[taken : (taken := taken + span.stop - span.start)]
            moved.clear()
            source.reader(offset, nbytes).fill([arena[span].data for span in spans])
            assert np.array_equal(arena, expected)
            assert sum(moved) >= MiB


def test_the_callers_memory_is_never_used_as_scratch(cold):
    path, _, moved = cold

    def fused(fill):
        module = torch.nn.Module()
        module.qkv = torch.nn.Parameter(fill(3072, 1024))
        module.k = torch.nn.Parameter(module.qkv.data[1024:2048])
        return module

    wanted = {name: tensor.clone() for name, tensor in fused(torch.rand).state_dict().items()}
    streamer.load_into(module := fused(torch.zeros), write(wanted, path))
    assert_identical(module.state_dict(), wanted)
    assert moved and sum(moved) == 0


def test_a_short_direct_read_is_resumed(cold, monkeypatch):
    path, tensors, moved = cold
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][: 3 * MiB]], at))
    assert_identical(streamer.load(path, config=streamer.Config(readers=1)), tensors)
    assert sum(moved) > 15 * MiB


def test_a_kernel_whose_fork_is_unsafe_reads_through_the_page_cache(cold, monkeypatch):
    path, tensors, moved = cold
    monkeypatch.setattr(direct, "_FORK_SAFE", False)
    assert_identical(streamer.load(path), tensors)
    assert sum(moved) == 0


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("call", ["open", "preadv"])
def test_a_file_system_that_refuses_them(cold, staged, call, monkeypatch, caplog):
    caplog.set_level("DEBUG", "streamer")
    path, tensors, moved = cold
    real = getattr(os, call)

    def refusing(first, second, *rest):
        if (second if call == "open" else fcntl.fcntl(first, fcntl.F_GETFL)) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(first, second, *rest)

    monkeypatch.setattr(os, call, refusing)
    assert_identical(streamer.load(path, device=LateDevice() if staged else "cpu"), tensors)
    assert sum(moved) == 0
    assert f"{path}: direct reads refused" in caplog.text


def test_a_file_system_that_refuses_mmap(checkpoint, tensors, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr("streamer.sources.local.source.map_private", refuse)
    with pytest.warns(streamer.StreamerWarning, match="cannot be mapped"):
        assert_identical(streamer.load(checkpoint, mmap=True), tensors)


def test_a_cached_file_is_not_cold(tmp_path):
    (tmp_path / "f").write_bytes(bytes(64 * MiB))
    with (tmp_path / "f").open("rb") as file:
        assert direct.is_cached(file.fileno(), 64 * MiB) is not False


def test_a_file_in_shared_memory_counts_as_cached():
    with open(os.memfd_create("weights"), "wb") as file:
        file.write(bytes(64 * MiB))
        assert direct.is_cached(file.fileno(), 64 * MiB) is True
