import json
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash
import zstandard

import streamer
from tests.conftest import missing
from tests.formats.mutation import mutate
from tests.rigs.modelexpress import open_writer
from tests.rigs.tensors import assert_identical, bits, random_tensor, small_model, write

from .rig import stepped

INDEX = "model.safetensors.index.json"


def models(count):
    result = [small_model(layers=1) | {"large": random_tensor((1500, 1000), torch.bfloat16)}]
    for step in range(1, count):
        result.append(stepped(result[-1], step))
    return result


def write_slime(root, version, old, new, encoding="xor"):
    """A version's folder, by the description of slime's format."""
    folder, frames, sums = root / f"weight_v{version:06}", {}, {}
    for name in new:
        before, after = bits(old[name]).numpy(), bits(new[name]).numpy()
        if len(places := np.flatnonzero(before != after)):
            listed = np.array([len(places), *places], "<u4").tobytes() + after[places].tobytes()
            plain = (before ^ after).tobytes() if encoding == "xor" else listed
            frames[name] = np.frombuffer(zstandard.compress(plain, 1), np.uint8)
            sums[name] = xxhash.xxh3_128_hexdigest(after.tobytes())
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(
        frames, folder / (shard := "model-00000-of-00001.safetensors"), sums
    )
    metadata = {"version": f"{version:06}", "base_version": f"{version - 1:06}"}
    metadata |= {"delta_encoding": encoding, "compression_format": "zstd"}
    metadata |= {"checksum_format": "xxh3-128"}
    index = {"metadata": metadata, "weight_map": dict.fromkeys(frames, shard)}
    (folder / INDEX).write_text(json.dumps(index))
    return folder


@pytest.fixture
def modelexpress(tmp_path, monkeypatch):
    try:
        import modelexpress_rl.train.methods.canonical_delta  # noqa: F401
    except ImportError:
        missing("modelexpress")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with open_writer(tmp_path / "updates") as writer:
        yield writer


def test_what_modelexpress_writes(modelexpress, tmp_path, origin):
    steps = models(5)
    steps.insert(2, steps[1])  # Nothing changes, so that version has no shard.
    base = write(steps[0], tmp_path / "base/model.safetensors").parent
    modelexpress.prepare_base(steps[0])
    folders = [base] + [modelexpress.publish(steps[n], full=n == 4) for n in range(1, 6)]
    for n in (1, 2, 3):
        assert_identical(streamer.load([base, folders[n]]), steps[n])
    assert_identical(streamer.load([base, modelexpress.root], version=3), steps[3])
    assert_identical(streamer.load(modelexpress.root, version=4), steps[4])
    assert_identical(streamer.load(modelexpress.root), steps[5])
    assert_identical(streamer.load(f"{origin.url}/updates?token=x", version=5), steps[5])
    assert all("token=x" in answer.request.path for answer in origin.answers)
    renamed = [shutil.move(folders[n], tmp_path / f"step-{n}") for n in (1, 2, 3)]
    assert_identical(streamer.load([base, *renamed]), steps[3])
    with pytest.raises(streamer.IntegrityError, match="adler32"):
        streamer.load([write(steps[1], tmp_path / "wrong.safetensors"), renamed[0]])


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_what_slime_writes(tmp_path, encoding):
    steps = models(3)
    base = write(steps[0], tmp_path / "base.safetensors")
    for n in (1, 2):
        folder = write_slime(tmp_path / "run", n, steps[n - 1], steps[n], encoding)
    (tmp_path / "run/weight_v000003").mkdir()  # It is still being written.
    config = streamer.Config(chunk_bytes=1 << 18)
    assert_identical(streamer.load([base, tmp_path / "run"], config=config), steps[2])
    piece = streamer.load([base, folder], shard=streamer.Shard(1, 2, {"large": 1}))["large"]
    assert_identical({"large": piece}, {"large": steps[2]["large"][:, 500:]})
    with pytest.raises(streamer.NotFoundError, match="give a list of that checkpoint"):
        streamer.load(folder)
    wrong = write(stepped(steps[0], 99), tmp_path / "wrong.safetensors")
    with streamer.open([wrong, folder]) as opened, pytest.raises(streamer.IntegrityError):
        opened.read([streamer.Read("large", slices=(slice(0, 1),))])
    shutil.rmtree(tmp_path / "run/weight_v000001")
    with pytest.warns(streamer.StreamerWarning, match="taken to be version '000001'"):
        got = streamer.load([write(steps[1], tmp_path / "one.safetensors"), folder])
    assert_identical(got, steps[2])


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_a_damaged_delta_never_gives_wrong_bytes(tmp_path, encoding):
    old = {"a": torch.arange(300.0), "b": torch.arange(90.0)}
    new = stepped(old, 0, 0.2)
    base = write(old, tmp_path / "base.safetensors")
    folder = write_slime(tmp_path / "run", 1, old, new, encoding)
    [shard] = folder.glob("*.safetensors")
    whole, refused, chance = shard.read_bytes(), 0, random.Random(0)
    for _ in range(40):
        shard.write_bytes(mutate(whole, chance))
        try:
            assert_identical(streamer.load([base, folder]), new)
        except (streamer.FormatError, streamer.IntegrityError):
            refused += 1
    assert refused > 30
