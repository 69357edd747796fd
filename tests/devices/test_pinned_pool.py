"""The pool that a GPU keeps, with pinning only recorded. tests/gpu/test_pool.py pins for real."""

import os
import threading
from contextlib import contextmanager
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from streamer.devices.pinned import Demand, PinnedPool, cpus_near

KiB, MiB = 1 << 10, 1 << 20


@contextmanager
def running(pool, demand):
    """A load's stay in the pool, with the pool grown for it."""
    if pool.join(demand):
        (grower := threading.Thread(target=pool.grow, args=(demand,))).start()
        grower.join()
    yield demand
    pool.leave(demand)


sizes = st.sampled_from([4 * KiB, 16 * KiB, 64 * KiB])


@given(st.lists(st.tuples(sizes, st.integers(1, 8), st.integers(0, 8)), min_size=1, max_size=8))
def test_each_load_gets_its_buffers_within_its_own_budget(loads):
    pinned = {}
    pool = PinnedPool(lambda it: pinned.update({id(it): it.nbytes}), lambda it: pinned.pop(id(it)))
    for size, count, spare in loads:
        with running(pool, Demand(size, count, size * (count + spare))) as demand:
            buffers = [pool.take(demand, 0) for _ in range(count)]
            starts = sorted(buffer.tensor.data_ptr() for buffer in buffers)
            assert all(len(buffer.view) == size for buffer in buffers)
            assert all(a + size <= b for a, b in pairwise(starts))
            assert pool.nbytes == sum(pinned.values()) <= demand.limit
            pool.give_back(buffers)


def test_the_first_buffer_does_not_wait_for_the_rest():
    first_taken, pinned = threading.Event(), []

    def pin(region):
        assert not pinned or first_taken.wait(30)
        pinned.append(region.nbytes)

    pool, demand = PinnedPool(pin, lambda _: None), Demand(16 * MiB, 4, 64 * MiB)
    assert pool.join(demand)
    (grower := threading.Thread(target=pool.grow, args=(demand,))).start()
    assert pool.take(demand, 0) is not None and pinned == [16 * MiB]
    first_taken.set()
    grower.join()
    assert sum(pinned) == 64 * MiB


def test_pages_are_first_touched_on_the_gpus_own_cpus():
    ours, seen = os.sched_getaffinity(0), []
    pool = PinnedPool(
        lambda _: seen.append(os.sched_getaffinity(0)), lambda _: None, {max(ours), 100_000}
    )
    with running(pool, Demand(4 * KiB, 1, MiB)):
        assert seen == [{max(ours)}] and os.sched_getaffinity(0) == ours


def test_the_cpus_near_a_gpu(tmp_path):
    files = {
        "bus/pci/devices/0000:1b:00.0/numa_node": "1\n",
        "bus/pci/devices/0000:2c:00.0/numa_node": "-1\n",
        "devices/system/node/node1/cpulist": "4-6,12\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert cpus_near("0000:1b:00.0", tmp_path) == {4, 5, 6, 12}
    assert not any(cpus_near(it, tmp_path) for it in ("0000:2c:00.0", "0000:3d:00.0", ""))
