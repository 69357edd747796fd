"""A load leaves its process as it was, and fails in its own terms when the process runs out."""

import gc
import os
import resource
import sys
import threading
import weakref

import psutil
import pytest
import torch
from safetensors.torch import load_file

import streamer
from streamer.runtime import bridge
from tests.rigs.tensors import write


def most_alive(load, path):
    """The most old models that are alive at once, over many reloads."""
    gc.collect()
    models, most = weakref.WeakSet(), 0
    for _ in range(20):
        model = torch.nn.Module()
        model.tensors, model.cycle = load(path), [model]
        models.add(model)
        most = max(most, len(models))
    return most


def test_old_models_with_cycles_are_collected_as_with_safetensors(tmp_path):
    path = write({f"w{n}": torch.zeros(1) for n in range(2000)}, tmp_path / "model.safetensors")
    gc.freeze()  # Full collections wait for a quarter of the heap, which other tests have grown.
    try:
        assert most_alive(streamer.load, path) <= min(most_alive(load_file, path), 12)
    finally:
        gc.unfreeze()


def test_a_load_never_switches_the_collector(checkpoint, monkeypatch):
    for name in ("disable", "enable", "freeze", "unfreeze", "set_threshold", "collect"):
        monkeypatch.setattr(gc, name, lambda *_, name=name: pytest.fail(f"gc.{name} was called"))
    assert streamer.load(checkpoint)


@pytest.mark.parametrize("call", [streamer.load, lambda url: next(streamer.stream(url))])
def test_ctrl_c_at_any_line_of_the_start_ends_the_load(call, checkpoint, origin):
    origin.meddle = lambda answer: setattr(answer, "delay", 0.05)
    url, process = f"{origin.url}/{checkpoint.name}", psutil.Process()
    ours = lambda: [it for it in threading.enumerate() if it.name.startswith("streamer-")]  # noqa: E731

    def interrupt_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            if frame.f_code.co_filename != bridge.__file__ or frame.f_code.co_name == "cancel":
                return None
            if event in ("line", "return") and (lines := lines - 1) < 0:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_name in ("start", "result") else None

        return trace

    for lines in range(3):
        sys.settrace(interrupt_after(lines))
        try:
            with pytest.raises(KeyboardInterrupt):
                call(url)
        finally:
            sys.settrace(None)
        for thread in ours():
            thread.join(0.04)  # One that had not begun ends at once, before any reply.
        assert not ours()
        assert not [it for it in process.net_connections() if it.raddr[1:] == (origin.server_port,)]


def in_child(call):
    """The name of the error that `call` raises in a forked child."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            call()
        except BaseException as error:
            os.write(writing, type(error).__name__.encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        name = pipe.read()
    assert os.waitpid(pid, 0)[1] == 0
    return name


def test_a_forked_child_cannot_go_on_with_its_parents_stream(checkpoint, tensors):
    stream = streamer.stream(checkpoint)
    first, _ = next(stream)
    assert in_child(lambda: list(stream)) == "OptionError"
    assert {first, *dict(stream)} == set(tensors)


def test_with_few_descriptors_a_load_works_or_says_why_not(checkpoint, origin):
    def load_with(spare, source):
        most = max(map(int, os.listdir("/proc/self/fd"))) + 40
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        held = []
        with pytest.raises(OSError):
            while True:
                held.append(os.eventfd(0))
        for fd in held[:spare]:
            os.close(fd)
        streamer.load(source, config=streamer.Config(retries=0))

    for source in (checkpoint, f"{origin.url}/{checkpoint.name}"):
        streamer.load(source)
        found = [in_child(lambda: load_with(n, source)) for n in (0, 1, 3, 6, 9, 10, 11, 12, 30)]  # noqa: B023
        assert set(found) <= {"BudgetError", "SourceError", "OutageError", ""}
        assert (found[0], found[-1]) == ("BudgetError", "")


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_with_no_threads_left_a_load_says_so(allowed, checkpoint, monkeypatch):
    start, started = threading.Thread.start, []

    def limited(thread):
        if len(started) >= allowed:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    with pytest.raises(streamer.BudgetError, match="cannot start a thread"):
        streamer.load(checkpoint, dtype="fp64")
    assert not any(thread.is_alive() for thread in started)
