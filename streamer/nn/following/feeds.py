"""Where a follower's versions come from: a channel that it reads itself, or a daemon's name."""

import asyncio
import hashlib
import mmap
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from streamer.devices import HOST, cuda
from streamer.devices.memory import Bytes, Memory
from streamer.devices.tensors import tensors_from_block
from streamer.errors import (
    BudgetError,
    IntegrityError,
    NotFoundError,
    SourceError,
    StreamerError,
    UnknownModelError,
    error_for,
)
from streamer.formats.channel.head import Published
from streamer.formats.index import Index, TensorEntry
from streamer.loading.options import Options
from streamer.loading.via import _fields
from streamer.planning.blocks import Block
from streamer.protocol.client import DaemonClient, LoadFields
from streamer.protocol.status import ModelStatus, Move
from streamer.regions import Placed
from streamer.resident.filling import layout_for
from streamer.resolve.channels import newest_version, resolve_update
from streamer.resolve.held import index_grant
from streamer.runtime.job import Job, open_job, raise_if_task_cancelled
from streamer.sources.base import Reader, Source
from streamer.sources.memory import BytesReader
from streamer.spec import LoadSpec
from streamer.transfer.destination import Destination
from streamer.transfer.executor import execute
from streamer.urls import expand_home, redact, scheme_of

Version = int | str
_LOOKS_PER_JOB = 200
_LOADING_SECONDS = 0.05
_WATCH_AGAIN_SECONDS = 0.5
# After this many failed checks, read without the held bytes, in case those are at fault.
_AFRESH_AFTER = (1, 8, 64, 512)


class Offer(NamedTuple):
    version: Version
    id: str
    """Differs whenever the weights do."""
    key: str
    """The same for the same version on every rank, whichever daemon and device it is in."""
    order: float
    """Greater for a later one."""


@dataclass(frozen=True, eq=False)
class Staged:
    """A whole version, in this process's memory or mapped from a daemon's."""

    offer: Offer
    index: Index
    tensors: dict[str, torch.Tensor]
    is_attached: bool

    def headers(self) -> Index:
        """An index that does not keep the memory alive."""
        empty = _InMemory(self.index.files[0].name, np.empty(0, np.uint8), None)
        return Index([it._replace(source=empty) for it in self.index.entries], [empty], "resident")


class Feed(ABC):
    name: str

    @abstractmethod
    async def newest(self) -> tuple[Offer, StreamerError | None]:
        """The version to follow, and what keeps the source from offering a later one."""

    @abstractmethod
    async def find(self, version: Version, newest: Offer) -> Offer | None:
        """`None` if that version is still to come."""

    @abstractmethod
    async def fetch(self, offer: Offer) -> Staged: ...

    async def watch(self, wake: Callable[[], object]) -> None:  # noqa: B027 (a store cannot tell)
        """Call `wake` whenever there may be a new version, until cancelled."""

    async def aclose(self) -> None:  # noqa: B027 (a daemon's client holds nothing)
        """Let go of connections and memory."""


def open_feed(source: str, options: Options, gpu: torch.device | None) -> Feed:
    """With `gpu`, a daemon is asked to hold a channel there."""
    if scheme_of(source) == "streamer":
        return _NameFeed(
            options.via or DaemonClient(), source.partition("://")[2].rstrip("/"), options
        )
    if scheme_of(source) is None:  # The process may change its folder later.
        source = os.path.abspath(expand_home(source))
    if options.via:
        return _FollowedFeed(options.via, source, options, gpu)
    return _ChannelFeed(source, options)


class _ChannelFeed(Feed):
    """Keeps the latest version that it fetched, as the base of the next."""

    def __init__(self, channel: str, options: Options) -> None:
        self.name, self._channel, self._config = redact(channel), channel, options.config
        self._base: Index | None = None
        self._failed_checks = self._looks = 0
        self._job: Job | None = None
        self._latest = Published(0, None)

    async def newest(self) -> tuple[Offer, StreamerError | None]:
        # Looks share a job's connection and credentials. But a job sees one commit or digest.
        self._looks += 1
        if not self._looks % _LOOKS_PER_JOB or scheme_of(self._channel) in ("hf", "oci"):
            await self._end_job()
        # The next look is the retry, and the caller should hear of an outage at once.
        self._job = self._job or Job(replace(self._config, retries=min(self._config.retries, 1)))
        try:
            async with self._job.running():
                found = await newest_version(self._job, self._channel)
        except Exception:
            await self._end_job()
            raise
        if not found.is_behind(self._latest):
            self._latest = found
            return _offer(found), None
        return _offer(self._latest), SourceError(
            f"{self.name} gives {found.version} as its newest version, and has had "
            f"{self._latest.version} already; check for a stale copy, or follow it anew"
        )

    async def find(self, version: Version, newest: Offer) -> Offer | None:
        if isinstance(version, str) or version < 1:
            raise NotFoundError(f"{self.name} has no version {version!r}; they count from 1")
        return None if version > newest.order else _offer(self._latest._replace(version=version))

    async def fetch(self, offer: Offer) -> Staged:
        base = None if self._failed_checks in _AFRESH_AFTER else self._base
        spec = LoadSpec(version=int(offer.version))
        try:
            async with open_job(self._config) as job:
                held = base.version if base else None
                index = await resolve_update(job, self._channel, spec, held, base)
                layout = await job.run(layout_for, index, spec, HOST, self._config)
                await job.run(job.claim_memory, self.name, layout.size)
                filled = _Filled(HOST.allocate(layout.size))
                job.add_cleanup(vars(filled).clear)  # An error's frames may keep the destination.
                await execute(job, layout.plan, filled)
                source = _InMemory(f"version {index.version} of {self.name}", filled.memory, None)
                placed = [row for block in layout.plan.blocks for row in block.placed()]
                offer = _offer(Published(int(offer.version), index.channel_id, index.writer))
                staged = await job.run(_staged, offer, source, placed, False)
        except IntegrityError:
            self._failed_checks += 1
            raise
        self._base = replace(
            staged.index, version=index.version, channel_id=index.channel_id, writer=index.writer
        )
        self._failed_checks = 0
        return staged

    async def aclose(self) -> None:
        self._base = None
        await self._end_job()

    async def _end_job(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            await job.aclose()


class _NameFeed(Feed):
    def __init__(self, client: DaemonClient, name: str, options: Options) -> None:
        self.name = f"streamer://{name}"
        self._client, self._model, self._config = client, name, options.config

    async def newest(self) -> tuple[Offer, StreamerError | None]:
        while _is_arriving(status := await self._status()):
            await asyncio.sleep(_LOADING_SECONDS)
        failure = status.error or (status.following and status.following.error)
        trouble = error_for(failure.code, failure.message) if failure else None
        if status.state != "ready":
            raise trouble or NotFoundError(f"{self.name} has no version yet; publish one")
        return _offer_of(status), trouble

    async def find(self, version: Version, newest: Offer) -> Offer | None:
        for move in reversed(await self._client.history(self._model)):
            if move.resident and version in (move.version, move.id):
                return _offer_of(move)._replace(version=version)
        if isinstance(version, int) and isinstance(newest.version, int):
            return None if version > newest.version else await self._load_earlier(version)
        return await self._load_earlier(version)

    async def fetch(self, offer: Offer) -> Staged:
        def mapped(index: Index) -> Staged:
            memory = (held := index.files[0]).map()
            assert memory is not None
            if held.gpu is None:  # Take the page faults now, and not within the pause.
                memory[:: mmap.PAGESIZE].sum()
            source = _InMemory(f"version {offer.version} of {self.name}", memory, held.gpu)
            placed = [(*it[:3], it.offset, it.nbytes, it.view) for it in index.entries]
            return _staged(offer, source, placed, True)

        async with open_job(self._config) as job:
            grant = await self._client._grant(offer.id, offer.id)
            return await job.run(mapped, await index_grant(job, grant))

    async def watch(self, wake: Callable[[], object]) -> None:
        while True:
            with suppress(Exception):  # The next look meets the same trouble, and reports it.
                async with aclosing(self._client.watch(self._model)) as moves:
                    async for _ in moves:
                        wake()
            raise_if_task_cancelled()
            await asyncio.sleep(_WATCH_AGAIN_SECONDS)

    async def _status(self) -> ModelStatus:
        return await self._client.status(self._model)

    async def _load_earlier(self, version: Version) -> Offer:
        raise NotFoundError(
            f"the daemon does not hold version {version} of {self.name}; roll the name back, or "
            "follow its channel"
        )


class _FollowedFeed(_NameFeed):
    """A name of our choosing, which is the same for every follower of one channel on one device."""

    def __init__(
        self, client: DaemonClient, channel: str, options: Options, gpu: torch.device | None
    ) -> None:
        self._channel, self._has_asked = channel, False
        self._fields: LoadFields = _fields(replace(options, spec=LoadSpec()))
        self._device = "cpu" if gpu is None else f"GPU-{cuda.gpu_uuid(gpu.index)}"
        digest = hashlib.sha256(f"{self._device} {channel}".encode(errors="replace")).hexdigest()
        super().__init__(client, f"follow-{digest[:12]}", options)
        self.name = redact(channel)

    async def _status(self) -> ModelStatus:
        with suppress(UnknownModelError):  # The daemon is new, or has let the name go.
            # Another follower's request may not have been answered yet, so make our own too.
            if (status := await super()._status()).following and (status.id or self._has_asked):
                return status
        self._has_asked = True
        return await self._load({"name": self._model, "follow": True})

    async def _load_earlier(self, version: Version) -> Offer:
        if isinstance(version, str):
            return await super()._load_earlier(version)
        # One name for them all, so that each takes the place of the last in the daemon's memory.
        return _offer_of(await self._load({"name": f"{self._model}-earlier", "version": version}))

    async def _load(self, fields: LoadFields) -> ModelStatus:
        load = partial(self._client._load, [self._channel])
        if self._device != "cpu":
            # A sidecar seldom has that GPU, or room on it, and then holds the model on the host.
            with suppress(BudgetError):
                return await load(self._fields | fields | LoadFields(device=self._device))
        return await load(self._fields | fields)


class _InMemory(Source):
    """Memory that lasts for as long as this does. A transfer maps a GPU's, and never reads it."""

    def __init__(self, name: str, memory: Memory, gpu: int | None) -> None:
        self.name, self.size, self.version, self.gpu = name, len(memory), None, gpu
        self.memory = memory

    def reader(self, offset: int, nbytes: int) -> Reader:
        return BytesReader(self.memory, offset, nbytes)  # type: ignore[arg-type]

    def map(self) -> Memory:
        return self.memory


class _Filled(Destination):
    has_memory = True

    def __init__(self, memory: Bytes) -> None:
        self.memory = memory

    def memory_for(self, block: Block) -> Memory:
        return self.memory[block.start : block.start + block.nbytes]


def _staged(offer: Offer, source: _InMemory, placed: list[Placed], is_attached: bool) -> Staged:
    entries = [TensorEntry(*row[:3], source, *row[3:]) for row in placed]
    tensors = dict(tensors_from_block(source.memory, placed))
    return Staged(offer, Index(entries, [source], "resident"), tensors, is_attached)


def _is_arriving(status: ModelStatus) -> bool:
    """A name whose channel is empty counts as loading too, but has nothing to wait for."""
    follows = status.following
    has_version = follows is not None and follows.newest is not None and not follows.error
    return status.state == "loading" and (bool(status.id) or has_version)


def _offer(it: Published) -> Offer:
    key = f"{it.channel_id}-{it.writer}@{it.version}"
    return Offer(it.version, key, key, it.version)


def _offer_of(model: ModelStatus | Move) -> Offer:
    """A name may move back, so the later offer is the one that was seen later."""
    if model.version is None:
        return Offer(model.id, model.id, model.id, time.time())
    return Offer(model.version, model.id, f"{model.source}@{model.version}", time.time())
