"""Checking a checkpoint's checksums without loading it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from streamer.config import Config, parse_config
from streamer.errors import FormatError
from streamer.planning.plan import Plan
from streamer.protocol.client import BlockingClient, DaemonClient
from streamer.resolve.rereading import REREAD
from streamer.resolve.resolver import index_sources
from streamer.resolve.stand_ins import parse_via
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job
from streamer.runtime.progress import Progress, parse_progress, reporting
from streamer.spec import LoadSpec, parse_spec
from streamer.transfer.destination import Destination
from streamer.transfer.executor import execute
from streamer.urls import SourceArgument, parse_source


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The checksums that passed. One that fails raises `IntegrityError` instead."""

    format: str
    files: tuple[str, ...]
    tensors: int
    checksums: dict[str, int]
    """How many of each algorithm."""
    unchecked: dict[str, list[str]]
    """By file, the tensors that no checksum covers."""


def verify(
    source: SourceArgument,
    *,
    variant: str | None = None,
    key: str | bytes | None = None,
    version: int | None = None,
    progress: Progress = None,
    via: BlockingClient | DaemonClient | None = None,
    config: Config | None = None,
) -> Verification:
    """Check every checksum that a checkpoint or its store carries, without loading it.

    Damage raises `IntegrityError`. A file may carry no checksums, so look at `unchecked`. `via` is
    the `Client` whose daemon has `streamer://NAME`. Other options are those of `load`.

    Example:
        >>> assert not streamer.verify("s3://models/llama/").unchecked
    """
    spec = parse_spec(variant=variant, key=key, version=version, verify=True)
    return run_blocking(
        _verify(
            parse_source(source),
            spec,
            parse_progress(progress),
            parse_config(config),
            parse_via(via),
        )
    )


async def _verify(
    sources: Sequence[str],
    spec: LoadSpec,
    progress: Progress,
    config: Config,
    via: DaemonClient | None,
) -> Verification:
    async with open_job(config) as job, reporting(job, progress):
        index = await index_sources(job, sources, spec, via=via)
        if index.unreadable:
            raise FormatError(next(iter(index.unreadable.values())))
        checks = [check._replace(always=True) for check in index.checks]
        await execute(job, Plan(config, checks=checks), Destination())
    unchecked: dict[str, list[str]] = {}
    for entry in index.unchecked:
        unchecked.setdefault(entry.source.name, []).append(entry.name)
    return Verification(
        format=index.format,
        files=tuple(file.name for file in index.files),
        tensors=len(index.entries),
        checksums=dict(Counter(c.algorithm for c in checks if c.algorithm != REREAD)),
        unchecked=unchecked,
    )
