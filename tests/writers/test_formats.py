"""What `save` writes opens in each format's own reader, and in ours."""

import json
import os
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from tensorizer import CryptographyError, TensorDeserializer, TensorSerializer
from tensorizer.serialization import HashMismatchError

import streamer
from streamer.formats.safetensors.header import TORCH_NAMES
from streamer.writers import disk
from tests.rigs.tensors import assert_identical, random_tensor
from tests.writers.readers import (
    awkward_tensors,
    each_format,
    read,
    read_pt,
    read_tensorizer,
    resolved,
)

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

TINY = streamer.Config(staging_bytes=8192)
KEY = bytes(range(32))
COMMON = [name for name in TORCH_NAMES.values() if name != "float4_e2m1fn_x2"]
OPAQUE = ("bfloat16", "float8", "complex32", "bits")
DTYPES = {
    ".safetensors": [*COMMON, "float4_e2m1fn_x2"],
    ".pt": [*COMMON, "float4_e2m1fn_x2", "complex128", "complex32", "bits8", "bits16"],
    ".tensors": [*COMMON, "complex128", "complex32", "bits8", "bits16"],
}


@st.composite
def checkpoints(draw, suffix):
    names = st.text(st.characters(codec="utf-8"), max_size=12) | st.sampled_from(["\x1e[0]", 'a"'])
    dtypes = [getattr(torch, name) for name in DTYPES[suffix] if hasattr(torch, name)]
    tensors = {}
    for seed, name in enumerate(draw(st.lists(names, min_size=1, max_size=6, unique=True))):
        dtype = draw(st.sampled_from(dtypes))
        opaque = suffix == ".tensors" and any(kind in str(dtype) for kind in OPAQUE)
        sizes = st.sampled_from([1, 2, 3, 7, 33, *([] if opaque else [0])])
        shape = draw(st.lists(sizes, min_size="float4" in str(dtype), max_size=3))
        tensors[name] = random_tensor(shape, dtype, seed)
    return tensors


@each_format
@settings(max_examples=60)
@given(data=st.data())
def test_any_dtypes_shapes_and_names(tmp_path_factory, suffix, data):
    tensors = data.draw(checkpoints(suffix))
    path = tmp_path_factory.getbasetemp() / f"property{suffix}"
    streamer.save(tensors, path, config=data.draw(st.sampled_from([None, TINY])))
    assert_identical(read(path), tensors)
    assert_identical(streamer.load(path, verify=True), tensors)


@settings(max_examples=25)
@given(tensors=checkpoints(".tensors"))
def test_any_encrypted_tensors(tmp_path_factory, tensors):
    path = tmp_path_factory.getbasetemp() / "property-encrypted.tensors"
    streamer.save(tensors, path, key=KEY)
    assert_identical(read_tensorizer(path, KEY), tensors)
    assert_identical(streamer.load(path, key=KEY, verify=True), tensors)


@each_format
@pytest.mark.parametrize("config", [None, TINY])
def test_views_ties_conjugates_and_gradients(tmp_path, suffix, config):
    tensors, path = awkward_tensors(), tmp_path / f"a b é{suffix}"
    streamer.save(tensors, path, config=config)
    assert_identical(read(path), resolved(tensors))
    assert_identical(streamer.load(path, verify=True), resolved(tensors))


@each_format
def test_saving_repeats_exactly_and_carries_checksums(tmp_path, tensors, suffix):
    first, second = tmp_path / f"1{suffix}", tmp_path / f"2{suffix}"
    streamer.save(tensors, first)
    streamer.save(tensors, second, config=TINY)
    data = bytearray(first.read_bytes())
    assert data == second.read_bytes()
    data[len(data) // 2] ^= 1
    first.write_bytes(data)
    with pytest.raises(streamer.IntegrityError):
        streamer.load(first, verify=True)
    if suffix == ".tensors":
        with pytest.raises(HashMismatchError):
            read(first)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_no_tensors(tmp_path, suffix):
    streamer.save({}, tmp_path / f"m{suffix}")
    assert read(tmp_path / f"m{suffix}") == streamer.load(tmp_path / f"m{suffix}") == {}


def test_an_empty_opaque_tensor_is_beyond_tensorizer_itself(tmp_path):
    tensors, path = {"a": torch.empty(0, 2, dtype=torch.bfloat16)}, tmp_path / "m.tensors"
    with pytest.warns(streamer.StreamerWarning, match="cast 'a'"):
        streamer.save(tensors, path)
    assert_identical(streamer.load(path, verify=True), tensors)
    writer = TensorSerializer(tmp_path / "own.tensors")
    writer.write_state_dict(tensors)
    writer.close()
    with pytest.raises(TypeError, match="not understood"):
        read(tmp_path / "own.tensors")


def test_safetensors_keeps_metadata_and_aligns_every_tensor(tmp_path, tensors):
    path, metadata = tmp_path / "m.safetensors", {"note": 'é "\n', "streamer.checksums": "stale"}
    streamer.save(tensors, path, metadata=metadata)
    with safe_open(path, "pt") as file:
        assert file.metadata()["note"] == metadata["note"]
    assert_identical(streamer.load(path, verify=True), tensors)
    data = path.read_bytes()
    base = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:base])
    assert base % 4096 == 0
    assert not any(header[name]["data_offsets"][0] % t.itemsize for name, t in tensors.items())


@pytest.mark.parametrize("mmap", [False, True])
def test_pt_keeps_shared_storages_and_nothing_unused(tmp_path, mmap):
    tensors, path = awkward_tensors(), tmp_path / "m.pt"
    streamer.save(tensors, path)
    got = read_pt(path, mmap)
    assert_identical(got, resolved(tensors))
    sharing = ("base", "tied", "rows", "transposed", "stepped")
    assert len({got[name].untyped_storage().data_ptr() for name in sharing}) == 1
    assert got["stepped"].stride() == tensors["stepped"].stride()
    assert got["alone_slice"].untyped_storage().nbytes() == tensors["alone_slice"].nbytes


def test_pt_records_are_aligned_for_direct_io(tmp_path):
    path = tmp_path / "m.pt"
    streamer.save({"a": torch.ones(3), "b": torch.ones(1 << 18), "c": torch.ones(5)}, path)
    got = torch.load(path, mmap=True)
    assert [got[n].data_ptr() % size for n, size in zip("abc", (64, 4096, 64), strict=True)] == [
        0
    ] * 3


def test_pt_with_more_entries_than_a_plain_zip_holds(tmp_path):
    values = torch.arange(66_000, dtype=torch.int32)
    path = tmp_path / "m.pt"
    streamer.save({str(n): value.clone() for n, value in enumerate(values)}, path)
    with zipfile.ZipFile(path) as archive:
        assert archive.read("archive/data/65999") == (65_999).to_bytes(4, "little")
    assert len(torch._C.PyTorchFileReader(str(path)).get_all_records()) == 66_003


@pytest.fixture
def sparse_writes(monkeypatch):
    """Leave a hole for each chunk of one repeated zero, so that 4 GiB take no disk."""
    pwrite = os.pwrite
    monkeypatch.setattr(
        disk.os,
        "pwrite",
        lambda fd, data, at: len(data) if len(data) > 1 << 20 else pwrite(fd, data, at),
    )


def test_pt_above_4_gib(tmp_path, sparse_writes):
    huge, path = torch.zeros(1 << 21, dtype=torch.uint8).expand(2049, -1), tmp_path / "m.pt"
    streamer.save({"huge": huge, "after": torch.arange(5)}, path)
    with zipfile.ZipFile(path) as archive:
        assert archive.getinfo("archive/data/0").file_size == huge.nbytes > 1 << 32
        assert archive.read("archive/data/1") == torch.arange(5).numpy().tobytes()
    for got in (torch.load(path, mmap=True), streamer.load(path, mmap=True)):
        assert got["huge"].shape == huge.shape
        assert got["after"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("key", [None, KEY])
def test_tensorizer_dimensions_above_32_bits(tmp_path, key):
    tensors = {"small": torch.ones(3), "long": torch.empty(0, (1 << 32) + 1)}
    streamer.save(tensors, tmp_path / "m.tensors", key=key)
    assert_identical(read_tensorizer(tmp_path / "m.tensors", key), tensors)
    assert_identical(streamer.load(tmp_path / "m.tensors", key=key, verify=True), tensors)


@pytest.mark.parametrize("key", [KEY, "pässphrase"])
@pytest.mark.filterwarnings("error::streamer.StreamerWarning")
def test_encryption(tmp_path, key):
    sizes = (1, (2 << 20) - 1, 2 << 20, (4 << 20) + 1)
    tensors = {f"t{size}": random_tensor((size,), torch.uint8, size) for size in sizes}
    tensors["strided"] = random_tensor((1001, 701), torch.float32).t()
    path = tmp_path / "m.tensors"
    streamer.save(tensors, path, key=key, config=streamer.Config(staging_bytes=5 << 20))
    assert_identical(read_tensorizer(path, key), tensors)
    assert_identical(streamer.load(path, key=key, verify=True), tensors)
    assert tensors[f"t{2 << 20}"][:32].numpy().tobytes() not in path.read_bytes()
    with pytest.raises(CryptographyError):
        read_tensorizer(path, bytes(32))
    with pytest.raises(CryptographyError):
        TensorDeserializer(path)


def test_equal_tensors_encrypt_differently(tmp_path):
    path = tmp_path / "m.tensors"
    streamer.save(dict.fromkeys("ab", torch.zeros(1 << 20)), path, key=KEY)
    data = path.read_bytes()
    assert all(data.count(data[at : at + 32]) == 1 for at in range(4096, 8 << 20, 2 << 20))
