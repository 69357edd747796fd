"""What every store promises, whichever it is."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamer
from streamer import Config
from streamer.errors import DeniedError, FormatError, IntegrityError, NotFoundError
from streamer.runtime.guard import Guard
from streamer.runtime.job import Job
from streamer.sources import locate
from tests.rigs.tensors import assert_identical, write, write_sharded
from tests.sources.conftest import KINDS

DATA = random.Random(0).randbytes(1_500_001)
ODD = "mödel 模型 a+b&c=d%20e#f?g'(1)~@.safetensors"
SMALL_RANGES = Config(chunk_bytes=128 << 10)


def only(*, but):
    return pytest.mark.parametrize("store", [k for k in KINDS if k not in but], indirect=True)


def test_any_range_arrives_in_any_buffers_on_any_thread(store, job):
    (store.folder / "data").write_bytes(DATA)
    source = locate(job, store.publish("data")).open()
    assert (source.size, source.head) == (len(DATA), DATA[: 64 << 10])
    assert source.remote == (store.kind not in ("disk", "file"))
    assert not source.sequential and "?" not in source.name

    def check(plan):
        start, sizes = plan
        buffers = [memoryview(bytearray(size)) for size in sizes]
        with source.reader(start, sum(sizes)) as reader:
            reader.fill(buffers[:1])
            reader.fill(buffers[1:])
        assert b"".join(buffers) == DATA[start : start + sum(sizes)]

    plans = [(0, [1]), (len(DATA) - 1, [1]), (0, [len(DATA)]), (7, [3, 0, 900_000, 0, 1])]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [*plans, (65_000, [100] * 3000)]))
    with source.reader(0, len(DATA)) as abandoned:
        abandoned.fill([memoryview(bytearray(10))])
    assert source.read(65_530, 100) == DATA[65_530:65_630]
    with pytest.raises(FormatError, match="1500001 bytes"):
        source.read(len(DATA), 1)


def test_a_file_loads_under_any_name_and_leaves_nothing_open(store, tensors):
    write(tensors, store.folder / "sub folder" / ODD)
    source = store.publish(f"sub folder/{ODD}")
    assert_identical(streamer.load(source, config=SMALL_RANGES), tensors)
    ours = ("streamer-worker", "streamer-lookup", "streamer-obstore")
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
        assert_identical(streamer.load(source), tensors)


def test_a_folder_is_listed_whole_or_not_at_all(store, job):
    names = [ODD, *(f"file {n}" for n in range(7))]
    for name in [*names, "inner/deep"]:
        (store.folder / "f" / name).parent.mkdir(parents=True, exist_ok=True)
        (store.folder / "f" / name).write_bytes(b"x")
    children = locate(job, store.publish(f"f/{ODD}")).parent().children()
    assert (children and sorted(children)) == (sorted([*names, "inner/"]) if store.lists else None)


@pytest.mark.parametrize("size", [0, 7])
def test_a_truncated_file_is_refused_with_its_size(store, size):
    (store.folder / "cut.safetensors").write_bytes(bytes(size))
    with pytest.raises(FormatError, match=rf"cut\.safetensors is truncated: it has {size} bytes"):
        streamer.load(store.publish("cut.safetensors"))


def test_a_missing_file_is_named(store):
    with pytest.raises(NotFoundError, match=r"absent\.safetensors") as raised:
        streamer.load(store.publish("absent.safetensors"))
    assert "?" not in str(raised.value)


@only(but=["presigned"])
def test_missing_shards_are_listed_up_front(store, tensors):
    """Field case 8."""
    write_sharded(tensors, store.folder / "m")
    for number in (1, 3):
        (store.folder / "m" / f"model-0000{number}-of-00003.safetensors").unlink()
    with pytest.raises(NotFoundError, match=r"00001-of-00003.*00003-of-00003"):
        next(iter(streamer.stream(store.publish("m"))))


@only(but=["hf"])
def test_a_replaced_file_is_never_mixed_and_has_another_version(store, job):
    """Field case 21. On the Hub, a commit cannot change."""
    file = store.folder / "data"
    file.write_bytes(DATA)
    os.utime(file, (1, 1))
    first = locate(job, store.publish("data")).open()
    assert first.version and locate(job, store.address("data")).open().version == first.version
    file.write_bytes(DATA[:-1] + b"!")
    assert locate(job, store.publish("data")).open().version != first.version
    with pytest.raises(IntegrityError, match="during the load"):
        first.read(len(DATA) - 10, 10)


def test_the_guard_is_asked_first(store):
    class Refusing(Guard):
        def check_path(self, path):
            raise DeniedError(path)

        def check_url(self, url, origin):
            raise DeniedError(origin)

        def check_address(self, address, host):
            pytest.fail("a connection was about to be made")

    (store.folder / "data").write_bytes(b"x")
    job = Job(Config(), Refusing())
    location = locate(job, store.publish("data"))
    with pytest.raises(DeniedError) as raised:
        location.open()
    assert str(raised.value) == location.name
    if store.lists:
        with pytest.raises(DeniedError):
            location.parent().children()
    job.close()
