"""What every source promises.

For a store of files, add a line to `STORES` in `conftest.py`. For a `Source` that no URL names,
add a line to `SOURCES` below.
"""

import hashlib
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch

import streamer
from streamer.errors import DeniedError, FormatError, IntegrityError, NotFoundError
from streamer.resolve.held import index_grant
from streamer.runtime.bridge import run_blocking
from streamer.runtime.guard import Guard
from streamer.runtime.job import Job
from streamer.sources.base import is_web_page
from streamer.sources.cache import Locator
from streamer_app.peers import Call, etag_of
from streamer_app.peers.members import peers_at
from streamer_app.peers.source import Link, PeerSource
from tests.rigs.tensors import assert_identical, write, write_sharded
from tests.sources.conftest import STORES, make_store

DATA = random.Random(0).randbytes(1_500_001)
ODD = "mödel 模型 a+b&c=d%20e#f?g'(1)~@.safetensors"


def only(*, but):
    return pytest.mark.parametrize("store", [k for k in STORES if k not in but], indirect=True)


def new_job(request, store, guard=None):
    job = Job(store.config, guard)
    request.addfinalizer(job.close)
    return job


@pytest.fixture
def job(request, store):
    return new_job(request, store)


def from_store(request, kind, read_before=False):
    store = make_store(request.getfixturevalue, kind)
    (store.folder / "data").write_bytes(DATA)
    if read_before:
        with closing(Job(store.config)) as job:
            store.locate(job, "data").open().read(0, len(DATA) // 2)
    return store.locate(new_job(request, store), "data").open(), DATA


def from_daemon(request, through):
    """A model of one tensor, whose segment is that tensor's bytes."""
    data = DATA[: 1 << 20]
    tensors = {"w": torch.frombuffer(bytearray(data), dtype=torch.uint8)}
    path = write(tensors, request.getfixturevalue("tmp_path") / "m.safetensors")
    client = request.getfixturevalue("client")
    model = client.load(path, device="cpu")
    request.addfinalizer((job := Job(streamer.Config())).close)
    grant = run_blocking(client._async._grant(model.id, None))
    request.addfinalizer(grant.lease.close)
    (source,) = run_blocking(index_grant(job, grant)).files
    if through == "peer":
        etag = etag_of(model.id, grant.table)
        [peer] = peers_at(request.getfixturevalue("daemon").url)
        request.addfinalizer((link := Link(peer, model.id, etag, lambda: None)).close)
        call = Call(instance="", port=0, began=0, owning=False, age=0, weak=False, lineage="")
        source = PeerSource(job, link, call, len(data))
    return source, data


# Each takes pytest's `request`, and gives an open source and its bytes, of which it needs 1 MB.
SOURCES = {
    **{kind: partial(from_store, kind=kind) for kind in STORES},
    "half-cached": partial(from_store, kind="cached-http", read_before=True),
    "resident": partial(from_daemon, through="socket"),
    "peer": partial(from_daemon, through="peer"),
}


@pytest.fixture(params=SOURCES)
def opened(request):
    return SOURCES[request.param](request)


def test_any_range_arrives_in_any_buffers_on_any_thread(opened):
    source, data = opened
    assert (source.size, source.head) == (len(data), data[: 64 << 10])
    assert not source.sequential and "?" not in source.name

    def check(open_reader, plan):
        start, sizes = plan
        buffers = [memoryview(bytearray(size)) for size in sizes]
        with open_reader(start, sum(sizes)) as reader:
            reader.fill(buffers[:1])
            reader.fill(buffers[1:])
        assert b"".join(buffers) == data[start : start + sum(sizes)]

    plans = [(0, [1]), (len(data) - 1, [1]), (0, [len(data)]), (7, [3, 0, 900_000, 0, 1])]
    with ThreadPoolExecutor(4) as pool:
        for open_reader in (source.reader, source.exact_reader):
            list(pool.map(partial(check, open_reader), [*plans, (65_000, [100] * 3000)]))
    with source.reader(0, len(data)) as abandoned:
        abandoned.fill([memoryview(bytearray(10))])
    assert source.read(65_530, 100) == data[65_530:65_630]
    assert source.read(len(data), 0) == b""
    with pytest.raises(FormatError, match=f"{len(data)} bytes"):
        source.read(len(data), 1)


def test_whatever_else_a_source_offers_agrees_with_its_bytes(opened):
    source, data = opened
    source.require_unchanged()
    assert source.sha256 in (None, hashlib.sha256(data).digest())
    if source.fd is not None:
        assert os.pread(source.fd, len(data), 0) == data
    if source.gpu is None and (mapping := source.map()) is not None:
        view = memoryview(mapping)
        assert view[: len(data)] == data
        view[100_000] ^= 1
        assert source.read(100_000, 1) == data[100_000:100_001]


def test_a_file_is_described_and_told_from_its_neighbours(store, job):
    for name, data in {"a": b"one", "b": b"other", "empty": b""}.items():
        (store.folder / name).write_bytes(data)
    location = store.locate(job, "a")
    first, other = location.open(), store.locate(job, "b").open()
    assert (first.name, first.remote, first.head) == (location.name, store.remote, b"one")
    assert first.version != other.version
    empty = store.locate(job, "empty").open()
    assert (empty.size, empty.head) == (0, b"")


@only(but=["presigned"])
def test_child_and_parent_lead_to_the_same_file(store, job):
    (store.folder / "a b" / "c").mkdir(parents=True)
    (store.folder / "a b" / "c" / ODD).write_bytes(b"x")
    file = store.locate(job, f"a b/c/{ODD}")
    folder = file.parent().parent()
    for way in (file.parent().child(ODD), folder.child(f"c/{ODD}"), folder.child("c").child(ODD)):
        assert (way.name, way.open().head) == (file.name, b"x")


def test_a_folder_is_no_file_and_a_missing_one_has_no_children(store, job):
    (store.folder / "f").mkdir()
    (store.folder / "f" / "data").write_bytes(b"x")
    with suppress(NotFoundError, DeniedError):  # A web server may deny it, or send a listing.
        assert is_web_page(store.locate(job, "f").open().head)
    with suppress(NotFoundError):
        assert not store.locate(job, "absent").children()


def test_a_file_loads_under_any_name_and_leaves_nothing_open(store, tensors, tmp_path):
    write(tensors, store.folder / "sub folder" / ODD)
    source = store.publish(f"sub folder/{ODD}")
    small_ranges = replace(store.config, chunk_bytes=128 << 10)
    for _ in range(2):  # The second load finds any cache warm.
        assert_identical(streamer.load(source, config=small_ranges), tensors)
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    ours = ("streamer-worker", "streamer-lookup", "streamer-obstore", "streamer-layers_0")
    assert not [thread for thread in threading.enumerate() if thread.name in ours]


@only(but=["presigned"])
def test_a_folder_or_its_index_loads(store, tensors):
    write_sharded(tensors, store.folder / "my mödel")
    write({"other": torch.ones(1)}, store.folder / "my mödel 2" / "model.safetensors")
    folder = store.publish("my mödel")
    for source in (
        folder,
        *map(store.address, ["my mödel/", "my mödel/model.safetensors.index.json"]),
    ):
        assert_identical(streamer.load(source, config=store.config), tensors)


def test_a_folder_is_listed_whole_or_not_at_all(store, job):
    names = [ODD, *(f"file {n}" for n in range(7))]
    for name in [*names, "inner/deep"]:
        (store.folder / "f" / name).parent.mkdir(parents=True, exist_ok=True)
        (store.folder / "f" / name).write_bytes(b"x")
    children = store.locate(job, f"f/{ODD}").parent().children()
    assert (children and sorted(children)) == (sorted([*names, "inner/"]) if store.lists else None)


@pytest.mark.parametrize("size", [0, 7])
def test_a_truncated_file_is_refused_with_its_size(store, size):
    (store.folder / "cut.safetensors").write_bytes(bytes(size))
    with pytest.raises(FormatError, match=rf"cut\.safetensors is truncated: it has {size} bytes"):
        streamer.load(store.publish("cut.safetensors"), config=store.config)


def test_a_missing_file_is_named(store):
    with pytest.raises(NotFoundError, match=r"absent\.safetensors") as raised:
        streamer.load(store.publish("absent.safetensors"), config=store.config)
    assert "?" not in str(raised.value)


@only(but=["presigned"])
def test_missing_shards_are_listed_up_front(store, tensors):
    """Field case 8."""
    write_sharded(tensors, store.folder / "m")
    for number in (1, 3):
        (store.folder / "m" / f"model-0000{number}-of-00003.safetensors").unlink()
    with pytest.raises(NotFoundError, match=r"00001-of-00003.*00003-of-00003"):
        next(iter(streamer.stream(store.publish("m"), config=store.config)))


@only(but=["hf", "oci", "oci-image", "cached-oci"])
def test_a_replaced_file_is_never_mixed_and_has_another_version(store, job):
    """Field case 21. A commit on the Hub cannot change, and nor can a blob in a registry."""
    file = store.folder / "data"
    file.write_bytes(DATA)
    os.utime(file, (1, 1))
    first = store.locate(job, "data").open()
    assert (
        first.version
        and Locator(job, []).locate(store.address("data")).open().version == first.version
    )
    file.write_bytes(DATA[:-1] + b"!")
    assert store.locate(job, "data").open().version != first.version
    with pytest.raises(IntegrityError, match="during the load") as raised:
        first.read(len(DATA) - 10, 10)
    assert raised.value.source == first.name


def test_the_guard_is_asked_first(request, store):
    class Refusing(Guard):
        def check_path(self, path):
            raise DeniedError(path)

        def check_url(self, url, origin):
            raise DeniedError(origin)

        def check_address(self, address, host):
            pytest.fail("a connection was about to be made")

    (store.folder / "data").write_bytes(b"x")
    job = new_job(request, store, Refusing())
    location = store.locate(job, "data")
    with pytest.raises(DeniedError) as raised:
        location.open()
    assert str(raised.value) == location.name
    if store.lists:
        with pytest.raises(DeniedError):
            location.parent().children()
