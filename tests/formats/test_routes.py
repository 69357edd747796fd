"""Every format, from every kind of source and through every kind of load."""

import threading

import pytest
import torch

import streamer
from streamer.errors import FormatError
from streamer.units import KiB, MiB
from tests.formats.writers import (
    SUMMED,
    WRITERS,
    encrypt_with,
    key_for,
    legacy,
    pickled,
    rezipped,
    writable,
)
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, cast, random_tensor, small_model

TIGHT = streamer.Config(chunk_bytes=200 * KiB, staging_bytes=MiB)


@pytest.fixture
def model(kind):
    edges = {
        "none": torch.empty(2, 0),
        "long": random_tensor((1_200_001,), torch.int32),
    }  # Three cipher chunks.
    return writable(kind, small_model(layers=2) | edges)


@pytest.fixture
def file(kind, model, path):
    return WRITERS[kind](model, path)


def ignore_ranges(origin, file):
    def meddle(answer):
        answer.status, answer.start, answer.body = 200, 0, file.read_bytes()
        answer.headers.pop("Content-Range", None)

    origin.meddle = meddle


def test_from_disk_with_each_option(kind, file, model):
    options = {"key": key_for(kind), "verify": kind in SUMMED}
    assert_identical(streamer.load(file, **options), model)
    assert_identical(streamer.load(file, mmap=True, **options), model)
    assert_identical(dict(streamer.stream(file, config=TIGHT, **options)), model)
    assert_identical(streamer.load(file, dtype="bf16", **options), cast(model, torch.bfloat16))
    some = {name: tensor for name, tensor in model.items() if name.endswith("gate")}
    assert_identical(streamer.load(file, include=["*.gate"], **options), some)
    device = LateDevice()
    assert_identical(streamer.load(file, device=device, config=TIGHT, **options), model)
    assert device.copies and not device.faults


def test_over_http(kind, file, model, origin):
    url, before = f"{origin.url}/{file.name}", set(threading.enumerate())
    assert_identical(streamer.load(url, key=key_for(kind), verify=kind in SUMMED), model)
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("streamer")]
    origin.answers.clear()
    assert_identical(streamer.load(url, key=key_for(kind)), model)
    assert origin.served < file.stat().st_size + 512 * KiB


def test_over_s3(kind, file, model, minio):
    url = minio.upload(file, f"formats/{kind}")
    assert_identical(streamer.load(url, key=key_for(kind), verify=kind in SUMMED), model)


def test_a_server_without_ranges_is_passed_over_a_few_times(kind, path, origin):
    tensors = {f"t{n}": random_tensor((100 * KiB,), torch.uint8, n) for n in range(50)}
    ignore_ranges(origin, WRITERS[kind](tensors, path))
    url = f"{origin.url}/{path.name}"
    assert_identical(streamer.load(url, key=key_for(kind), verify=kind in SUMMED), tensors)
    assert len(origin.answers) <= 5


@pytest.mark.parametrize("write", [WRITERS["tensorizer"], pickled, rezipped, legacy])
def test_framing_costs_no_requests(write, path, origin):
    tensors = {f"t{n}": random_tensor((40 * KiB + n,), torch.uint8, n) for n in range(200)}
    url = f"{origin.url}/{path.name}"
    WRITERS["safetensors"](tensors, path)
    streamer.load(url)
    baseline = len(origin.answers)
    write(tensors, path)
    origin.answers.clear()
    assert len(streamer.inspect(url).tensors) == 200
    assert len(origin.answers) <= 2 and origin.served <= 256 * KiB
    origin.answers.clear()
    assert_identical(streamer.load(url), tensors)
    assert len(origin.answers) <= baseline + 2


@pytest.mark.parametrize("kind", ["tensorizer", "rezipped"])
def test_scattered_headers_are_fetched_at_once(kind, path, origin):
    tensors = {f"t{n}": torch.full((50_000,), n) for n in range(9)}
    WRITERS[kind](tensors, path)
    meeting, met = threading.Barrier(6), []

    def meddle(answer):
        if len(answer.body) < 200 and not met:
            met.append(meeting.wait(60))

    origin.meddle = meddle
    assert_identical(streamer.load(f"{origin.url}/{path.name}", verify=True), tensors)
    assert met


def test_through_the_daemon(kind, model, path, client):
    if kind == "encrypted":
        client.load(encrypt_with("sésame", model, path), name="m", device="cpu", key="sésame")
    else:
        client.load(WRITERS[kind](model, path), name="m", device="cpu", verify=kind in SUMMED)
    assert_identical(client.attach("m"), model)


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "encrypted"])
def test_empty_tensors_and_scalars_anywhere(kind, path, origin):
    """Field case 2."""
    edges = [torch.empty(0), torch.empty(2, 0), torch.tensor(7.0)]
    url = f"{origin.url}/{path.name}"
    for parts in (edges, edges[::-1], [edges[2], edges[0], torch.ones(9)], edges[:2]):
        tensors = {f"t{n}": tensor for n, tensor in enumerate(parts)}
        WRITERS[kind](tensors, path)
        assert_identical(streamer.load(url, key=key_for(kind), verify=kind in SUMMED), tensors)
    assert all(answer.status == 206 and answer.body for answer in origin.answers)


def test_odd_offsets_give_aligned_memory(kind, path):
    """Field case 4."""
    tensors = {
        "a": torch.ones(3, dtype=torch.uint8),
        "b": torch.rand(5),
        "c": torch.rand(3).double(),
    }
    WRITERS[kind](tensors, path)
    for mmap in (False, True):
        got = streamer.load(path, key=key_for(kind), mmap=mmap)
        assert_identical(got, tensors)
        assert all(t.data_ptr() % (t.itemsize if mmap else 64) == 0 for t in got.values())


def test_extra_bytes_are_counted_from_every_source(kind, tensors, path, origin, minio):
    """Field case 5."""
    path.write_bytes(WRITERS[kind](tensors, path).read_bytes() + bytes(16))
    for source in (path, f"{origin.url}/{path.name}", minio.upload(path, f"formats/extra-{kind}")):
        with pytest.raises(FormatError, match="16 extra bytes"):
            streamer.load(source, key=key_for(kind))


def test_a_cut_file_fails_before_allocating(kind, tensors, path):
    """Field case 6."""
    whole = WRITERS[kind](tensors, path).read_bytes()
    device = LateDevice()
    for size in (0, 7, 40, 200, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(FormatError, match=rf"truncated.* {size}\b"):
            streamer.load(path, key=key_for(kind), device=device)
    assert not device.allocated


def test_a_saved_pt_is_indexed_in_two_requests(tmp_path, origin):
    sizes = (MiB, 0, 5, MiB - 1, 2 * MiB + 1, 300 * KiB, MiB)
    tensors = {f"t{n}": random_tensor((size,), torch.uint8, n) for n, size in enumerate(sizes)}
    streamer.save(tensors, tmp_path / "a.pt")
    streamer.inspect(f"{origin.url}/a.pt")
    assert len(origin.answers) <= 2
    assert_identical(streamer.load(f"{origin.url}/a.pt", verify=True), tensors)
