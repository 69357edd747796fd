"""A stand-in for a GPU, whose copies happen late and out of order.

A copy reads its buffer only when it completes. So a buffer that is reused early gives wrong
values, and a tensor that is handed out early still holds poison.
"""

import random
import threading
import time
import weakref

import torch

from streamer.devices.accelerator import Accelerator
from streamer.devices.memory import address_of
from streamer.devices.pinned import Demand, PinnedPool

POISON = 0xA5

# What one device has pinned, any may copy from.
_pinners = weakref.WeakValueDictionary()


def _span(address, nbytes):
    return range(address, address + nbytes)


class LateEvent:
    def __init__(self):
        self.fired = threading.Event()

    def query(self):
        return self.fired.is_set()

    def synchronize(self):
        assert self.fired.wait(60)


class _AllOf(list):
    def query(self):
        return all(event.query() for event in self)

    def synchronize(self):
        for event in self:
            event.synchronize()


class LateDevice(Accelerator):
    def __init__(self, name="late:0", capacity=1 << 40, delay=0.002, fail_at=None):
        self.name = name
        self.capacity = capacity
        self.allocated = 0
        self.pinned_bytes = []
        self.pinned_now = set()
        self.pool = PinnedPool(self.pin, self.unpin)
        self.copies = 0
        self.completed = []
        self.faults = []
        self._delay = delay
        self._fail_at = fail_at
        self._random = random.Random(0)
        self._threads = []
        self._starting = threading.Lock()
        self._scratch = []

    def available(self):
        return self.capacity - self.allocated

    def used(self):
        return self.allocated

    def allocate(self, nbytes):
        self.allocated += nbytes
        return torch.full((nbytes,), POISON, dtype=torch.uint8)

    def scratch(self, nbytes):
        memory = torch.full((nbytes,), POISON, dtype=torch.uint8)
        self._scratch.append(_span(memory.data_ptr(), nbytes))
        return memory

    def pin(self, memory):
        self.pinned_bytes.append(memory.nbytes)
        self.pinned_now.add(span := _span(address_of(memory), memory.nbytes))
        _pinners[span] = self

    def unpin(self, memory):
        self.pinned_now.remove(span := _span(address_of(memory), memory.nbytes))
        del _pinners[span]

    def empty_pool(self):
        """Have a load with no budget come by. It cannot unpin a buffer that was never returned."""
        if len(self.completed) != len(self._threads):
            self.faults.append("the load ended with copies in flight")
        self.pool.join(nothing := Demand(1, 0, 0))
        self.pool.leave(nothing)

    def copy(self, pairs):
        self.copies += 1
        fit = [*_pinners.copy(), *self._scratch]
        if not all(any(staged.data_ptr() in span for span in fit) for _, staged in pairs):
            self.faults.append("copied from memory that is not pinned")
        with self._starting:
            event, number = LateEvent(), len(self._threads)
            arguments = (number, self._random.uniform(0, self._delay), list(pairs), event)
            thread = threading.Thread(target=self._complete, args=arguments)
            thread.start()
            self._threads.append(thread)
        if number == self._fail_at:
            raise RuntimeError("the card fell off the bus")
        return event

    def scatter(self, chunks):
        """A copy for each chunk, however the worker happened to batch them."""
        return _AllOf([Accelerator.scatter(self, [chunk]) for chunk in chunks])

    def drain(self):
        for thread in self._threads:
            thread.join()

    def _complete(self, number, delay, pairs, event):
        time.sleep(delay)
        while pairs:
            torch.Tensor.copy_(*pairs.pop())
        self.completed.append(number)
        event.fired.set()
