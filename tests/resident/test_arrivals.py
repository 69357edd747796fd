"""Attaching to a model that is still loading."""

import fcntl
import hashlib
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import streamer
from streamer.devices import HOST
from streamer.formats.index import Checksum
from streamer.loading import pipeline
from streamer.loading.delivery import Consumer
from streamer.loading.iteration import iterate
from streamer.loading.options import parse_options
from streamer.protocol.arrivals import covers, with_range
from streamer.resident.filling import fill_resident, layout_for
from streamer.resident.segments import MemfdSegment
from streamer.resolve.held import index_held
from streamer.resolve.resolver import resolve
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.spec import LoadSpec
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical, cast, random_tensor, write

NAMES = "abc"


@pytest.fixture
def parts(tmp_path):
    """Three files, whose tensors share pages in a segment."""
    parts = {n: {f"{n}.w": random_tensor((50_001,), torch.float32, ord(n))} for n in NAMES}
    for name, tensors in parts.items():
        write(tensors, tmp_path / f"{name}.safetensors")
    return parts


def hold_back(origin, late, then="resume"):
    def meddle(answer):
        if answer.start and answer.path == f"/{late}.safetensors":
            answer.cut, answer.then = 0, then

    origin.meddle = meddle


def begin(client, origin, **fields):
    sources = [f"{origin.url}/{name}.safetensors" for name in NAMES]
    return client.load(sources, name="m", device="cpu", wait=False, **fields)


def stream(client, **options):
    def opener(job):
        return index_held(job, client._async, "m")

    options = parse_options(options)
    return iterate(lambda deliver: pipeline.run(opener, options, Consumer(deliver, streaming=True)))


def early_grant(client):
    with closing(Job(streamer.Config())) as job:
        return client._async._request_grant(job, "m", None, early=True)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6))))
def test_ranges_cover_what_was_added_and_no_more(added):
    ranges, there = (), set()
    for start, length in added:
        ranges = with_range(ranges, start, start + length)
        there.update(range(start, start + length))
    for start in range(37):
        for stop in range(start, start + 8):
            assert covers(ranges, start, stop) == there.issuperset(range(start, stop))


@pytest.mark.parametrize("dtype", [None, torch.float64], ids=["mapped", "copied"])
@pytest.mark.parametrize("late", NAMES)
def test_a_stream_passes_a_late_tensor_whose_neighbours_are_written_to(
    client, origin, parts, late, dtype
):
    hold_back(origin, late)
    begin(client, origin)
    arriving = stream(client, dtype=dtype)
    expected = {name: cast(tensors, dtype) if dtype else tensors for name, tensors in parts.items()}
    first = dict([next(arriving), next(arriving)])
    assert_identical(first, {k: v for n in NAMES if n != late for k, v in expected[n].items()})
    assert client.status("m").state == "loading"
    for tensor in first.values():
        tensor.fill_(7)
    origin.gate.set()
    assert_identical(dict(arriving), expected[late])
    wait_until(lambda: client.status("m").state == "ready")
    assert_identical(client.attach("m"), {k: v for it in parts.values() for k, v in it.items()})


def test_a_reader_waits_for_its_own_bytes(client, origin, parts):
    hold_back(origin, "a")
    begin(client, origin)
    with ThreadPoolExecutor(1) as pool, closing(Job(streamer.Config())) as job:
        a, _, c = run_blocking(index_held(job, client._async, "m")).entries
        late = pool.submit(a.source.read, a.offset, a.nbytes)
        assert c.source.read(c.offset, c.nbytes) == parts["c"]["c.w"].numpy().tobytes()
        assert not late.done()
        origin.gate.set()
        assert late.result() == parts["a"]["a.w"].numpy().tobytes()


def test_a_client_cannot_write_or_keep_the_segment_from_being_sealed(client, origin, parts):
    hold_back(origin, "b")
    begin(client, origin)
    grant = early_grant(client)
    assert grant.manifest.loading
    with pytest.raises(OSError):
        os.pwrite(grant.fd, b"x", 0)
    with pytest.raises(PermissionError):
        mmap.mmap(grant.fd, 4096, mmap.MAP_SHARED)
    with pytest.raises(PermissionError), open(f"/proc/self/fd/{grant.fd}", "r+b", 0) as again:
        again.write(b"x")
    with mmap.mmap(grant.fd, 4096, mmap.MAP_SHARED, mmap.PROT_READ):
        origin.gate.set()
        client.attach("m")
        assert fcntl.fcntl(grant.fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE


def test_a_cancelled_load_fails_its_readers(client, origin, parts):
    hold_back(origin, "b")
    begin(client, origin)
    arriving = stream(client)
    assert {next(arriving)[0], next(arriving)[0]} == {"a.w", "c.w"}
    client.unload("m", force=True)
    with pytest.raises(streamer.ConflictError, match="cancelled"):
        next(arriving)


@pytest.mark.parametrize("joined", [False, True])
def test_a_failed_load_gives_its_error_or_goes_on_without_what_it_announced(
    client, origin, parts, joined
):
    fail = threading.Event()

    def meddle(answer):
        if answer.start and answer.path == "/b.safetensors" and not fail.is_set():
            fail.wait(60)
            answer.refuse(403)

    origin.meddle = meddle
    begin(client, origin)
    arriving = stream(client)
    assert {next(arriving)[0], next(arriving)[0]} == {"a.w", "c.w"}
    if joined:
        begin(client, origin, retries=1)
    fail.set()
    if not joined:
        with pytest.raises(streamer.DeniedError, match=r"b\.safetensors"):
            next(arriving)
        return
    assert_identical(dict(arriving), parts["b"])
    assert sum(it.path == "/a.safetensors" and it.start > 0 for it in origin.answers) == 1


def test_a_killed_daemon_fails_its_readers(start, origin, parts, tmp_path):
    daemon, client = start("--state-dir", tmp_path / "state")
    hold_back(origin, "b")
    begin(client, origin)
    arriving = stream(client)
    assert_identical(dict([next(arriving), next(arriving)]), parts["a"] | parts["c"])
    daemon.process.kill()
    with pytest.raises(streamer.UnreachableError):
        next(arriving)


def test_a_damaged_tensor_is_never_announced(client, origin, parts, tmp_path):
    for name, tensors in parts.items():
        streamer.save(tensors, tmp_path / f"{name}.safetensors")
    with open(tmp_path / "b.safetensors", "r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"damage")
    hold_back(origin, "b")
    begin(client, origin, verify=True)
    arriving = stream(client)
    assert {next(arriving)[0], next(arriving)[0]} == {"a.w", "c.w"}
    origin.gate.set()
    with pytest.raises(streamer.IntegrityError, match=r"b\.w"):
        next(arriving)


async def test_nothing_is_announced_before_a_checksum_of_the_whole_file(tmp_path):
    path = write({n: torch.ones(1 << 21) for n in NAMES}, tmp_path / "m.safetensors")
    with pytest.raises(streamer.IntegrityError):
        async with open_job(streamer.Config()) as job:
            index = await resolve(job, [str(path)], LoadSpec())
            (file,) = index.files
            wrong = Checksum(file, 0, file.size, "SHA-256", hashlib.sha256, b"", "it", always=True)
            layout = layout_for(replace(index, checks=[wrong]), LoadSpec(), HOST, job.config)
            with closing(segment := MemfdSegment(layout.size)):
                await fill_resident(job, layout, lambda: segment, None)
    assert not segment.arrived
