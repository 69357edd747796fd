"""Headers that safetensors' own writer would not make."""

import json

import pytest
import torch

import streamer
from streamer.errors import FormatError
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, bits, raw_file, write, write_sharded


def row(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


ROW = json.dumps(row()).encode()
BAD = {
    "overlap": (raw_file({"a": row(), "b": row(offsets=(2, 6))}, bytes(6)), "overlaps.* 2 bytes"),
    "alias": (raw_file({"a": row(), "b": row()}, bytes(4)), "overlaps.* 4 bytes"),
    "gap": (raw_file({"a": row(offsets=(3, 7))}, bytes(7)), "gap of 3 bytes"),
    "backwards": (raw_file({"a": row(offsets=(4, 0))}, bytes(4)), "'a' lacks"),
    "wrong length": (raw_file({"a": row(shape=(2,))}, bytes(4)), "needs 8 bytes.*span 4"),
    "negative size": (raw_file({"a": row(shape=(-1, -1))}, bytes(4)), "'a' lacks"),
    "float size": (raw_file({"a": row(shape=(1.0,))}, bytes(4)), "'a' lacks"),
    "bool size": (raw_file({"a": row(shape=(True,))}, bytes(4)), "'a' lacks"),
    "rank": (raw_file({"a": row(shape=(1,) * 65)}, bytes(4)), "'a' lacks"),
    "overflow": (raw_file({"a": row(shape=(0, 2**40, 2**40), offsets=(0, 0))}), "'a' lacks"),
    "petabyte": (raw_file({"a": row("U8", (2**50,), (0, 2**50))}), "truncated"),
    "listed dtype": (raw_file({"a": row(["F32"])}, bytes(4)), "'a' lacks"),
    "odd F4": (raw_file({"a": row("F4", (2, 3), (0, 3))}, bytes(3)), "even last dimension"),
    "no fields": (raw_file({"a": {}}), "'a' lacks"),
    "surrogate": (raw_file({"\ud800": row()}, bytes(4)), "lacks a valid name"),
    "twice": (raw_file(b'{"a":%s,"a":%s}' % (ROW, ROW), bytes(4)), "'a' twice"),
    "metadata": (raw_file({"__metadata__": {"k": 1}}), "'k' is not a string"),
    "not JSON": (raw_file(b"{a}"), "not JSON"),
    "not UTF-8": (raw_file(b'{"\xff":1}'), "not JSON"),
    "deep": (raw_file(b'{"a":' + b"[" * 100_000), "not JSON"),
    "long header": ((2**40).to_bytes(8, "little") + b"{}", "above 100000000"),
    "short header": ((99).to_bytes(8, "little") + b"{}", "107 bytes, but it has 10"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_header_is_refused_with_its_cause(case, path):
    if case == "odd F4" and not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this torch has no float4")
    data, cause = BAD[case]
    path.write_bytes(data)
    with pytest.raises(FormatError, match=f"{path.name}.*{cause}"):
        streamer.load(path)


@pytest.mark.parametrize("code", ["F6_E2M3", "Q4"])
def test_an_unknown_dtype_is_named_before_any_transfer(code, path):
    """Field case 3."""
    path.write_bytes(raw_file({"a": row(), "b": row(code, (4,), (4, 7))}, bytes(7)))
    device = LateDevice()
    with pytest.raises(FormatError, match=f"'b' has the dtype '{code}'"):
        streamer.load(path, device=device)
    assert not device.allocated


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("spaces", range(8))
def test_a_header_of_any_length(spaces, mmap, path):
    """Field case 4."""
    tensors = {"a": torch.ones(3).byte(), "b": torch.rand(2), "c": torch.rand(2).double()}
    header = {"a": row("U8", (3,), (0, 3)), "b": row("F32", (2,), (3, 11))}
    header["c"] = row("F64", (2,), (11, 27))
    data = b"".join(bits(tensor).numpy().tobytes() for tensor in tensors.values())
    path.write_bytes(raw_file(json.dumps(header).encode() + b" " * spaces, data))
    got = streamer.load(path, mmap=mmap)
    assert_identical(got, tensors)
    assert all(t.data_ptr() % (t.itemsize if mmap else 64) == 0 for t in got.values())


@pytest.mark.parametrize(
    ("content", "verdict"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in</title>", "HTML page"),
        (b"GGUF\3\0\0\0" + bytes(16), "GGUF"),
        (b"\x89PNG\r\n\x1a\n" + bytes(16), "no known format"),
    ],
)
def test_something_else_in_place_of_a_shard(content, verdict, tensors, tmp_path):
    """Field case 7."""
    write_sharded(tensors, tmp_path)
    (tmp_path / "model-00002-of-00003.safetensors").write_bytes(content)
    device = LateDevice()
    with pytest.raises(FormatError, match=f"00002-of.*{verdict}"):
        streamer.load(tmp_path, device=device)
    assert not device.allocated


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs a later torch")
def test_an_empty_tensor_in_deterministic_mode(tmp_path):
    empty = torch.empty(0, 2, dtype=torch.float4_e2m1fn_x2)
    path = write({"empty": empty}, tmp_path / "m.safetensors")
    torch.use_deterministic_algorithms(True)
    try:
        loaded = streamer.load(path)["empty"]
    finally:
        torch.use_deterministic_algorithms(False)
    assert (loaded.dtype, loaded.shape) == (empty.dtype, empty.shape)
