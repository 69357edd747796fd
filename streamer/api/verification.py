"""Checking a checkpoint's checksums without loading it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from streamer.loading.options import Options
from streamer.resolve.rereading import SECOND_READING
from streamer.resolve.resolver import index_sources
from streamer.runtime.job import open_job
from streamer.runtime.progress import reporting
from streamer.transfer.executor import transfer


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What passed. Damage is an error instead."""

    format: str
    files: tuple[str, ...]
    tensors: int
    checksums: dict[str, int]
    """How many of each algorithm."""
    unchecked: dict[str, list[str]]
    """By file, the tensors that no checksum covers."""


async def verify(sources: Sequence[str], options: Options) -> Verification:
    """Hash everything that has a checksum, holding one short read for each reader.

    `options.verify` must be set.
    """
    async with open_job(options.config) as job, reporting(job, options.progress):
        index = await index_sources(job, sources, options)
        checks = [check._replace(always=True) for check in index.checks]
        await transfer(job, [], lambda *_: None, checks=checks)
    unchecked: dict[str, list[str]] = {}
    for entry in index.unchecked:
        unchecked.setdefault(entry.source.name, []).append(entry.name)
    return Verification(
        format=index.format,
        files=tuple(file.name for file in index.files),
        tensors=len(index.entries),
        checksums=dict(Counter(c.algorithm for c in checks if c.algorithm != SECOND_READING)),
        unchecked=unchecked,
    )
