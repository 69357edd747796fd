"""`streamer.convert`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from streamer.config import Config
from streamer.protocol.client import BlockingClient, DaemonClient
from streamer.resolve.resolver import resolve
from streamer.resolve.stand_ins import parse_via
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job
from streamer.spec import parse_spec
from streamer.urls import SourceArgument, parse_source
from streamer.writers.converting import rewrite
from streamer.writers.options import parse_options


@dataclass(frozen=True, kw_only=True)
class Converted:
    """What `convert` wrote. `verified` says whether checksums covered all of its source."""

    format: str
    files: list[str]
    tensors: int
    bytes: int
    verified: bool


def convert(
    source: SourceArgument,
    destination: str | os.PathLike[str],
    *,
    format: str | None = None,
    shard_bytes: int | str | None = None,
    dtype: torch.dtype | str | None = None,
    variant: str | None = None,
    version: int | None = None,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    verify: bool = True,
    key: str | bytes | None = None,
    new_key: str | bytes | None = None,
    via: BlockingClient | DaemonClient | None = None,
    config: Config | None = None,
) -> Converted:
    """Rewrite a checkpoint in another format or place, in one pass and without holding it.

    `format` and `shard_bytes` are as for `save`, and `new_key` is its `key`. `via` is the `Client`
    whose daemon has `streamer://NAME`. The other options are those of `load`. Nothing is published
    unless the source's checksums pass.

    Example:
        >>> streamer.convert("model.pt", "s3://models/llama/", dtype="bf16", shard_bytes="5G").files
    """
    options = parse_options(destination, format, None, new_key, shard_bytes, config)
    sources, client = parse_source(source), parse_via(via)
    spec = parse_spec(
        dtype=dtype,
        variant=variant,
        version=version,
        include=include,
        exclude=exclude,
        verify=verify,
        key=key,
    )

    async def run() -> Converted:
        async with open_job(options.config) as job:
            index = await resolve(job, sources, spec, via=client)
            files, storages = await rewrite(job, index, spec, options)
        return Converted(
            format=options.format,
            files=files,
            tensors=sum(len(storage.tensors) for storage in storages),
            bytes=sum(storage.nbytes for storage in storages),
            verified=index.verified,
        )

    return run_blocking(run())
