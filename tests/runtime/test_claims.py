"""In a real cgroup, a load that does not fit is refused, and the kernel kills nothing."""

import json
import subprocess
import sys

import pytest

from streamer.units import GiB, MiB
from tests.rigs.cgroups import memory_limit
from tests.rigs.processes import ROOT

# Each case runs in a child of one interpreter, since importing torch takes seconds.
PRELUDE = """
import json, os, sys, threading, time, torch, streamer
from streamer.runtime.capacity import available_memory
from streamer.units import MiB
streamer.load, torch.set_num_threads(1)

def sparse(name, nbytes, count=30, dtype="U8", itemsize=1):
    each = nbytes // count // 16 * 16
    header = json.dumps({
        f"w{n}": {"dtype": dtype, "shape": [each // itemsize], "data_offsets": [n * each, n * each + each]}
        for n in range(count)
    }).encode()
    with open(path := f"{sys.argv[1]}/{name}.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + count * each)
    return path

def outcome(call):
    try:
        return call() and "loaded"
    except streamer.BudgetError:
        return "refused"

def into(path, make):
    module = torch.nn.Module()
    for name, tensor in streamer.load(path, mmap=True).items():
        module.register_buffer(name, make(tensor.shape, dtype=tensor.dtype))
    return streamer.load_into(module, path) or True

def nested(path):
    def at_the_last(name, tensor):
        seen.append(name)
        if len(seen) == 30:
            streamer.load(path)
        return tensor
    seen = []
    return streamer.load(path, transform=at_the_last)

def in_children(*calls):
    reading, writing = os.pipe()
    for call in calls:
        if not os.fork():
            os.write(writing, f"{call()} ".encode())
            time.sleep(0.3 * (len(calls) > 1))
            os._exit(0)
    for _ in calls:
        os.wait()
    os.close(writing)
    return sorted(open(reading).read().split())

def in_threads(*calls):
    kept, found = [], []
    def run(call):
        found.append(outcome(lambda: kept.append(call()) or True))
    threads = [threading.Thread(target=run, args=[call]) for call in calls]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    return " ".join(found)
"""  # noqa: E501

CASES = """
free = available_memory()
large, most = sparse("large", 1500 * MiB), sparse("most", free * 2 // 3)
halves = sparse("halves", free * 2 // 3, dtype="F16", itemsize=2)
one = lambda call: in_children(lambda: outcome(call))
print(json.dumps({
    "identity transform": one(lambda: streamer.load(large, transform=lambda _, t: t)),
    "stream that is kept": one(lambda: dict(streamer.stream(large))),
    "cast that widens": one(lambda: streamer.load(halves, dtype="fp32")),
    "all but half a MiB": one(lambda: streamer.load(sparse("all", available_memory() - MiB // 2))),
    "two threads": in_children(lambda: in_threads(*[lambda: streamer.load(most)] * 2)),
    "two processes": in_children(*[lambda: outcome(lambda: streamer.load(most))] * 2),
    "stream that is dropped": one(lambda: sum(1 for _ in streamer.stream(large))),
    "transform that shrinks": one(lambda: streamer.load(large, transform=lambda _, t: t[:9].clone())),
    "into untouched tensors": one(lambda: into(large, torch.empty)),
    "into tensors in use": one(lambda: into(most, torch.ones)),
    "beside a load that has read all": one(lambda: nested(sparse("part", free * 2 // 5))),
    "tight fit": one(lambda: streamer.load(sparse("tight", available_memory() - 64 * MiB))),
}))
"""  # noqa: E501


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with memory_limit(GiB) as group:
        done = group.python(PRELUDE + CASES, tmp_path_factory.mktemp("sparse"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "case",
    [
        "identity transform",
        "stream that is kept",
        "cast that widens",
        "all but half a MiB",
        "into untouched tensors",
    ],
)
def test_what_does_not_fit_is_refused(outcomes, case):
    assert outcomes[case] == ["refused"]


@pytest.mark.parametrize(
    "case",
    [
        "stream that is dropped",
        "transform that shrinks",
        "tight fit",
        "into tensors in use",
        "beside a load that has read all",
    ],
)
def test_what_fits_loads(outcomes, case):
    assert outcomes[case] == ["loaded"]


def test_of_two_loads_with_room_for_one_the_first_loads(outcomes):
    assert outcomes["two threads"] == ["loaded", "refused"]


def test_two_processes_with_room_for_one_both_survive(outcomes):
    assert len(outcomes["two processes"]) == 2


def test_a_header_that_would_not_fit_once_parsed_is_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    header = json.dumps({"__metadata__": {"text": "x" * 60 * MiB}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with memory_limit(256 * MiB) as group:
        command = group.command(sys.executable, "-m", "streamer_app", "inspect", path)
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1 and "free memory" in done.stderr
