"""`streamer.open`: one pinned version, and every way in which a checkpoint ends."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamer
from streamer import Config, DeadlineError, IntegrityError, NotFoundError, OptionError
from tests.rigs.processes import run_python
from tests.rigs.slices import assert_same
from tests.rigs.tensors import assert_identical, random_blocks, small_model, write

LATE = "layers.3.weight"  # It lies beyond the bytes that are fetched with the header.
NARROW = Config(chunk_bytes=1 << 20, staging_bytes=4 << 20)


def resources(folder):
    """Our threads, and the descriptors that lead to a folder's files or to an event loop."""
    threads = [t.name for t in threading.enumerate() if t.name.startswith("streamer")]
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    return threads + [link for link in links if str(folder) in link or "eventpoll" in link]


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path):
    before = resources(tmp_path)
    yield
    assert [it for it in resources(tmp_path) if "eventpoll" not in it] == []
    assert len(resources(tmp_path)) <= len(before)


@pytest.fixture
def blocks(tmp_path):
    return write(random_blocks(8, 4 << 20), tmp_path / "blocks.safetensors")


def test_a_file_that_is_renamed_over_is_still_read(checkpoint, tensors, tmp_path):
    with streamer.open(checkpoint) as opened:
        opened.read(["mask"])
        write(small_model(seed=1), tmp_path / "new").replace(checkpoint)
        assert_identical(dict(opened.stream(tensors)), tensors)


def test_a_file_that_is_rewritten_in_place_is_an_error(checkpoint, tmp_path):
    with streamer.open(checkpoint) as opened:
        opened.read(["mask"])
        time.sleep(0.02)  # For the file's timestamp to differ.
        checkpoint.write_bytes(write(small_model(seed=1), tmp_path / "new").read_bytes())
        with pytest.raises(IntegrityError, match="was written to"):
            opened.read([LATE])


def test_a_file_that_is_replaced_on_a_server_is_an_error(checkpoint, tensors, tmp_path, origin):
    with streamer.open(f"{origin.url}/{checkpoint.name}") as opened:
        assert_same(opened.read([LATE]), [tensors[LATE]])
        write(small_model(seed=1), tmp_path / "new").replace(checkpoint)
        with pytest.raises(IntegrityError, match="was replaced"):
            opened.read([LATE])


def test_threads_may_read_at_once(checkpoint, tensors):
    with streamer.open(checkpoint) as opened, ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda name: opened.read([name])[0], tensors)
        assert_same(list(got), tensors.values())


def test_a_read_within_a_stream(blocks):
    with streamer.open(blocks, config=NARROW) as opened:
        for name, tensor in opened.stream(opened.info.tensors):
            assert_same(opened.read([name]), [tensor])


def test_many_reads_keep_no_more_than_one_does(checkpoint, tmp_path):
    with streamer.open(checkpoint) as opened:
        for _ in range(50):
            opened.read([LATE])
        assert len(resources(tmp_path)) < 12


def test_tensors_and_info_outlive_it_and_it_closes_twice(checkpoint, tensors):
    with streamer.open(checkpoint) as opened:
        got, unstarted = opened.read([LATE]), opened.stream([LATE])
    opened.close()
    assert_same(got, [tensors[LATE]])
    assert opened.info.tensors.keys() == tensors.keys()
    for call in (lambda: opened.read([LATE]), lambda: opened.move(got[0]), unstarted.__next__):
        with pytest.raises(OptionError, match="closed"):
            call()


def test_closing_in_mid_stream_is_an_error_and_not_a_short_stream(blocks, tmp_path):
    with streamer.open(blocks, config=NARROW) as opened:
        stream = opened.stream(opened.info.tensors)
        next(stream)
    assert not [it for it in resources(tmp_path) if "worker" in it or str(blocks) in it]
    with pytest.raises(OptionError, match="closed"):
        list(stream)


def test_leaving_a_stream_early_ends_it(blocks):
    with streamer.open(blocks, config=NARROW) as opened:
        next(opened.stream(opened.info.tensors))
        with pytest.raises(OptionError, match="left early"):
            opened.read(["t00"])


def test_closing_from_another_thread_cancels_a_read(checkpoint, origin):
    opened = streamer.open(f"{origin.url}/{checkpoint.name}")
    origin.hold_tensors()
    before = len(origin.answers)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(opened.read, [LATE])
        while len(origin.answers) == before:
            time.sleep(0.01)
        opened.close()
        with pytest.raises(OptionError, match="closed"):
            reading.result(10)


def test_closing_from_its_own_transform_does_not_hang(blocks):
    def transform(_, tensor):
        opened.close()
        return tensor

    with streamer.open(blocks, transform=transform) as opened, pytest.raises(OptionError):
        opened.read(opened.info.tensors)


def test_the_deadline_is_for_each_read(checkpoint, origin):
    with streamer.open(f"{origin.url}/{checkpoint.name}", config=Config(deadline=1.5)) as opened:
        time.sleep(1.6)
        opened.read([LATE])
        origin.hold_tensors()
        with pytest.raises(DeadlineError):
            opened.read([LATE])


def test_dropping_it_closes_it(checkpoint, tensors):
    gc.disable()
    try:
        assert_same(streamer.open(checkpoint).read([LATE]), [tensors[LATE]])
        assert_identical(dict(streamer.open(checkpoint).stream(tensors)), tensors)
        assert not [it for it in resources(checkpoint) if "eventpoll" not in it]
    finally:
        gc.enable()


def test_a_failure_to_open_leaves_nothing(checkpoint, tmp_path):
    with pytest.raises(NotFoundError):
        streamer.open([checkpoint, tmp_path / "absent"])


def test_a_fork_cannot_use_or_disturb_it_and_exit_does_not_wait(blocks, origin):
    script = """
        import os, sys, streamer
        config = streamer.Config(chunk_bytes=1 << 20, staging_bytes=4 << 20, retries=0)
        opened, dropped = (streamer.open(sys.argv[1], config=config) for _ in range(2))
        stream = opened.stream(opened.info.tensors)
        next(stream)
        if not os.fork():
            try:
                opened.read(["t00"])
            except streamer.OptionError as error:
                print("fork" in str(error), flush=True)
            opened.close()
            del dropped
            os._exit(0)
        os.wait()
        print(len(list(stream)), len(dropped.read(["t07"])))
        abandoned = opened.stream(opened.info.tensors)
        next(abandoned)
    """
    assert run_python(script, f"{origin.url}/{blocks.name}") == "True\n7 1\n"


async def test_it_works_inside_a_running_loop(checkpoint, tensors):
    with streamer.open(checkpoint) as opened:
        assert torch.equal(opened.read([LATE])[0], tensors[LATE])
