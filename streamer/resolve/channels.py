"""Finding a channel's versions, and the cheapest way to the bytes of one."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate

from streamer.errors import (
    ConflictError,
    DeniedError,
    IntegrityError,
    NotFoundError,
    OptionError,
)
from streamer.formats.channel.head import HEAD, MAX_HEAD_BYTES, Head, Published, parse_head
from streamer.formats.channel.manifest import (
    MANIFEST,
    MAX_CHAIN,
    Header,
    Layout,
    Manifest,
    checked,
    part_name,
)
from streamer.formats.channel.prefetch import prefetched
from streamer.formats.channel.source import Base, Delta, VersionSource
from streamer.formats.index import Index
from streamer.formats.parsing import Context, map_io, truncated
from streamer.formats.safetensors import reader as safetensors
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.base import PROBE_BYTES, Location, Source, is_web_page
from streamer.sources.cache import Locator
from streamer.spec import LoadSpec
from streamer.units import MiB
from streamer.urls import join, redact, scheme_of

_ATTEMPTS = 5
_PREFETCH_BYTES = 32 * MiB


async def newest_version(job: Job, channel: str) -> Published:
    """One small request, which no cache answers."""
    head = await job.run(read_head, job, channel)
    return head.published(head.newest)


async def resolve_update(
    job: Job,
    channel: str,
    spec: LoadSpec,
    held_version: int | None = None,
    held_index: Index | None = None,
    head: Head | None = None,
    *,
    prefetch: bool = True,
) -> Index:
    """`spec.version` or the newest, from the held version and deltas if that fetches less.

    Tensors that `held_index` lacks, or has in another dtype, come from the store. Without
    `prefetch`, no byte of a delta is read yet.
    """
    if spec.variant:
        raise OptionError(f"{locate(job, channel).name} is a channel, so it has no variants")
    head = head or await job.run(read_head, job, channel)
    while True:
        version = head.newest if spec.version is None else spec.version
        locator = Locator(job, [channel], head.id, str(version), str(held_version))
        versions = Versions(job, await job.run(locator.locate, channel), head, prefetch=prefetch)
        held = _held_base(held_version, held_index, head.published(version))
        try:
            index = await job.run(versions.index, version, held, spec.verify)
        except (NotFoundError, DeniedError):
            # The publisher may have moved on, and removed these files, since the head was read.
            before, head = head, await job.run(read_head, job, channel)
            if (head.id, head.oldest) == (before.id, before.oldest):
                raise
        else:
            await locator.remember()
            job.scratch.release()
            return index


async def index_upload(
    job: Job, body: Source, spec: LoadSpec, held_version: int | None, held_index: Index | None
) -> Index:
    """A version that was sent as one body: its manifest, its small files, and its delta."""
    index = await job.run(_index_upload, job, body, spec, held_version, held_index)
    job.scratch.release()
    return index


def read_head(job: Job, channel: str) -> Head:
    location = locate(job, channel).child(HEAD)
    for _ in range(_ATTEMPTS):
        with suppress(IntegrityError):  # It was replaced while it was being read.
            return parse_head(location.name, _head_text(job, channel, location))
    return parse_head(location.name, _head_text(job, channel, location))


def _head_text(job: Job, channel: str, location: Location) -> bytes:
    try:
        text = None
        if scheme_of(location.name) in ("http", "https"):
            text = _past_proxies(job, location.name, join(channel.partition("#")[0], HEAD))
        else:
            source = location.open()
            text = bytes(source.read(0, min(source.size, MAX_HEAD_BYTES + 1)))
    except NotFoundError:
        pass
    if text is None or is_web_page(text):
        raise NotFoundError(
            f"{redact(channel)} is no channel, or has no version yet: it has no {HEAD}; "
            "check the path, or publish to it"
        )
    return text


def _past_proxies(job: Job, name: str, url: str) -> bytes:
    """Some proxies obey `Cache-Control`, and the others keep each query string apart."""
    from streamer.sources.http.endpoint import Endpoint
    from streamer.sources.http.retry import retry
    from streamer.sources.http.stalls import StallDetector

    endpoint = Endpoint(job, name, f"{url}{'&' if '?' in url else '?'}t={secrets.token_hex(8)}")

    def fetch(detector: StallDetector) -> bytes:
        with endpoint.request({"Cache-Control": "no-cache"}, detector) as reply:
            return reply.body(MAX_HEAD_BYTES + 1)

    return retry(job, name, fetch)


def _held_base(version: int | None, index: Index | None, target: Published) -> Base | None:
    if version is None or index is None or index.channel_id not in (None, target.channel_id):
        return None
    if index.writer not in (None, target.writer):  # A writer's first version has no delta.
        return None
    return Base(version, {entry.name: entry for entry in index.entries})


class Versions:
    """The versions that one head names. Its methods block."""

    def __init__(self, job: Job, channel: Location, head: Head, *, prefetch: bool = True) -> None:
        self._prefetch = prefetch
        self._job, self._channel, self._head = job, channel, head
        self._known: dict[int, Manifest] = {}

    def index(self, version: int, held: Base | None, verify: bool) -> Index:
        head = self._head
        if not head.oldest <= version <= head.newest:
            raise NotFoundError(
                f"{self._channel.name} has no version {version}; it has {head.oldest} to "
                f"{head.newest}"
            )
        index = self._source(version, held).index(verify=verify)
        files = partial(self._side_files, self.header(version))
        return replace(index, writer=head.published(version).writer, side_files=files)

    def header(self, version: int) -> Header:
        return self._manifests([version])[0].header

    def _source(self, version: int, held: Base | None) -> VersionSource:
        [manifest] = self._manifests([version])
        contents, header = manifest.contents(), manifest.header
        held = held and self._worth_using(held, header, contents[0])
        base = held or self._full(header.full)
        chain = self._manifests(range(base.version + 1, version + 1))
        paths = [(it.header, n) for it in chain for n in range(len(it.header.parts))]
        parts = self._open([(it.version, part_name(n)) for it, n in paths])
        for (it, n), part in zip(paths, parts, strict=True):
            if part.size != it.parts[n]:
                raise truncated(part, it.parts[n])
        tables, nbytes = map_io(self._job, Manifest.patches, chain), sum(it.size for it in parts)
        # With the base at hand, a request for each read's patches would be most of the wait.
        if held and self._prefetch and nbytes <= _PREFETCH_BYTES:
            self._job.claim_memory(self._channel.name, nbytes)
            parts = prefetched(self._job, parts)
        each = iter(parts)
        deltas = [
            Delta(table, [(next(each), 0) for _ in it.header.parts])
            for it, table in zip(chain, tables, strict=True)
        ]
        name = self._channel.child(self._head.folder(version)).name
        return VersionSource(self._job, name, manifest, contents, base, deltas)

    def _worth_using(self, held: Base, target: Header, layout: Layout) -> Base | None:
        first = max(target.start, self._head.oldest - 1, target.version - MAX_CHAIN)
        if not first <= held.version <= target.version:
            return None
        lacking = [it.name for it in layout.values() if not held.supplies(it)]
        if held.version < target.full:
            # Both ways need the deltas after the full version, so compare what comes before.
            after, full = (it.header for it in self._manifests([held.version + 1, target.full]))
            chain = full.delta_total - after.delta_total + sum(after.parts)
            return None if lacking or chain >= full.nbytes else held
        if len(lacking) in (0, len(layout)):
            return None if lacking else held
        stored = {it.name: it for it in self._source(held.version, None).index().entries}
        more = {name: stored[name] for name in lacking if name in stored}
        return held._replace(entries={**held.entries, **more})

    def _full(self, version: int) -> Base:
        shards = self._open([(version, name) for name in self.header(version).shards])
        read = partial(safetensors.read_index, context=Context(self._job, lambda _: []))
        indexes = map_io(self._job, read, shards)
        return Base(version, {entry.name: entry for index in indexes for entry in index.entries})

    def _manifests(self, versions: Sequence[int]) -> list[Manifest]:
        new = [it for it in dict.fromkeys(versions) if it not in self._known]
        for version, file in zip(new, self._open([(it, MANIFEST) for it in new]), strict=True):
            header = self._known.setdefault(version, Manifest(self._job, file)).header
            if (header.channel, header.version) != (self._head.id, version):
                raise IntegrityError(
                    f"{file.name} belongs to another version or channel; restore it, or publish "
                    "again",
                    source=file.name,
                )
        return [self._known[version] for version in versions]

    def _side_files(self, header: Header) -> dict[str, bytes]:
        files = self._open([(header.full, path) for path in header.files])
        return _read_files(self._job, header, [(file, 0) for file in files])

    def _open(self, paths: Sequence[tuple[int, str]]) -> list[Source]:
        """Open files at once. One that is missing does not stop the job, which may try again."""
        errors: list[Exception] = []

        def open_one(path: tuple[int, str]) -> Source | None:
            location = self._channel.child(f"{self._head.folder(path[0])}/{path[1]}")
            self._job.pins[location.name] = self._head.id  # It never changes, however new it is.
            try:
                return location.open()
            except (NotFoundError, DeniedError) as error:
                errors.append(error)
                return None

        self._job.claim_memory(self._channel.name, len(paths) * PROBE_BYTES)
        files = map_io(self._job, open_one, paths)
        if errors:
            raise errors[0]
        return [file for file in files if file]


def _index_upload(
    job: Job, body: Source, spec: LoadSpec, held_version: int | None, held_index: Index | None
) -> Index:
    manifest = Manifest(job, body)
    contents, header = manifest.contents(), manifest.header
    sizes = [*(size for size, _ in header.files.values()), *header.parts]
    *starts, end = accumulate(sizes, initial=manifest.size)
    if end != body.size:
        raise truncated(body, end)
    places, count = [(body, start) for start in starts], len(header.files)
    base: Base | None = Base(0, {})
    if header.start < header.version:
        base = _held_base(held_version, held_index, Published(header.version, header.channel))
        fits = base is not None and all(map(base.supplies, contents[0].values()))
        base = base if fits and held_version == header.version - 1 else None
    if base is None:
        raise ConflictError(
            f"{body.name} is a delta against version {header.version - 1}, which is not held; "
            "send the whole version"
        )
    delta = Delta(manifest.patches(), places[count:])
    index = VersionSource(job, body.name, manifest, contents, base, [delta])
    files: Callable[[], dict[str, bytes]] = partial(_read_files, job, header, places[:count])
    return replace(index.index(verify=spec.verify), side_files=files)


def _read_files(job: Job, header: Header, places: Sequence[tuple[Source, int]]) -> dict[str, bytes]:
    files = {}
    for (path, (size, expected)), (file, start) in zip(header.files.items(), places, strict=True):
        job.claim_memory(file.name, size)
        files[path] = checked(file, start, size, bytes.fromhex(expected))
    return files
