"""What a checkpoint holds, from its headers alone."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from streamer.config import Config, parse_config
from streamer.dtypes import DType
from streamer.formats.index import Index, TensorEntry
from streamer.planning.selection import select
from streamer.protocol.client import BlockingClient, DaemonClient
from streamer.resolve.folder_files import identity_of
from streamer.resolve.resolver import resolve
from streamer.resolve.stand_ins import held_id, parse_via
from streamer.runtime.bridge import run_blocking
from streamer.runtime.claims import Claim
from streamer.runtime.job import open_job
from streamer.spec import LoadSpec, parse_spec
from streamer.urls import SourceArgument, parse_source

if TYPE_CHECKING:
    import torch

_INFO_BYTES = 600  # A `TensorInfo`, and its places in dicts.


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """One tensor, as it is stored."""

    name: str
    dtype: "torch.dtype"
    shape: tuple[int, ...]
    bytes: int
    file: str = field(default="", compare=False)
    """The file that holds it, or its first piece."""
    tied_to: str | None = field(default=None, compare=False)
    """The first name of this tensor, if it has several, as tied weights in a `.pt` file do."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """A checkpoint's files, tensors and metadata."""

    format: str
    files: tuple[str, ...]
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    bytes: int
    """The size of the tensors, with a shared storage counted once."""
    version: int | None = None
    """The number that `publish` returned, for a channel, or a name or a folder of one."""
    identity: str = field(default="", compare=False)
    """A digest of the versions that were pinned, to compare between processes."""


def inspect(
    source: SourceArgument,
    *,
    variant: str | None = None,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    key: str | bytes | None = None,
    version: int | None = None,
    via: BlockingClient | DaemonClient | None = None,
    config: Config | None = None,
) -> Inspection:
    """List a checkpoint's tensors and metadata. It validates the headers, and reads nothing else.

    `via` is the `Client` whose daemon has `streamer://NAME`. Other options are those of `load`.

    Example:
        >>> streamer.inspect("model.safetensors").tensors["lm_head.weight"].shape
        (32000, 4096)
    """
    from streamer.devices.tensors import to_torch

    spec = parse_spec(variant=variant, include=include, exclude=exclude, key=key, version=version)
    sources, config = parse_source(source), parse_config(config)
    return run_blocking(read_headers(sources, spec, config, to_torch, parse_via(via)))


async def read_headers(
    sources: Sequence[str],
    spec: LoadSpec,
    config: Config,
    as_dtype: Callable[[DType], Any],
    via: DaemonClient | None = None,
) -> Inspection:
    async with open_job(config) as job:
        index = await resolve(job, sources, spec, headers_only=True, via=via)
    return describe(index, select(index, spec), as_dtype)


def describe(
    index: Index, entries: Sequence[TensorEntry], as_dtype: Callable[[DType], Any]
) -> Inspection:
    """`as_dtype` converts each dtype: to torch's, or to a name where torch is absent."""
    claim = Claim()
    claim.add(index.files[0].name, len(entries) * _INFO_BYTES)
    claim.release()  # It is taken at once, and then shows as memory in use.
    tensors, firsts = {}, dict[object, str]()
    for entry in entries:
        first = firsts.setdefault(entry[1:], entry.name) if entry.nbytes else entry.name
        tensors[entry.name] = TensorInfo(
            name=entry.name,
            dtype=as_dtype(entry.dtype),
            shape=entry.shape,
            bytes=math.prod(entry.shape) * entry.dtype.itemsize,
            file=entry.source.name,
            tied_to=None if first == entry.name else first,
        )
    storages = {(entry.source, entry.offset, entry.pieces, entry.nbytes) for entry in entries}
    return Inspection(
        format=index.format,
        files=tuple(file.name for file in index.files),
        tensors=tensors,
        metadata=index.metadata,
        bytes=sum(storage[-1] for storage in storages),
        version=index.version,
        identity=held_id(index) if index.format == "resident" else identity_of(index),
    )
