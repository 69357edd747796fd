"""Any arrangement of storages, casts and checksums is read right."""

import hashlib
import random
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamer
from streamer import Config
from streamer.devices.tensors import to_torch
from streamer.dtypes import from_torch
from streamer.formats.index import Checksum, Index, TensorEntry
from streamer.loading import pipeline
from streamer.loading.options import parse_options
from streamer.planning.blocks import lay_out
from streamer.planning.selection import Target
from streamer.planning.sizing import size_for
from streamer.runtime.bridge import run_blocking
from streamer.sources.base import Reader, Source
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, cast

SIZE = 200_000
DATA = bytes(byte & 0x3F for byte in random.Random(0).randbytes(SIZE))  # No NaNs.


class Memory(Source):
    name, size, version = "memory", SIZE, "1"

    def __init__(self, sequential=False, before_read=lambda: None):
        self.sequential = sequential
        self.before_read = before_read
        self.ranges = []

    def reader(self, offset, nbytes):
        assert nbytes > 0
        self.ranges.append((offset, nbytes))
        self.before_read()
        return MemoryReader(DATA[offset : offset + nbytes])


class MemoryReader(Reader):
    def __init__(self, rest):
        self.rest = rest

    def fill(self, buffers):
        for buffer in buffers:
            buffer[:], self.rest = self.rest[: len(buffer)], self.rest[len(buffer) :]


def entry(source, number, offset, count, dtype=torch.uint8):
    return TensorEntry(
        f"t{number}", from_torch(dtype), (count,), source, offset, count * dtype.itemsize
    )


def check(source, start, stop, always=True, digest=None):
    digest = digest or hashlib.sha256(DATA[start:stop]).digest()
    return Checksum(source, start, stop, "SHA-256", hashlib.sha256, digest, "a range", always)


def load(entries, checks=(), **options):
    async def open_index(job):
        return Index(entries, [Memory()], "test", checks=checks)

    return run_blocking(pipeline.collect(open_index, parse_options(options)))


def value(entry):
    raw = list(DATA[entry.offset : entry.offset + entry.nbytes])
    return torch.tensor(raw or [0] * 8, dtype=torch.uint8).view(to_torch(entry.dtype))[
        : entry.shape[0]
    ]


offsets = st.integers(0, 100_000)
dtypes = st.sampled_from([torch.uint8, torch.float16, torch.float32, torch.int64])


@settings(max_examples=150)
@given(
    storages=st.lists(st.tuples(offsets, st.integers(0, 9000), dtypes), max_size=8),
    ranges=st.lists(st.tuples(offsets, st.integers(1, 90_000)), max_size=4),
    sequential=st.booleans(),
    late=st.booleans(),
    dtype=st.sampled_from([None, torch.float32]),
    transform=st.sampled_from([None, lambda name, tensor: tensor]),
    staging=st.sampled_from([8192, 40_000, 1 << 20]),
)
def test_any_plan(storages, ranges, sequential, late, dtype, transform, staging):
    source = Memory(sequential)
    entries = [entry(source, n, *storage) for n, storage in enumerate(storages)]
    checks = [check(source, start, start + length) for start, length in ranges]
    options = {
        "device": LateDevice(delay=0.0002) if late else "cpu",
        "dtype": dtype,
        "transform": transform,
        "config": Config(readers=5, chunk_bytes=16_384, staging_bytes=staging, deadline=60),
    }
    expected = {e.name: value(e) for e in entries}
    assert_identical(load(entries, checks, **options), cast(expected, dtype) if dtype else expected)
    for number, good in enumerate(checks):
        damaged = [*checks[:number], good._replace(expected=b"wrong"), *checks[number + 1 :]]
        with pytest.raises(streamer.IntegrityError, match="a range fails its SHA-256 check"):
            load(entries, damaged, **options)


def test_framing_is_read_through_but_a_real_gap_is_not():
    source = Memory()
    load([entry(source, 0, 0, 100), entry(source, 1, 300, 100), entry(source, 2, 90_000, 5)])
    assert sorted(source.ranges) == [(0, 400), (90_000, 5)]


def test_a_sequential_source_is_read_in_one_pass():
    source = Memory(sequential=True)
    load(
        [entry(source, 0, 0, 50_000), entry(source, 1, 90_000, 5)], config=Config(chunk_bytes=4096)
    )
    assert source.ranges == [(0, 90_005)]


def test_checksums_of_what_is_left_out_are_not_read():
    source = Memory()
    load([entry(source, 0, 0, 100)], [check(source, 50_000, 60_000, False, b"wrong")])
    assert source.ranges == [(0, 100)]


@pytest.mark.parametrize(("cached", "buffers"), [(True, 32), (False, 16), (None, 16)])
def test_only_a_reader_of_memory_has_a_second_buffer(cached, buffers):
    source = Memory()
    source.cached = cached
    whole = entry(source, 0, 0, 1 << 30)
    blocks = lay_out([Target(whole, whole.dtype, LateDevice())])
    sizing = size_for(blocks, [], Config(), cores=16)
    assert (sizing.readers, sizing.buffers) == (16, buffers)


def test_reads_overlap_as_a_slow_file_system_needs():
    together = threading.Barrier(8, timeout=60)
    source = Memory(before_read=together.wait)
    whole = entry(source, 0, 0, 8 * 4096)
    assert_identical(load([whole], config=Config(chunk_bytes=4096)), {"t0": value(whole)})
