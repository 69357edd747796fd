"""Making a version appear in a folder or a bucket: its files first, and then the head."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from streamer.errors import NotFoundError, OptionError, StreamerError, quote
from streamer.formats.channel.head import FOLDER, HEAD, Head, parse_head
from streamer.formats.channel.manifest import (
    MANIFEST,
    MAX_CHAIN,
    Header,
    encode_manifest,
    part_name,
)
from streamer.formats.channel.patches import Buffer, digest
from streamer.resolve.channels import Versions
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job
from streamer.sources import layouts, locate

from ..base import OutputStorage, OutputTensor
from ..options import parse_options
from ..saving import write
from .snapshot import Delta, Snapshot, Spill
from .stores import Store, second_writer

SHARD_BYTES = 4 * 10**9
_MOST_MODELS_OF_DELTAS = 2  # After one full version, since a load must read them all.

Files = Callable[[], dict[str, bytes]]


class Target(ABC):
    """A place to publish to. Making one claims it, or raises `ConflictError`."""

    last: Header | None = None
    """The newest version, if this target published it and knows that it appeared."""

    @abstractmethod
    def begin(self, job: Job) -> int:
        """The number of the next version. Afterwards, a delta may be made if `last` is set."""

    def spiller(self, job: Job) -> Spill | None:
        """What writes the parts of a delta early, if anything can."""
        return None

    @abstractmethod
    def commit(self, job: Job, snapshot: Snapshot, delta: Delta | None, files: Files) -> None:
        """Return once readers can see the version."""

    @abstractmethod
    def close(self) -> None: ...


def header_for(channel: str, version: int, snapshot: Snapshot, files: dict[str, bytes]) -> Header:
    """That of a full version with no delta."""
    return Header(
        channel=channel,
        version=version,
        full=version,
        start=version,
        block_bytes=snapshot.block_bytes,
        blocks=snapshot.block_count,
        nbytes=snapshot.nbytes,
        delta_total=0,
        parts=(),
        shards=(),
        files={path: (len(data), digest(data).hex()) for path, data in files.items()},
    )


class ChannelTarget(Target):
    def __init__(
        self, job: Job, root: str, store: Store, full_every: int, keep: int | None
    ) -> None:
        self._root, self._store = root, store
        self._full_every, self._keep = min(full_every, MAX_CHAIN), keep
        self._tokens: list[str] = []
        self._chain_bytes = 0
        """The size of the deltas after the newest full version."""
        try:
            self._text = store.read_head(job)
            self._head = self._parse(job, self._text)
        except BaseException:
            store.close()
            raise

    def begin(self, job: Job) -> int:
        if (text := self._store.read_head(job)) != self._text:
            # A `commit` that failed may have taken effect, as when its reply was lost.
            head = self._parse(job, text) if text else None
            if head is None or head.writers[-1][1] not in self._tokens:
                raise second_writer(self._root)
            self._text, self._head, self.last = text, head, None
        if self.last is None:
            self._tokens.append(secrets.token_hex(8))
        self._next = self._head.extended(self._tokens[-1])
        self._folder = self._next.folder(self._next.newest)
        return self._next.newest

    def spiller(self, job: Job) -> Spill:
        return lambda number, data: self._put(job, part_name(number), data)

    def commit(self, job: Job, snapshot: Snapshot, delta: Delta | None, files: Files) -> None:
        head, last, version = self._next, self.last, self._next.newest
        is_full = last is None or version - last.full >= self._full_every
        is_full |= self._chain_bytes > _MOST_MODELS_OF_DELTAS * snapshot.nbytes
        contents = files() if is_full else {}
        header = header_for(head.id, version, snapshot, contents)
        # A full version has a delta too, for followers, unless that would save them little.
        if is_full and delta and not delta.parts and 2 * delta.unsent_bytes > header.nbytes:
            delta = None
        if last and delta:
            delta.end_part(self.spiller(job))
            total = last.delta_total + sum(delta.parts)
            header = replace(header, start=last.start, parts=delta.parts, delta_total=total)
        if last and not is_full:
            header = replace(header, full=last.full, files=last.files)
        else:
            header = replace(header, shards=run_blocking(self._write_shards(job, snapshot)))
        for path, data in contents.items():
            self._put(job, path, [data])
        patches, digests = delta.patches if delta else [], snapshot.all_digests()
        self._put(job, MANIFEST, [encode_manifest(header, patches, digests, snapshot.layout)])
        head = head.trimmed(self._oldest_needed(job, head))
        self._store.replace_head(job, text := head.encode())
        sweep = last is None or head.oldest > self._head.oldest
        self._text, self._head, self.last = text, head, header
        self._chain_bytes = 0 if is_full else self._chain_bytes + sum(header.parts)
        if sweep:
            self._sweep(job)

    def close(self) -> None:
        self._store.close()

    def _parse(self, job: Job, text: bytes | None) -> Head:
        if text is not None:
            return parse_head(f"{self._root}/{HEAD}", text)
        if weights := next(filter(layouts.is_weights, self._names(job)), None):
            raise OptionError(
                f"{self._root} holds {quote(weights)}, which a channel there would hide; publish "
                "to a folder of its own"
            )
        return Head(secrets.token_hex(8), 1, 0, ())

    def _put(self, job: Job, path: str, data: Sequence[Buffer]) -> None:
        self._store.put(job, f"{self._folder}/{path}", data)

    async def _write_shards(self, job: Job, snapshot: Snapshot) -> list[str]:
        storages = [
            OutputStorage(
                [OutputTensor(name, it.shape)], it.dtype, it.nbytes, partial(snapshot.chunks, it)
            )
            for name, it in sorted(snapshot.layout.items(), key=lambda pair: pair[1].offset)
        ]
        folder = f"{self._root}/{self._folder}/"
        options = parse_options(folder, None, None, None, SHARD_BYTES, job.config)
        async with job.running():
            *shards, _ = await write(job, options, storages)
        return [os.path.basename(path) for path in shards]

    def _oldest_needed(self, job: Job, head: Head) -> int:
        if self._keep is None or (first := head.newest - self._keep + 1) <= head.oldest:
            return head.oldest
        try:
            return max(Versions(job, locate(job, self._root), head).header(first).full, head.oldest)
        except StreamerError as error:
            job.warn(f"no old version of {self._root} is removed this time, since {error}")
            return head.oldest

    def _sweep(self, job: Job) -> None:
        """Remove what `keep` has let go, and attempts that failed. Later ones may be another's."""
        head = self._head
        try:
            for match in filter(None, (FOLDER.fullmatch(it[:-1]) for it in self._names(job))):
                name, version = match[0], int(match[1])
                if version < head.oldest or (
                    version <= head.newest and name != head.folder(version)
                ):
                    self._store.remove_folder(job, name)
        except StreamerError as error:
            job.warn(f"old versions of {self._root} could not be removed: {error}")

    def _names(self, job: Job) -> list[str]:
        with suppress(NotFoundError):
            return locate(job, self._root + "/").children() or []
        return []
