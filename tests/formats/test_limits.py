"""Small files that ask for much are refused in little memory."""

import struct
import tracemalloc
import zipfile

import pytest
import torch

import streamer
from streamer.errors import DeadlineError, FormatError
from streamer.formats.pytorch import vocabulary as torch_pickle
from streamer.units import MiB
from tests.formats.writers import legacy, patch, pickled, rezipped, tensorize, with_pickle
from tests.rigs.tensors import raw_file

ONE = torch.ones(1)


def refused(path, cause, memory=16 * MiB):
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=cause):
            streamer.load(path)
        assert tracemalloc.get_traced_memory()[1] < memory
    finally:
        tracemalloc.stop()


def nested(depth, value):
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(("position", "what"), [(57, "tensor count"), (65, "index's size")])
def test_tensorizer_counts(position, what, path):
    patch(tensorize({"w": ONE}, path), position, struct.pack("<Q", 2**40))
    refused(path, f"{what} is {2**40}, above the limit")


def test_a_meta_tensor_cannot_grow_by_damage(path):
    data = tensorize({"w": torch.ones(77, device="meta")}, path).read_bytes()
    patch(path, data.index(struct.pack("<I", 77), 73), struct.pack("<I", 2**31))
    refused(path, "disagrees with the index")


@pytest.mark.parametrize(("position", "what"), [(32, "tensor count"), (40, "directory's size")])
def test_zip_counts(position, what, path):
    end = pickled(ONE, path).read_bytes().rindex(b"PK\6\6")
    patch(path, end + position, struct.pack("<Q", 2**40))
    refused(path, f"{what} is {2**40}, above the limit")


def test_a_header_of_empty_lists(path):
    path.write_bytes(raw_file(b'{"a":[' + b"[]," * 6_000_000 + b"[]]}"))
    refused(path, "lists and objects", 64 * MiB)


def test_nesting(path):
    assert len(streamer.load(pickled(nested(100, ONE), path))) == 1
    refused(pickled(nested(102, ONE), path), "nesting depth")
    refused(with_pickle(b"\x80\2)" + b"\x85" * 100_000 + b".", path), "nesting depth")


def test_a_container_that_doubles_at_each_level(path):
    full, barren = [ONE], [0]
    for _ in range(60):
        full, barren = [full, full], [barren, barren]
    refused(pickled(full, path), "length of its names")
    assert list(streamer.load(pickled({"w": ONE, "barren": barren}, path))) == ["w"]


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\2Nr\xff\xff\xff\xff0}.",  # Python would size its memo by this index.
        b"\x80\2})" + b"2\x86" * 80 + b"Ns.",  # It would hash this key for ever.
        b"\x80\2})" + b"\x85" * 200_000 + b"Ns.",  # Hashing this one overflows the C stack.
    ],
    ids=["memo", "wide key", "deep key"],
)
def test_what_breaks_pythons_unpickler_is_harmless(data, path):
    assert streamer.load(with_pickle(data, path)) == {}


def test_a_length_is_not_believed(path):
    refused(with_pickle(b"\x80\4\x8e" + struct.pack("<Q", 2**40) + b".", path), "ends inside")
    head = legacy(ONE, path).read_bytes()[:15]
    path.write_bytes(head + b"\x80\2X\xff\xff\xff\xff" + bytes(100))
    refused(path, "runs past")


def test_opcodes_that_make_no_tensors(path):
    with_pickle(b"\x80\2" + b"N" * 5_000_000 + b".", path)
    with pytest.raises(FormatError, match="opcode count is above the limit"):
        streamer.load(path)
    with pytest.raises(DeadlineError):
        streamer.load(path, config=streamer.Config(deadline=0.01))


def test_tensor_count_in_a_pickle(path, monkeypatch):
    monkeypatch.setattr(torch_pickle, "MAX_TENSORS", 2)
    refused(legacy([ONE + n for n in range(3)], path), "tensor count is above the limit of 2")


def test_a_pickle_that_inflates_too_far(path):
    refused(with_pickle(bytes(20 * MiB), path, zipfile.ZIP_DEFLATED), r"data\.pkl.*above the limit")


def test_a_storage_of_zeros_may_inflate_a_thousandfold(path):
    rezipped({"w": torch.zeros(4 * MiB)}, path, method=zipfile.ZIP_DEFLATED)
    assert path.stat().st_size < 20_000 and not streamer.load(path)["w"].any()


@pytest.mark.parametrize(
    ("actual", "declared", "cause"),
    [(20 * MiB, 4, "does not inflate to 4"), (3, 4, "does not inflate to 4"), (4, 2**31, "limit")],
)
def test_a_record_that_lies_about_its_size(actual, declared, cause, path):
    rezipped(ONE, path, method=zipfile.ZIP_DEFLATED, edit={"data/0": bytes(actual)})
    patch(path, path.read_bytes().rindex(b"weights/data/0") - 22, struct.pack("<I", declared))
    refused(path, cause)


def test_records_cannot_overlap(path):
    data = pickled([ONE, ONE + 1], path).read_bytes()
    first, second = (data.rindex(b"weights/data/%d" % n) for n in (0, 1))
    patch(path, second - 4, data[first - 4 : first])
    refused(path, "overlaps")
