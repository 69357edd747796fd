import struct
import sys

import numpy as np
import pytest
import torch
from nacl.bindings import crypto_secretbox
from tensorizer import (
    DecryptionParams,
    EncryptionParams,
    TensorDeserializer,
    TensorSerializer,
    _crypt_info,
)

import streamer
from streamer.errors import FormatError, IntegrityError, OptionError, StreamerWarning
from streamer.units import GiB
from tests.formats.writers import KEY, encrypt, encrypt_with, flip, patch, tensorize
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, random_tensor

ONES = {"w": torch.ones(3)}


def version_of(path):
    return path.read_bytes()[5]


@pytest.mark.parametrize(
    ("version", "extra", "key"),
    [
        (1, torch.ones(2), None),
        (2, torch.ones(2, dtype=torch.bfloat16), None),
        (3, torch.ones(2), KEY),
        (4, torch.ones(700_000, 2, device="meta"), None),
        (4, torch.ones(5, device="meta"), KEY),
        (5, torch.ones(0, 2**32), None),
    ],
)
def test_each_data_version(version, extra, key, path):
    (encrypt if key else tensorize)({"a": torch.ones(3), "x": extra, "z": torch.ones(1)}, path)
    assert version_of(path) == version
    extra = torch.zeros(extra.shape) if extra.is_meta else extra
    expected = {"a": torch.ones(3), "x": extra, "z": torch.ones(1)}
    for options in ({}, {"verify": True}, {"mmap": True}, {"device": LateDevice()}):
        assert_identical(streamer.load(path, key=key, **options), expected)


def test_meta_tensors_share_no_memory(path):
    got = streamer.load(tensorize({name: torch.ones(4, device="meta") for name in "ab"}, path))
    got["a"] += 1
    assert not got["b"].any()


def test_a_module(path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    serializer = TensorSerializer(str(path))
    serializer.write_module(module)
    serializer.close()
    assert_identical(streamer.load(path, verify=True), module.state_dict())


def test_nested_paths_flatten(path):
    one = torch.ones(1)
    tensorize({"a": {"é": one, "list": [one + 1, one + 2]}}, path)
    expected = {"a.é": one, "a.list.0": one + 1, "a.list.1": one + 2}
    assert_identical(streamer.load(path, verify=True), expected)
    with pytest.raises(FormatError, match=r"two tensors are named 'a\.b'"):
        streamer.load(tensorize({"a": {"b": one}, "a.b": one}, path))


def test_big_endian_numbers(path):
    swapped = torch.from_numpy(np.arange(5, dtype=">f4").view("<f4"))
    path.write_bytes(tensorize({"w": swapped}, path).read_bytes().replace(b"<f4", b">f4"))
    assert_identical(streamer.load(path), {"w": torch.arange(5.0)})


def test_an_index_longer_than_the_first_probe(path):
    tensors = {f"{n:0300}": torch.tensor(n) for n in range(300)}
    assert_identical(streamer.load(tensorize(tensors, path)), tensors)


@pytest.mark.parametrize(
    ("position", "new", "cause"),
    [
        (5, b"\6", "data version 6"),
        (9, b"\4", "flags 0x4"),
        (5, b"\3", "header of tensor 'a' is damaged"),
        (57, b"\1", "extra bytes"),  # The count, so that the index loses a tensor.
    ],
)
def test_a_damaged_file_header(position, new, cause, path):
    patch(tensorize({"a": torch.ones(1), "b": torch.ones(1)}, path), position, new)
    with pytest.raises(FormatError, match=cause):
        streamer.load(path)


def test_verify_holds_the_unhashed_index_to_the_headers(path):
    patch(tensorize(ONES, path), path.read_bytes().index(b"<f4"), b"<i4")
    with pytest.raises(IntegrityError, match=r"'w'.*disagrees with the index"):
        streamer.load(path, verify=True)


def test_a_passphrase_at_the_default_cost(tensors, path):
    tensorize(tensors, path, EncryptionParams.from_string("sésame"))
    assert_identical(streamer.load(path, key="sésame"), tensors)


def test_inspect_needs_no_key(tensors, path):
    found = streamer.inspect(encrypt(tensors, path))
    assert found.format == "tensorizer"
    assert {n: t.shape for n, t in found.tensors.items()} == {
        n: t.shape for n, t in tensors.items()
    }


@pytest.mark.parametrize(
    ("passphrase", "key", "error", "cause"),
    [
        (None, None, OptionError, "is encrypted"),
        (None, bytes(32), IntegrityError, "key is wrong"),
        (None, b"hunter2", OptionError, "32 bytes, not 7"),
        (None, "hunter2", OptionError, "raw key, not a passphrase"),
        ("right", "hunter2", IntegrityError, "key is wrong"),
    ],
)
def test_a_bad_key_is_refused_before_allocating(passphrase, key, error, cause, tensors, path):
    encrypt_with(passphrase, tensors, path) if passphrase else encrypt(tensors, path)
    device = LateDevice()
    with pytest.raises(error, match=cause) as caught:
        streamer.load(path, key=key, device=device)
    assert not device.allocated and "hunter2" not in str(caught.value)


def test_a_key_for_a_plain_file_warns(path):
    with pytest.warns(StreamerWarning, match="not encrypted"):
        assert_identical(streamer.load(tensorize(ONES, path), key=KEY), ONES)


def test_ciphertext_is_authenticated_without_verify(path):
    flip(encrypt({"w": random_tensor((5_000_000,), torch.uint8)}, path), -100)
    with pytest.raises(IntegrityError, match="'w' fails authentication in chunk 2"):
        streamer.load(path, key=KEY)


def test_a_tensor_encrypted_whole(path):
    """tensorizer reads this record and no longer writes it, so one is put in the chunks' place."""
    tensors = {"w": random_tensor((3_000_000,), torch.uint8)}
    data, plain, nonce = (
        encrypt(tensors, path).read_bytes(),
        tensors["w"].numpy().tobytes(),
        KEY[:24],
    )
    box = crypto_secretbox(plain, nonce, KEY)
    new, old = (
        _crypt_info.CryptInfo([record])
        for record in (
            _crypt_info.XSalsa20SequentialChunk(nonce, box[:16]),
            _crypt_info.XSalsa20ParallelChunk(2 << 20, nonce, [bytes(16)] * 2),
        )
    )
    stop = len(data) - 8 - len(plain)
    located = data.index(struct.pack("<QQ", stop, len(plain)))
    (start,) = struct.unpack_from("<Q", data, located - 8)
    block = bytearray(new.sized_size)
    new.sized_pack_into(block, 0)
    # Padding in the index keeps the data where it was, behind a shorter header.
    saved = old.sized_size - len(block)
    header = struct.pack("<Q", stop - start - saved) + data[start + 8 : stop - 8 - old.sized_size]
    body = header + block + data[stop - 8 : stop] + box[16:] + bytes(8)
    path.write_bytes(data[:start] + bytes(saved) + body)
    patch(path, 65, struct.pack("<Q", start + saved - 73))
    patch(path, located - 8, struct.pack("<Q", start + saved))
    with TensorDeserializer(path, device="cpu", encryption=DecryptionParams.from_key(KEY)) as own:
        assert torch.equal(own["w"], tensors["w"])
    assert_identical(streamer.load(path, key=KEY), tensors)
    flip(path, -100)
    with pytest.raises(IntegrityError):
        streamer.load(path, key=KEY)


@pytest.mark.parametrize(("passes", "memory"), [(1, 2 * GiB), (2**31, 8192), (5, GiB)])
def test_a_file_cannot_ask_for_a_costly_derivation(passes, memory, path):
    data = encrypt_with("p", ONES, path).read_bytes()
    patch(path, data.index(struct.pack("<QQi", 1, 8192, 2)), struct.pack("<QQ", passes, memory))
    with pytest.raises(FormatError, match=r"key derivation.*above the limit"):
        streamer.load(path, key="p")


def test_without_pynacl_the_extra_is_named(path, monkeypatch):
    encrypt(ONES, path)
    monkeypatch.setitem(sys.modules, "nacl.bindings", None)
    with pytest.raises(OptionError, match=r"\[crypto\]"):
        streamer.load(path, key=KEY)
