"""A load that fails says why, and leaves nothing behind."""

import asyncio
import gc
import os
import signal
import threading
from contextlib import contextmanager

import psutil
import pytest
import torch

import streamer
from streamer import Config
from streamer.errors import DeviceError, OptionError
from tests.rigs.late_device import LateDevice
from tests.rigs.processes import run_python, wait_until
from tests.rigs.tensors import write_sparse

MiB = 1 << 20


@pytest.fixture
def large(tmp_path):
    return write_sparse(tmp_path / "large.safetensors", [40 * MiB] * 8)


@contextmanager
def nothing_left(checkpoint):
    """Without the help of the garbage collector, and though the caller keeps the error."""
    streamer.load(checkpoint)  # libuv opens a few descriptors for good on first use.
    process = psutil.Process()
    gc.collect()
    fds, memory = process.num_fds(), process.memory_info().rss
    gc.disable()
    try:
        yield
        assert not [t for t in threading.enumerate() if t.name.startswith("streamer")]
        wait_until(lambda: process.num_fds() <= fds, 10)  # The test's origin may lag.
        assert process.memory_info().rss < memory + 30 * MiB
    finally:
        gc.enable()


def fail_at(wanted):
    def transform(name, tensor):
        if name == wanted:
            del tensor  # The traceback keeps the caller's own locals, as from any library.
            raise KeyError("the caller's own")
        return tensor

    return transform


def test_failing_transform(large, checkpoint):
    with nothing_left(checkpoint), pytest.raises(KeyError, match="the caller's own") as kept:
        streamer.load(large, transform=fail_at("t6"))
    assert kept.value.__traceback__


def test_failing_progress_callback(checkpoint, origin):
    origin.hold_tensors()
    with nothing_left(checkpoint):
        with pytest.raises(ZeroDivisionError):
            streamer.load(f"{origin.url}/{checkpoint.name}", progress=lambda stats: 1 / 0)
        origin.gate.set()


@pytest.mark.parametrize("kind", [asyncio.CancelledError, SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("callback", ["transform", "progress"])
def test_whatever_a_callback_raises_reaches_the_caller(kind, callback, checkpoint, origin):
    def interrupt(*_):
        raise kind

    if callback == "progress":
        origin.hold_tensors()
    with nothing_left(checkpoint):
        with pytest.raises(kind):
            list(streamer.stream(f"{origin.url}/{checkpoint.name}", **{callback: interrupt}))
        origin.gate.set()


async def test_a_failure_leaves_the_callers_other_tasks_alone(tmp_path):
    async def service(answer, resume):
        try:
            raise LookupError
        except LookupError as error:
            answer.set_exception(error)
        await resume.wait()
        return "alive"

    answer, resume = asyncio.Future(), asyncio.Event()
    task = asyncio.create_task(service(answer, resume))
    try:
        await answer
    except LookupError:
        with pytest.raises(streamer.SourceError):
            await streamer.aload(tmp_path / "missing")
    resume.set()
    assert await task == "alive"


def test_failing_device(large, checkpoint):
    device = LateDevice(fail_at=12)
    with nothing_left(checkpoint):
        with pytest.raises(DeviceError, match="fell off") as kept:
            streamer.load(large, device=device)
        device.empty_pool()
    assert kept.value.__traceback__
    assert (device.faults, device.pinned_now) == ([], set())


def test_closed_stream(large, checkpoint):
    with nothing_left(checkpoint):
        arriving = streamer.stream(large)
        next(arriving)
        arriving.close()


async def test_closed_astream(large, checkpoint):
    with nothing_left(checkpoint):
        arriving = streamer.astream(large)
        await anext(arriving)
        await arriving.aclose()


@pytest.mark.parametrize("staged", [False, True])
async def test_cancellation_at_any_moment(staged, checkpoint):
    async def cancel_after(turns):
        device = LateDevice()
        config = Config(chunk_bytes=1 << 16, staging_bytes=1 << 18)
        task = asyncio.create_task(
            streamer.aload(checkpoint, device=device if staged else "cpu", config=config)
        )
        for _ in range(turns):
            await asyncio.sleep(0.0003)
        while not task.done():  # Again and again, as an impatient caller does.
            task.cancel()
            await asyncio.sleep(0)
        assert task.cancelled() or len(task.result()) == 14
        device.empty_pool()
        assert (device.faults, device.pinned_now) == ([], set())
        return task.cancelled()

    with nothing_left(checkpoint):
        assert sum([await cancel_after(turns) for turns in range(40)]) > 2


def test_ctrl_c_and_deadline_end_a_silent_load(checkpoint, origin):
    def interrupt(stats):
        if stats.total_bytes and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    sent = []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    origin.hold_tensors()
    url = f"{origin.url}/{checkpoint.name}"
    with nothing_left(checkpoint):
        with pytest.raises(KeyboardInterrupt):
            streamer.load(url, progress=interrupt)
        with pytest.raises(streamer.SourceError, match=r"deadline of 0\.3 s"):
            streamer.load(url, config=Config(deadline=0.3))
        origin.gate.set()


def test_model_larger_than_memory_is_refused_up_front(tmp_path, checkpoint):
    path = write_sparse(tmp_path / "huge.safetensors", [1 << 30] * 8000)
    with nothing_left(checkpoint), pytest.raises(streamer.BudgetError, match=r"needs 8000\.0 GiB"):
        streamer.load(path)


def test_address_space_limit_is_a_budget_error(tmp_path):
    script = """
        import psutil, resource, sys, streamer
        streamer.inspect(sys.argv[1])
        limit = psutil.Process().memory_info().vms + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            streamer.load(sys.argv[1], config=streamer.Config(readers=1))
        except streamer.BudgetError:
            print("refused")
    """
    assert run_python(script, write_sparse(tmp_path / "m", [2 << 30])) == "refused\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("device", ["cuda", "cuda:1", 0, torch.device("cuda")])
def test_cuda_without_a_gpu(device, checkpoint):
    with pytest.raises(streamer.StreamerError, match="cannot load to cuda"):
        streamer.load(checkpoint, device=device)


@pytest.mark.parametrize(
    "options",
    [
        {"device": "tpu"},
        {"dtype": torch.int8},
        {"dtype": "load"},
        {"include": [1]},
        {"include": []},
        {"exclude": 5},
        {"mmap": "no"},
        {"progress": asyncio.sleep},
        {"progress": "yes"},
        {"config": {"readers": 2}},
        {"transform": lambda name, tensor: None},
    ],
)
def test_bad_options(options, checkpoint):
    with pytest.raises(OptionError, match=next(iter(options))):
        streamer.load(checkpoint, **options)


def test_unknown_option(checkpoint):
    with pytest.raises(TypeError, match="dtpye"):
        streamer.stream(checkpoint, dtpye="float16")


@pytest.mark.parametrize(
    "field", [{"readers": 0}, {"chunk_bytes": 1.5}, {"timeout": float("nan")}, {"retries": -1}]
)
def test_bad_config(field):
    with pytest.raises(OptionError, match=next(iter(field))):
        Config(**field)


@pytest.mark.parametrize(
    "source", ["", [], None, 3, "nowhere://host/m", "a\0b", "x" * 5000, "/dev/zero"]
)
def test_bad_source(source):
    with pytest.raises(streamer.StreamerError):
        streamer.load(source)


def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(streamer.SourceError, match="pipe"):
        streamer.load(tmp_path / "pipe")
