"""The four ways to load: whole or tensor by tensor, blocking or in asyncio."""

import asyncio
import queue
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Unpack

import torch

from streamer.arguments import SourceArgument, parse_source
from streamer.loading import pipeline
from streamer.loading.delivery import Batch
from streamer.loading.options import LoadArguments, Options, parse_options
from streamer.runtime.bridge import Background, run_blocking

Named = tuple[str, torch.Tensor]
_Arrival = tuple[Batch, Callable[[], None]]


def load(source: SourceArgument, **options: Unpack[LoadArguments]) -> dict[str, torch.Tensor]:
    """Load a checkpoint's tensors into a plain dict.

    `source` is a path or URL of a file, an index or a folder, or a list of files.

    Options:
        device: `"cpu"` (the default), `"cuda"` or `"cuda:N"`.
        dtype: cast ordinary floats to this while streaming. Other tensors keep their bits.
        variant: choose among a folder's weight sets, such as `"fp16"`.
        include, exclude: glob patterns on names. What is left out is not read.
        transform: `(name, tensor) -> tensor`, applied to each as it arrives.
        verify: check every checksum that the file or its store carries.
        key: the passphrase or raw key of an encrypted file.
        mmap: copy-on-write views of local files, in place of copies.
        shard: a `Shard`, to load only this rank's piece of each tensor that it matches.
        group: a process group, all of whose ranks make this call and share the reading.
        via: a `Client`, whose daemon is to hold the model.
        progress: `True` for a bar, or a function given `Stats`, last with the final figures.
        config: a `Config`.
    """
    return run_blocking(pipeline.collect(parse_source(source), parse_options(options)))


async def aload(
    source: SourceArgument, **options: Unpack[LoadArguments]
) -> dict[str, torch.Tensor]:
    """`load` for asyncio."""
    return await pipeline.collect(parse_source(source), parse_options(options))


def stream(
    source: SourceArgument, **options: Unpack[LoadArguments]
) -> Generator[Named, None, None]:
    """Yield `(name, tensor)` in no set order, reading a bounded way ahead. Options as for `load`.

    Each tensor is the caller's to keep. Closing or dropping the iterator cancels the rest.
    """
    return _stream(parse_source(source), parse_options(options))


def astream(
    source: SourceArgument, **options: Unpack[LoadArguments]
) -> AsyncGenerator[Named, None]:
    """`stream` for asyncio."""
    return _astream(parse_source(source), parse_options(options))


def _stream(origin: pipeline.Origin, options: Options) -> Generator[Named, None, None]:
    arrivals: queue.SimpleQueue[_Arrival | None] = queue.SimpleQueue()
    running = Background(
        pipeline.run(origin, options, lambda *arrival: arrivals.put(arrival), streaming=True),
        on_end=lambda: arrivals.put(None),
    )
    try:
        while arrival := arrivals.get():
            yield from _consume(*arrival)
        running.result()
    finally:
        if not sys.is_finalizing():
            running.cancel()
        while not arrivals.empty():
            arrivals.get()


async def _astream(sources: list[str], options: Options) -> AsyncGenerator[Named, None]:
    loop = asyncio.get_running_loop()
    arrivals: asyncio.Queue[_Arrival | None] = asyncio.Queue()

    def deliver(batch: Batch, release: Callable[[], None]) -> None:
        loop.call_soon_threadsafe(arrivals.put_nowait, (batch, release))

    running = loop.create_task(pipeline.run(sources, options, deliver, streaming=True))
    running.add_done_callback(lambda _: arrivals.put_nowait(None))
    try:
        while arrival := await arrivals.get():
            for named in _consume(*arrival):
                yield named
                del named
        running.result()
    finally:
        running.cancel()
        await asyncio.gather(
            running, return_exceptions=True
        )  # Passes on only our own cancellation.
        while not arrivals.empty():
            arrivals.get_nowait()


def _consume(batch: Batch, release: Callable[[], None]) -> Iterator[Named]:
    """Yield a batch's tensors without holding on to any."""
    batch.reverse()
    while batch:
        yield batch.pop()
    release()
