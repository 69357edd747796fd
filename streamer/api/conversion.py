"""`streamer.convert`."""

import os
from collections.abc import Iterable

import torch

from streamer.config import Config
from streamer.resolve.resolver import resolve
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job
from streamer.spec import parse_spec
from streamer.urls import SourceArgument, parse_source
from streamer.writers.converting import Converted, rewrite
from streamer.writers.request import parse_request


def convert(
    source: SourceArgument,
    destination: str | os.PathLike[str],
    *,
    format: str | None = None,
    shard_bytes: int | str | None = None,
    dtype: torch.dtype | str | None = None,
    variant: str | None = None,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    verify: bool = True,
    key: str | bytes | None = None,
    new_key: str | bytes | None = None,
    config: Config | None = None,
) -> Converted:
    """Rewrite a checkpoint in another format or place, in one pass and without holding it.

    `format` and `shard_bytes` are as for `save`, and `new_key` is its `key`. The other options are
    those of `load`. Nothing is published unless the source's checksums pass.

    Example:
        >>> streamer.convert("model.pt", "s3://models/llama/", dtype="bf16", shard_bytes="5G").files
    """
    request = parse_request(
        destination, format=format, key=new_key, shard_bytes=shard_bytes, config=config
    )
    sources = parse_source(source)
    spec = parse_spec(
        dtype=dtype, variant=variant, include=include, exclude=exclude, verify=verify, key=key
    )

    async def run() -> Converted:
        async with open_job(request.config) as job:
            return await rewrite(job, await resolve(job, sources, spec), spec, request)

    return run_blocking(run())
