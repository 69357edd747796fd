"""Bad input is refused before anything is written."""

import os

import pytest
import torch

import streamer
from streamer.errors import OptionError, StreamerWarning
from tests.rigs.tensors import assert_identical
from tests.writers.readers import read, read_pt, read_tensorizer

ONE = {"a": torch.ones(2)}


def freed():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "name", "options", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), "m.pt", {}, "state_dict"),
        (lambda: {1: torch.ones(1)}, "m.pt", {}, "must be a string"),
        (lambda: {"a": ONE}, "m.pt", {}, "'a': it is a dict"),
        (lambda: {"a": torch.ones(1, device="meta")}, "m.pt", {}, "no values"),
        (lambda: {"a": torch.nn.UninitializedParameter()}, "m.pt", {}, "no values"),
        (lambda: {"a": torch.ones(2).to_sparse()}, "m.pt", {}, "sparse"),
        (lambda: {"a": freed()}, "m.pt", {}, "freed"),
        (lambda: {"a": Wrapper._make_wrapper_subclass(Wrapper, (2,))}, "m.pt", {}, "Wrapper"),
        (lambda: {"\ud800": torch.ones(1)}, "m.pt", {}, "Unicode"),
        (lambda: {"a": torch.ones([1] * 65)}, "m.tensors", {}, "65 dimensions"),
        (lambda: {"a": torch.empty(1, dtype=torch.uint4)}, "m.pt", {}, "no uint4"),
        (lambda: {"a": torch.empty(1, dtype=torch.uint4)}, "m.tensors", {}, "no uint4"),
        (lambda: {"a": torch.ones(1).cdouble()}, "m.safetensors", {}, "no complex128"),
        (lambda: {"__metadata__": torch.ones(1)}, "m.safetensors", {}, "rename"),
        (lambda: {"é" * 40_000: torch.ones(1)}, "m.tensors", {}, "80000 bytes"),
        (dict, "m.tensors", {}, "no tensors"),
        (ONE.copy, "m.gguf", {}, "implies no format"),
        (ONE.copy, "m.pt", {"format": "gguf"}, "format must be"),
        (ONE.copy, "m.pt", {"format": ""}, "format must be"),
        (ONE.copy, "m.pt", {"metadata": {"a": "b"}}, "metadata needs safetensors"),
        (ONE.copy, "m.pt", {"shard_bytes": 9}, "shard_bytes needs safetensors"),
        (ONE.copy, "m.safetensors", {"key": "secret"}, "key needs tensorizer"),
        (ONE.copy, "m.tensors", {"key": b"secret"}, "32 bytes, not 6"),
        (ONE.copy, "m.tensors", {"key": ""}, "not empty"),
        (ONE.copy, "m.tensors", {"key": "secret\ud800"}, "Unicode"),
        (ONE.copy, "m.safetensors", {"metadata": {"a": 1}}, "must be a string"),
        (ONE.copy, "m.safetensors", {"metadata": {"a": "x" * 10**8}}, "above safetensors'"),
        (ONE.copy, "m.safetensors", {"shard_bytes": 0}, "positive size"),
        (ONE.copy, "m.safetensors", {"config": {}}, "streamer.Config"),
    ],
)
def test_refusals(tmp_path, make, name, options, message):
    with pytest.raises(OptionError, match=message) as raised:
        streamer.save(make(), tmp_path / "new" / name, **options)
    assert "secret" not in str(raised.value)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "destination", ["", None, 3, "a\0.pt", "http://127.0.0.1:1/m.pt?sig=secret", "s3:///m.pt"]
)
def test_bad_destinations(destination):
    with pytest.raises(OptionError) as raised:
        streamer.save(ONE, destination)
    assert "secret" not in str(raised.value)


def test_destinations_and_formats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    streamer.save(ONE, "relative.BIN")
    streamer.save(ONE, (tmp_path / "a url.pth").as_uri())
    streamer.save(ONE, "deep/er/weights", format="tensorizer")
    streamer.save(ONE, "folder/")
    streamer.save(ONE, tmp_path / "deep", format="pt")
    for name in ("relative.BIN", "a url.pth", "deep/pytorch_model.bin"):
        assert_identical(read_pt(tmp_path / name), ONE)
    assert_identical(read_tensorizer(tmp_path / "deep/er/weights"), ONE)
    assert os.listdir("folder") == ["model.safetensors"]


def test_checksums_give_way_before_the_header_overflows(tmp_path):
    path, tensors = tmp_path / "a.safetensors", {f"t{n}": torch.tensor(n) for n in range(1000)}
    streamer.save(tensors, path, metadata={"note": ""})
    room = 100_000_000 - int.from_bytes(path.read_bytes()[:8], "little")
    with pytest.warns(StreamerWarning, match="checksums of 1000 tensors are left out"):
        streamer.save(tensors, path, metadata={"note": "x" * (room + 100)})
    with pytest.raises(OptionError, match="above safetensors' 100000000"):
        streamer.save(tensors, path, metadata={"note": "x" * (room + 30_000)})
    assert_identical(read(path), tensors)
    with pytest.warns(StreamerWarning, match="nothing to verify"):
        assert_identical(streamer.load(path, verify=True), tensors)


@pytest.mark.parametrize(
    ("limit", "suffix"),
    [
        ("saving.MAX_TENSORS", ".pt"),
        ("pt.MAX_TABLE_BYTES", ".pt"),
        ("tensorizer.MAX_TABLE_BYTES", ".tensors"),
    ],
)
def test_what_a_load_would_refuse_is_not_saved(tmp_path, monkeypatch, limit, suffix):
    monkeypatch.setattr(f"streamer.writers.{limit}", 1)
    with pytest.raises(OptionError, match="above the 1 that a load accepts"):
        streamer.save(ONE | {"b": torch.ones(1)}, tmp_path / f"a{suffix}")
    assert not os.listdir(tmp_path)
