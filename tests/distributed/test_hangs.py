"""Faults that gloo on loopback does not have: calls that block, and a store that hangs."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from streamer import Config, SourceError
from streamer.devices import HOST
from streamer.distributed.group import Collectives, Group
from streamer.distributed.ranks import Ranks
from streamer.runtime.job import Job, Stopped
from tests.rigs.late_device import LateDevice


class Unconnected:
    """An NCCL group whose other rank never comes: its first call blocks until it is aborted."""

    def __init__(self):
        self.aborted = threading.Event()

    def rank(self):
        return 0

    def size(self):
        return 2

    def allreduce(self, tensors, options):
        self.aborted.wait(30)
        raise RuntimeError("NCCL communicator was aborted")

    def _get_backend(self, device):
        assert device.type == "cuda"
        return SimpleNamespace(abort=self.aborted.set)


@pytest.mark.parametrize("store_hangs", [False, True])
def test_a_call_that_blocks_is_given_up_in_time_and_aborted(monkeypatch, store_hangs):
    handle, over = Unconnected(), threading.Event()
    hung = SimpleNamespace(add=lambda *_: over.wait(30))
    store = hung if store_hangs else dist.HashStore()
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda _: [4, 5])
    monkeypatch.setattr(dist.distributed_c10d, "_get_process_group_store", lambda _: store)
    job, before = Job(Config(timeout=2.4)), set(threading.enumerate())
    try:
        started = time.monotonic()
        ranks = Ranks(job, Group(handle, LateDevice()))
        with pytest.raises(Stopped):
            ranks.all_gather(b"plan")
        ranks.leave(job.failure)
        job.close()
        assert time.monotonic() - started < 2.4 + 1.5  # With slack for a loaded machine.
        assert isinstance(job.failure, SourceError)
        assert str(job.failure).startswith("a rank died" if store_hangs else "rank 5 died")
        assert handle.aborted.wait(10)
    finally:
        over.set()
        handle.aborted.set()
        for thread in set(threading.enumerate()) - before:
            thread.join(10)


def test_what_arrives_once_a_rank_has_given_up_is_not_believed():
    handle = Unconnected()
    handle.allreduce = lambda *_: SimpleNamespace(is_completed=lambda: True, wait=lambda: True)
    group = Group(handle, LateDevice())
    assert Collectives(group, 30, lambda: False).gather_numbers(7) == [7, 0]
    with pytest.raises(TimeoutError):
        Collectives(Group(handle, HOST), 30, lambda: True).gather_numbers(7)
