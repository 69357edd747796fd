import asyncio
import dataclasses
import gc
import io
import os
import weakref

import pytest
import torch

import streamer
from streamer import Config
from tests.rigs.processes import run_python, wait_until
from tests.rigs.tensors import (
    assert_identical,
    cast,
    random_tensor,
    raw_file,
    small_model,
    write,
    write_sharded,
    write_sparse,
)

MiB = 1 << 20
TINY = Config(readers=3, chunk_bytes=20_000, staging_bytes=100_000)


def by_aload(source, **options):
    return asyncio.run(streamer.aload(source, **options))


def by_stream(source, **options):
    return dict(streamer.stream(source, **options))


def by_astream(source, **options):
    async def gather():
        return {name: tensor async for name, tensor in streamer.astream(source, **options)}

    return asyncio.run(gather())


every_way = pytest.mark.parametrize("load", [streamer.load, by_aload, by_stream, by_astream])


@every_way
@pytest.mark.parametrize("config", [None, TINY])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_values(load, config, dtype, checkpoint, tensors):
    expected = cast(tensors, dtype) if dtype else tensors
    assert_identical(load(checkpoint, dtype=dtype, config=config), expected)


def test_every_spelling_of_a_sharded_model(tensors, tmp_path, monkeypatch):
    index = write_sharded(tensors, tmp_path / "my modèle")
    monkeypatch.chdir(index.parent)
    shards = sorted(index.parent.glob("*.safetensors"))
    for source in (index, index.parent, index.as_uri(), index.name, ".", shards):
        assert_identical(streamer.load(source), tensors)


def test_cast_leaves_all_but_ordinary_floats_alone(tmp_path):
    kinds = (torch.float8_e4m3fn, torch.complex64, torch.int32, torch.bool)
    kept = {str(dtype): random_tensor((5, 3), dtype) for dtype in kinds}
    path = write(kept | {"w": torch.ones(3)}, tmp_path / "m.safetensors")
    assert_identical(streamer.load(path, dtype="fp16"), kept | {"w": torch.ones(3).half()})


def test_what_is_left_out_is_not_read(checkpoint, tensors, origin):
    got = streamer.load(
        f"{origin.url}/{checkpoint.name}", include=["layers.[01].*"], exclude=["*.weight"]
    )
    names = [f"layers.{n}.{part}" for n in (0, 1) for part in ("gate", "bias")]
    assert_identical(got, {name: tensors[name] for name in names})
    assert origin.served < sum(t.nbytes for t in got.values()) + 80_000


def test_include_that_matches_nothing_is_a_mistake(checkpoint):
    with pytest.raises(streamer.StreamerError, match="matches no tensor"):
        streamer.load(checkpoint, include=["lyers.*"])


def test_inspect_reads_only_the_header(tensors, tmp_path, origin):
    write(tensors, tmp_path / "m.safetensors", {"note": "ünï"})
    found = streamer.inspect(f"{origin.url}/m.safetensors")
    assert {n: (t.dtype, t.shape, t.bytes) for n, t in found.tensors.items()} == {
        n: (t.dtype, tuple(t.shape), t.nbytes) for n, t in tensors.items()
    }
    assert (found.format, found.metadata) == ("safetensors", {"note": "ünï"})
    assert found.bytes == sum(t.nbytes for t in tensors.values())
    assert len(origin.answers) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.bytes = 0


def test_each_tensor_owns_aligned_memory(checkpoint, tensors):
    got = streamer.load(checkpoint)
    for tensor in got.values():
        assert tensor.data_ptr() % 64 == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    torch.save(got["mask"], saved := io.BytesIO())
    assert saved.tell() < 4096
    got.pop("layers.1.weight").zero_()
    assert_identical(got, {name: tensors[name] for name in got})


def test_tensors_larger_than_the_budget_when_the_caller_keeps_all(tmp_path):
    tensors = {f"t{n}": random_tensor((MiB,), torch.uint8, n) for n in range(64)}
    tensors["large"] = random_tensor((9 * MiB,), torch.uint8)
    path = write(tensors, tmp_path / "m.safetensors")
    assert_identical(by_stream(path, config=Config(staging_bytes=4 * MiB)), tensors)


def test_stream_reads_a_bounded_way_ahead(tmp_path):
    path = write_sparse(tmp_path / "m.safetensors", [4 * MiB] * 50)
    reports = []
    config = Config(staging_bytes=16 * MiB)
    for taken, _ in enumerate(streamer.stream(path, config=config, progress=reports.append), 1):
        if taken == 2:
            seen = len(reports)
            wait_until(lambda seen=seen: len(reports) > seen + 5)
            assert reports[-1].read_bytes <= taken * 4 * MiB + config.staging_bytes
    assert reports[-1].read_bytes == 200 * MiB


def test_stream_keeps_nothing_that_the_caller_drops(checkpoint):
    for _, tensor in streamer.stream(checkpoint):
        reference = weakref.ref(tensor)
        del tensor, _
        assert reference() is None


@every_way
def test_transform(load, checkpoint, tensors):
    got = load(checkpoint, config=TINY, transform=lambda name, t: t * 2 if "bias" in name else t)
    assert_identical(got, {n: t * 2 if "bias" in n else t for n, t in tensors.items()})


def test_transform_runs_in_the_callers_grad_mode(checkpoint):
    scale = torch.ones((), requires_grad=True)
    with torch.no_grad():
        got = streamer.load(checkpoint, transform=lambda name, tensor: tensor * scale)
    assert not any(tensor.requires_grad for tensor in got.values())


@pytest.mark.parametrize("mmap", [False, True])
def test_a_transform_in_place_acts_once_on_each_of_two_tied_tensors(mmap, tmp_path):
    weight = torch.ones(2)
    torch.save({"a": weight, "b": weight}, tmp_path / "m.pt")
    got = streamer.load(tmp_path / "m.pt", mmap=mmap, transform=lambda name, t: t.mul_(2))
    assert_identical(got, {"a": weight * 2, "b": weight * 2})


def test_tensor_above_4_gib(tmp_path):
    size = (4 << 30) + 5
    path = write_sparse(tmp_path / "m.safetensors", [size])
    with path.open("r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"end")
    # One read of all of it, though one system call moves at most 2 GiB.
    config = Config(readers=1, chunk_bytes=8 << 30, staging_bytes=32 << 30)
    tensor = streamer.load(path, config=config)["t0"]
    assert (len(tensor), bytes(tensor[-4:].tolist())) == (size, b"\0end")


async def test_blocking_calls_work_inside_a_running_loop(checkpoint, tensors):
    for got in (streamer.load(checkpoint), by_stream(checkpoint)):
        assert_identical(got, tensors)


def test_loads_after_fork_and_exits_with_a_stream_unfinished(checkpoint):
    script = """
        import os, sys, streamer
        config = streamer.Config(staging_bytes=8192)
        unfinished = streamer.stream(sys.argv[1], config=config, transform=lambda name, t: t)
        next(unfinished)
        streamer.load(sys.argv[1], dtype="float64")
        if not os.fork():
            sys.exit(len(streamer.load(sys.argv[1], dtype="float64")))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(script, checkpoint) == "14\n"


def test_figures(checkpoint, tensors):
    nbytes = sum(t.nbytes for t in tensors.values())
    reports = []
    streamer.load(checkpoint, progress=reports.append)
    stats = reports[-1]
    assert [report.done for report in reports].count(True) == 1
    assert (stats.done, stats.path, stats.tensors, stats.total_tensors) == (True, "direct", 14, 14)
    assert stats.bytes == stats.total_bytes == stats.read_bytes == nbytes
    assert 0 < stats.read_seconds < stats.seconds
    assert stats.gbps == nbytes / stats.seconds / 1e9
    assert (stats.copy_bytes, stats.copy_gbps, stats.gpu_memory) == (0, 0, None)


def test_host_memory_figures(tmp_path):
    reports = []
    path = write_sparse(tmp_path / "m.safetensors", [100 * MiB])
    gc.collect()
    streamer.load(path, progress=reports.append)
    memory = reports[-1].host_memory
    assert memory.peak >= memory.after > memory.before + 90 * MiB


def test_progress_bar_leaves_standard_output_alone(checkpoint, capsys):
    streamer.load(checkpoint, progress=True)
    printed = capsys.readouterr()
    assert (printed.out, "1.6/1.6 MB" in printed.err) == ("", True)


@every_way
def test_mmap_views_are_private(load, checkpoint, tensors):
    reports = []
    got = load(checkpoint, mmap=True, progress=reports.append)
    assert_identical(got, tensors)
    assert (reports[-1].path, reports[-1].read_bytes) == ("mmap", 0)
    got["layers.0.weight"].zero_()
    assert_identical(streamer.load(checkpoint), tensors)


def test_mmap_copies_what_it_cannot_view(tmp_path, checkpoint, tensors):
    header = {
        "a": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "b": {"dtype": "F64", "shape": [1], "data_offsets": [3, 11]},
    }
    value = torch.tensor([1.5], dtype=torch.float64)
    (tmp_path / "odd").write_bytes(raw_file(header, b"abc" + value.numpy().tobytes()))
    got = streamer.load(tmp_path / "odd", mmap=True)
    assert (got["b"].item(), got["b"].data_ptr() % 8) == (1.5, 0)
    got = streamer.load(checkpoint, mmap=True, dtype=torch.float16)
    assert_identical(got, cast(tensors, torch.float16))


def test_mmap_refuses_a_url(checkpoint, origin):
    with pytest.raises(streamer.StreamerError, match="needs local files"):
        streamer.load(f"{origin.url}/{checkpoint.name}", mmap=True)


def test_renaming_a_new_file_over_the_old_does_not_mix_them(checkpoint, tensors, tmp_path):
    arriving = streamer.stream(checkpoint, config=TINY, transform=lambda name, t: t)
    first = next(arriving)
    write(small_model(seed=1), tmp_path / "new").rename(checkpoint)
    assert_identical(dict([first, *arriving]), tensors)


@pytest.mark.parametrize("keep", [1.0, 0.5])
@pytest.mark.parametrize("dtype", [None, torch.float64], ids=["in place", "staged"])
def test_rewriting_the_file_in_mid_load_is_an_error(keep, dtype, checkpoint, tmp_path):
    other = write(small_model(seed=1), tmp_path / "new").read_bytes()
    os.utime(checkpoint, (1, 1))
    arriving = streamer.stream(checkpoint, config=TINY, dtype=dtype, transform=lambda name, t: t)
    next(arriving)
    checkpoint.write_bytes(other[: int(len(other) * keep)])
    os.utime(checkpoint, (1, 1))  # As `cp -p` does.
    with pytest.raises(streamer.IntegrityError, match="written to during the load"):
        list(arriving)
