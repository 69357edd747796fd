"""A stand-in for a GPU, whose copies happen late and out of order.

A copy reads its buffer only when it completes. So a buffer that is reused early gives wrong
values, and a tensor that is handed out early still holds poison.
"""

import random
import threading
import time
from contextlib import contextmanager

import torch

from streamer.devices import Device
from streamer.memory import address_of

POISON = 0xA5


class LateEvent:
    def __init__(self):
        self.fired = threading.Event()

    def query(self):
        return self.fired.is_set()

    def synchronize(self):
        assert self.fired.wait(60)


class LateDevice(Device):
    alignment = 256
    is_host = False

    def __init__(self, name="late:0", capacity=1 << 40, delay=0.002, fail_at=None):
        self.name = name
        self.capacity = capacity
        self.allocated = 0
        self.pinned_bytes = []
        self.pinned_now = None
        self.copies = 0
        self.completed = []
        self.faults = []
        self._delay = delay
        self._fail_at = fail_at
        self._random = random.Random(0)
        self._threads = []

    def available(self):
        return self.capacity - self.allocated

    def used(self):
        return self.allocated

    def allocate(self, nbytes):
        self.allocated += nbytes
        return torch.full((nbytes,), POISON, dtype=torch.uint8)

    def follow_caller(self):
        pass

    @contextmanager
    def pinned(self, memory):
        self.pinned_bytes.append(memory.nbytes)
        self.pinned_now = range(address_of(memory), address_of(memory) + memory.nbytes)
        try:
            yield
        finally:
            if len(self.completed) != len(self._threads):
                self.faults.append("unpinned with copies in flight")
            self.pinned_now = None

    def copy(self, pairs):
        self.copies += len(pairs)
        if self.pinned_now and any(staged.data_ptr() not in self.pinned_now for _, staged in pairs):
            self.faults.append("copied from memory that is not pinned")
        event, number = LateEvent(), len(self._threads)
        delay = self._random.uniform(0, self._delay)
        thread = threading.Thread(target=self._complete, args=(number, delay, list(pairs), event))
        self._threads.append(thread)
        thread.start()
        if number == self._fail_at:
            raise RuntimeError("the card fell off the bus")
        return event

    def drain(self):
        for thread in self._threads:
            thread.join()

    def _complete(self, number, delay, pairs, event):
        time.sleep(delay)
        while pairs:
            torch.Tensor.copy_(*pairs.pop())
        self.completed.append(number)
        event.fired.set()
