"""`streamer convert`, and the memory that writing takes."""

import itertools
import json
import os

import pytest
import torch
from typer.testing import CliRunner

import streamer
from streamer.units import MiB
from streamer_app.cli import cli
from tests.rigs.processes import run_python
from tests.rigs.tensors import assert_identical, cast, write, write_sharded, write_sparse
from tests.writers.readers import SUFFIXES, awkward_tensors, each_format, read, read_tensorizer

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing to verify")


def command(*arguments, env=None):
    result = CliRunner().invoke(
        cli, ["convert", *map(str, arguments)], env=env, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


@each_format
@pytest.mark.parametrize("source", SUFFIXES)
def test_every_pair_of_formats(tmp_path, tensors, source, suffix):
    tensors |= {"empty": torch.empty(2, 0)}
    streamer.save(tensors, tmp_path / f"a{source}")
    report = json.loads(command(tmp_path / f"a{source}", tmp_path / f"b{suffix}", "--json"))
    assert_identical(read(tmp_path / f"b{suffix}"), tensors)
    assert report["files"] == [str(tmp_path / f"b{suffix}")]
    assert (report["tensors"], report["verified"]) == (len(tensors), True)


@each_format
@pytest.mark.parametrize("dtype", [None, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("staging", [8192, 256 * MiB])
def test_views_and_ties_from_torch(tmp_path, suffix, dtype, staging):
    tensors = {name: tensor.detach() for name, tensor in awkward_tensors().items()}
    for name in ("bits", "conjugate", "negative"):
        del tensors[name]
    tensors["nothing"] = torch.empty(0, 3, dtype=torch.int8)
    source, path = tmp_path / "a.pt", tmp_path / f"b{suffix}"
    torch.save(tensors, source)
    streamer.convert(source, path, dtype=dtype, config=streamer.Config(staging_bytes=staging))
    got = read(path)
    assert_identical(got, cast(tensors, dtype) if dtype else tensors)
    assert (got["base"].data_ptr() == got["tied"].data_ptr()) == (suffix == ".pt")


@each_format
def test_onto_itself(tmp_path, tensors, suffix):
    path = tmp_path / f"m{suffix}"
    streamer.save(tensors, path)
    command(path, path, "--dtype", "bf16", "--exclude", "mask")
    del tensors["mask"]
    assert_identical(read(path), cast(tensors, torch.bfloat16))
    assert os.listdir(tmp_path) == [path.name]


def test_a_sharded_folder_onto_itself(tmp_path, tensors):
    write_sharded(tensors, tmp_path)
    report = json.loads(command(tmp_path, tmp_path, "--shard-size", "600k", "--json"))
    assert sorted(map(str, tmp_path.iterdir())) == sorted(report["files"])
    assert_identical(streamer.load(tmp_path, verify=True), tensors)


def test_merging_shards_into_a_named_file_keeps_them(tmp_path, tensors):
    index = write_sharded(tensors, tmp_path)
    command(index, tmp_path / "model.safetensors")
    assert_identical(read(tmp_path / "model.safetensors"), tensors)
    assert_identical(streamer.load(index), tensors)


@pytest.mark.parametrize("source", SUFFIXES)
def test_a_damaged_source_gets_no_fresh_checksums(tmp_path, tensors, source):
    path = tmp_path / f"m{source}"
    streamer.save(tensors, path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(streamer.IntegrityError):
        command(path, f"{tmp_path}/", "--shard-size", "300k")
    assert os.listdir(tmp_path) == [path.name]
    assert "not verified" in command(path, tmp_path / "b.pt", "--no-verify")


def test_a_damaged_strided_tensor_is_caught_too(tmp_path):
    path = tmp_path / "m.pt"
    torch.save({"a": torch.ones(300, 200).t()}, path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(streamer.IntegrityError):
        command(path, tmp_path / "b.safetensors")


def test_changing_the_key(tmp_path, tensors):
    path = tmp_path / "m.tensors"
    streamer.save(tensors, path, key="old secret")
    output = command(path, path, env={"STREAMER_KEY": "old secret", "STREAMER_NEW_KEY": "secret"})
    assert_identical(read_tensorizer(path, "secret"), tensors)
    assert "tensorizer, encrypted" in output and "secret" not in output
    with pytest.warns(streamer.StreamerWarning, match="b.pt will not be"):
        command(path, tmp_path / "b.pt", env={"STREAMER_KEY": "secret"})


def test_metadata_is_carried_or_its_loss_is_told(tmp_path, tensors):
    source = write(tensors, tmp_path / "a.safetensors", {"format": "pt", "licence": "MIT"})
    command(source, tmp_path / "b.safetensors")
    assert streamer.inspect(tmp_path / "b.safetensors").metadata["licence"] == "MIT"
    with pytest.warns(streamer.StreamerWarning, match="will lack 'licence'"):
        command(source, tmp_path / "b.pt")


def test_from_http_to_s3_and_onto_itself(origin, minio, checkpoint, tensors):
    url = f"s3://{minio.bucket}/converted/m.tensors"
    command(f"{origin.url}/{checkpoint.name}", url)
    command(url, url, "--dtype", "fp16")
    assert_identical(streamer.load(url, verify=True), cast(tensors, torch.float16))


def test_memory_is_bounded_for_one_huge_tensor(tmp_path, minio):
    script = """
        import os, sys, torch, streamer
        from streamer.runtime.capacity import resident_memory

        source, folder, bucket = sys.argv[1:]
        config = streamer.Config(staging_bytes=16 << 20, chunk_bytes=5 << 20)
        os.fsync = lambda fd: None  # The disk's speed is not what is tested.
        streamer.save({"warm": torch.ones(9, 9).t()}, f"{bucket}/warm.pt")
        before = resident_memory().now
        for path in (f"{folder}/m.pt", f"{bucket}/m.safetensors"):
            streamer.convert(source, path, verify=False, config=config)
        strided = {"a": torch.ones(1 << 10).expand(2, 1 << 15, -1)}
        streamer.save(strided, f"{folder}/m.tensors", key=bytes(32), config=config)
        print(resident_memory().high_water - before)
    """
    source = write_sparse(tmp_path / "huge.safetensors", [256 * MiB])
    assert int(run_python(script, source, tmp_path, f"s3://{minio.bucket}/bounded")) < 128 * MiB
    for name in ("m.pt", "m.tensors"):
        assert (tmp_path / name).stat().st_size > 256 * MiB
        (tmp_path / name).unlink()


def converted(source, path, **settings):
    return streamer.convert(source, path, config=streamer.Config(**settings))


@pytest.mark.parametrize("reading", [0, 1])
def test_damage_to_either_reading_of_a_tied_tensor_is_found(origin, tmp_path, reading):
    tied = torch.randn(512, 1024)
    torch.save({"embed": tied, "head": tied}, tmp_path / "a.pt")
    marker = tied[300, :16].numpy().tobytes()
    readings = itertools.count()

    def meddle(answer):
        if marker in answer.body and next(readings) == reading:
            answer.body = answer.body.replace(marker, bytes(len(marker)))

    origin.meddle = meddle
    with pytest.raises(streamer.IntegrityError):
        converted(f"{origin.url}/a.pt", tmp_path / "b.safetensors")
    assert not (tmp_path / "b.safetensors").exists()


@pytest.mark.parametrize("staging", [64 << 10, 256 * MiB])
def test_strided_tensors_come_from_the_checked_pass(origin, tmp_path, staging):
    tensors = {f"conv{n}": torch.randn(64, 1 + n % 5 * 200).t() for n in range(100)}
    torch.save(tensors, source := tmp_path / "a.pt")
    converted(f"{origin.url}/a.pt", tmp_path / "b.safetensors", staging_bytes=staging)
    assert_identical(read(tmp_path / "b.safetensors"), tensors)
    assert origin.served < 1.1 * source.stat().st_size
