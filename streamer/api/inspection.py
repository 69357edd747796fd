"""What a checkpoint holds, from its headers alone."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from streamer.arguments import SourceArgument, parse_source
from streamer.config import Config
from streamer.loading.options import Options, parse_options
from streamer.planning.selection import select
from streamer.resolve.resolver import resolve
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Inspection:
    format: str
    files: tuple[str, ...]
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    bytes: int
    """The size of the tensors, with a shared storage counted once."""


def inspect(
    source: SourceArgument,
    *,
    variant: str | None = None,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    key: str | bytes | None = None,
    config: Config | None = None,
) -> Inspection:
    """List a checkpoint's tensors and metadata. Validates its headers, and reads nothing else."""
    options = parse_options(
        {"variant": variant, "include": include, "exclude": exclude, "key": key, "config": config}
    )
    return run_blocking(_inspect(parse_source(source), options))


async def _inspect(sources: Sequence[str], options: Options) -> Inspection:
    async with open_job(options.config) as job:
        index = await resolve(job, sources, options, headers_only=True)
    entries = select(index, options)
    return Inspection(
        format=index.format,
        files=tuple(file.name for file in index.files),
        tensors={
            e.name: TensorInfo(
                name=e.name,
                dtype=e.dtype,
                shape=e.shape,
                bytes=math.prod(e.shape) * e.dtype.itemsize,
            )
            for e in entries
        },
        metadata=index.metadata,
        bytes=sum(nbytes for _, _, nbytes in {(e.source, e.offset, e.nbytes) for e in entries}),
    )
