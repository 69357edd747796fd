"""The four ways to load: whole or tensor by tensor, blocking or in asyncio."""

from collections.abc import AsyncGenerator, Generator
from typing import Unpack

import torch

from streamer.loading import pipeline
from streamer.loading.delivery import Consumer
from streamer.loading.iteration import Named, Start, iterate, iterate_async
from streamer.loading.options import LoadOptions, parse_options
from streamer.runtime.bridge import run_blocking
from streamer.runtime.keywords import shows_keywords
from streamer.urls import SourceArgument, parse_source


@shows_keywords(LoadOptions)
def load(source: SourceArgument, **options: Unpack[LoadOptions]) -> dict[str, torch.Tensor]:
    """Load a checkpoint's tensors into a plain dict.

    Args:
        source: a path or URL of a file, an index or a folder, or a list of files.
        device: `"cpu"` (the default), `"cuda"` or `"cuda:N"`.
        dtype: cast ordinary floats to this while streaming. Other tensors keep their bits.
        variant: choose among a folder's weight sets, such as `"fp16"`.
        version: which version of a channel to load. By default, the newest.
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

    Example:
        >>> tensors = streamer.load("s3://models/llama/", device="cuda", dtype="bf16")
        >>> model.load_state_dict(tensors, assign=True)
    """
    return run_blocking(pipeline.collect(parse_source(source), parse_options(options)))


@shows_keywords(LoadOptions)
async def aload(source: SourceArgument, **options: Unpack[LoadOptions]) -> dict[str, torch.Tensor]:
    """`load` for asyncio. It runs on the caller's loop, and cancelling it cancels the load.

    Example:
        >>> tensors = await streamer.aload("model.safetensors")
    """
    return await pipeline.collect(parse_source(source), parse_options(options))


@shows_keywords(LoadOptions)
def stream(source: SourceArgument, **options: Unpack[LoadOptions]) -> Generator[Named, None, None]:
    """Yield `(name, tensor)` in no set order, reading a bounded way ahead. Options as for `load`.

    Each tensor is the caller's to keep. Closing or dropping the iterator cancels the rest.

    Example:
        >>> for name, tensor in streamer.stream("model.safetensors"):
        ...     print(name, tensor.norm())
    """
    return iterate(_streaming(source, options))


@shows_keywords(LoadOptions)
def astream(source: SourceArgument, **options: Unpack[LoadOptions]) -> AsyncGenerator[Named, None]:
    """`stream` for asyncio.

    Example:
        >>> async for name, tensor in streamer.astream("model.safetensors"):
        ...     print(name, tensor.norm())
    """
    return iterate_async(_streaming(source, options))


def _streaming(source: SourceArgument, given: LoadOptions) -> Start:
    sources, options = parse_source(source), parse_options(given)
    return lambda deliver: pipeline.run(sources, options, Consumer(deliver, streaming=True))
