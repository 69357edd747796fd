"""`verify=True` and `streamer verify`."""

import hashlib
import json
import tracemalloc

import pytest
import torch
from typer.testing import CliRunner

import streamer
from streamer.dtypes import UINT8
from streamer.errors import IntegrityError, StreamerWarning
from streamer.formats.safetensors import checksums
from streamer.sources.local import FileSource
from streamer.units import MiB
from streamer_app.cli import cli
from tests.formats.writers import (
    SUMMED,
    WRITERS,
    encrypt_with,
    flip,
    key_for,
    legacy,
    pickled,
    plain_safetensors,
    summed_safetensors,
    tensorize,
)
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, random_tensor, write_sparse

THREE = {name: random_tensor((300_000,), torch.uint8, n) for n, name in enumerate("abc")}


def run(*arguments):
    return CliRunner().invoke(cli, ["verify", *map(str, arguments)])


def damage_b(path):
    flip(path, path.stat().st_size - 450_000)
    return path


@pytest.mark.parametrize("kind", SUMMED)
def test_one_flipped_bit_fails_every_kind_of_load(kind, path):
    damage_b(WRITERS[kind](THREE, path))
    options = {"key": key_for(kind), "verify": True}
    for more in ({}, {"mmap": True}, {"device": LateDevice()}, {"include": ["b"]}):
        with pytest.raises(IntegrityError, match="tensor 'b' fails"):
            streamer.load(path, **options, **more)
    with pytest.raises(IntegrityError):
        for name, _ in streamer.stream(path, **options):
            assert name != "b"
    assert_identical(streamer.load(path, include=["a"], **options), {"a": THREE["a"]})


def test_a_changed_storage_is_still_checked(path):
    z = random_tensor((50_000,), torch.complex64)
    flip(pickled({"z": z.conj()}, path), 200_000)
    with pytest.raises(IntegrityError, match="tensor 'z' fails"):
        streamer.load(path, verify=True)


def test_a_tensor_without_bytes_is_checked(path):
    flip(tensorize({"none": torch.empty(0)}, path), -17)
    with pytest.raises(IntegrityError, match="'none' fails its SHA-256"):
        streamer.load(path, verify=True)


@pytest.mark.parametrize("edit", [(b'"b"', b'"B"'), (b'"U8"', b'"I8"'), (b'"1:', b'"1:!')])
def test_checksums_cover_the_header(edit, path):
    data = summed_safetensors(THREE, path).read_bytes()
    old, new = edit
    at = data.index(old)
    path.write_bytes(data[:at] + new + data[at + len(new) :])
    with pytest.raises(IntegrityError, match="not for the names, dtypes and shapes"):
        streamer.load(path, verify=True)


def test_the_checksums_stay_out_of_the_metadata(path):
    assert streamer.inspect(summed_safetensors(THREE, path)).metadata == {}


def test_the_stored_value_never_changes():
    hasher = checksums.hasher()
    hasher.update(b"abc")
    value = checksums.encode([("é", UINT8, (3,))], [hasher.digest()])
    assert value == "1:7B9Wo8qAPmX3Ct1n7umdlwawWrZzOmGFeK9flIkvOVA="
    for count in range(5):
        rows = [(str(n), UINT8, ()) for n in range(count)]
        assert len(checksums.encode(rows, [bytes(16)] * count)) == checksums.encoded_length(count)


def without_crcs(tensors, path):
    with pytest.importorskip("torch.utils.serialization").config.patch("save.compute_crc32", False):
        return pickled(tensors, path)


def of_a_later_version(tensors, path):
    return plain_safetensors(tensors, path, {checksums.KEY: "2:AAAA"})


@pytest.mark.parametrize("write", [plain_safetensors, legacy, without_crcs, of_a_later_version])
def test_nothing_to_check_is_said(write, path):
    with pytest.warns(StreamerWarning, match="nothing to verify"):
        assert_identical(streamer.load(write(THREE, path), verify=True), THREE)
    result = run(path)
    assert result.exit_code == 0 and result.stdout.startswith("nothing to verify")
    assert json.loads(run(path, "--json").stdout)["result"] == "unchecked"


def test_what_went_unchecked_is_named(tmp_path):
    files = [pickled(THREE, tmp_path / "1.pt"), legacy({"d": torch.ones(1)}, tmp_path / "2.pt")]
    with pytest.warns(StreamerWarning, match=r"1 of 4 tensors.*'d' in .*2\.pt"):
        streamer.load(files, verify=True)
    assert run(*files).stdout.splitlines() == [
        "partial: 3 of 4 tensors pass their checksums (3 CRC-32)",
        f"not checked: 1 tensors of {files[1]}: 'd'",
    ]
    report = json.loads(run(*files, "--json").stdout)
    assert (report["result"], report["unchecked"]) == ("partial", {str(files[1]): ["d"]})


@pytest.mark.parametrize("kind", ["safetensors", "deflated", "legacy"])
def test_the_stores_digest_covers_the_whole_file(kind, path, monkeypatch):
    digest = hashlib.sha256(WRITERS[kind](THREE, path).read_bytes()).digest()
    monkeypatch.setattr(FileSource, "sha256", digest)
    assert_identical(streamer.load(path, verify=True), THREE)
    with pytest.raises(IntegrityError, match=r"the whole file.* fails its SHA-256"):
        streamer.load(damage_b(path), verify=True, include=["a"])


def test_the_command_with_a_key(path):
    result = run(encrypt_with("sésame", THREE, path), "--key", "sésame")
    assert result.stdout == "verified: 3 of 3 tensors pass their checksums (3 SHA-256)\n"
    assert result.exit_code == 0 and run(path).exit_code == run(path, "--key", "x").exit_code == 1


@pytest.mark.parametrize("kind", ["summed", "tensorizer", "zip", "deflated"])
def test_the_command_fails_on_damage(kind, path):
    assert json.loads(run(WRITERS[kind](THREE, path), "--json").stdout)["result"] == "verified"
    result = run(damage_b(path), "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["result"], report["code"]) == (1, "failed", "integrity")


def test_the_command_holds_little_of_a_large_tensor(path, monkeypatch):
    with write_sparse(path, [400 * MiB]).open("rb") as file:
        monkeypatch.setattr(FileSource, "sha256", hashlib.file_digest(file, "sha256").digest())
    tracemalloc.start()
    try:
        assert run(path).stdout.startswith("verified")
        assert MiB < tracemalloc.get_traced_memory()[1] < 100 * MiB
    finally:
        tracemalloc.stop()
