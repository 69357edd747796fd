"""A load as an iterator of its tensors, blocking or in asyncio."""

import asyncio
import os
import queue
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from typing import Any

import torch

from streamer.devices.tensors import Batch
from streamer.errors import OptionError
from streamer.runtime.bridge import Background
from streamer.transfer.destination import Release

from .delivery import Deliver

Named = tuple[str, torch.Tensor]
Start = Callable[[Deliver], Coroutine[Any, Any, object]]
"""Makes the load, given where to deliver. It is called at the first `next`."""
_Arrival = tuple[Batch, Release]


def iterate(start: Start) -> Generator[Named, None, None]:
    arrivals: queue.SimpleQueue[_Arrival | None] = queue.SimpleQueue()
    load = start(lambda *arrival: arrivals.put(arrival))
    running = Background(load, on_end=lambda: arrivals.put(None))
    try:
        running.start()
        while arrival := arrivals.get():
            yield from _consume(*arrival, running.pid)
        running.result()
    finally:
        if not sys.is_finalizing():
            running.cancel()
        while not arrivals.empty():
            arrivals.get()


async def iterate_async(start: Start) -> AsyncGenerator[Named, None]:
    loop, pid = asyncio.get_running_loop(), os.getpid()
    arrivals: asyncio.Queue[_Arrival | None] = asyncio.Queue()

    def deliver(batch: Batch, release: Release) -> None:
        loop.call_soon_threadsafe(arrivals.put_nowait, (batch, release))

    running = loop.create_task(start(deliver))
    running.add_done_callback(lambda _: arrivals.put_nowait(None))
    try:
        while arrival := await arrivals.get():
            for named in _consume(*arrival, pid):
                yield named
                del named
        running.result()
    finally:
        if pid == os.getpid():
            running.cancel()
            # Wait for its end. This raises only if our own task is cancelled meanwhile.
            await asyncio.gather(running, return_exceptions=True)
        while not arrivals.empty():
            arrivals.get_nowait()


def _consume(batch: Batch, release: Release, pid: int) -> Iterator[Named]:
    """Yield a batch's tensors without holding on to any."""
    batch.reverse()
    while batch:
        yield batch.pop()
        if pid != os.getpid():
            raise OptionError("this stream began before a fork, which it cannot cross; start anew")
    release()
