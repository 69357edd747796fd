"""`streamer.download`: real files, for tools that need them."""

import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from streamer.config import Config, parse_config
from streamer.devices import HOST
from streamer.dtypes import UINT8
from streamer.errors import (
    DeniedError,
    IntegrityError,
    NotFoundError,
    OptionError,
    quote_all,
    require_type,
)
from streamer.formats import format_of
from streamer.formats.channel.head import HEAD
from streamer.formats.index import Checksum, TensorEntry
from streamer.planning.blocks import Block
from streamer.planning.plan import Plan, make_plan
from streamer.planning.selection import Target
from streamer.protocol.client import BlockingClient, DaemonClient
from streamer.resolve.copies import Copy, Listing, checks_of, copy_of, list_files, rebuilt
from streamer.resolve.discover import File, OpenFile
from streamer.resolve.folder import fetch_folder
from streamer.resolve.folder_files import digest
from streamer.resolve.resolver import resolve
from streamer.resolve.stand_ins import find_stand_ins
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.runtime.progress import Progress, parse_progress, reporting
from streamer.sources.base import Location
from streamer.sources.cache import Locator
from streamer.spec import LoadSpec, parse_spec
from streamer.transfer.destination import Destination, Release
from streamer.transfer.executor import execute
from streamer.units import PAGE, batches
from streamer.urls import parse_source, scheme_of
from streamer.writers.tree import ASIDE, Mark, Tree

_CONCURRENCY = 32
_OPEN_FILES = 200


def download(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    version: int | None = None,
    verify: bool = False,
    via: BlockingClient | DaemonClient | None = None,
    progress: Progress = None,
    config: Config | None = None,
) -> Path:
    """Copy every file of one version of a source into a local folder, and return that folder.

    The folder never holds files of two versions, and the files that no download put there stay.

    Args:
        source: a folder, a channel, `streamer://NAME`, or one file. An index brings its shards.
        include, exclude: glob patterns on paths within the source. `*` also matches `/`.
        version: a channel's version, in place of its newest.
        via: the `Client` whose daemon has `streamer://NAME`.
        verify, progress, config: as for `load`.

    Example:
        >>> folder = streamer.download("s3://models/llama/", "llama", exclude=["original/*"])
    """
    spec = parse_spec(include=include, exclude=exclude, verify=verify, version=version)
    require_type(via, (BlockingClient, DaemonClient), "via must be a streamer.Client")
    path = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    if not isinstance(path, str) or not path or "\0" in path or scheme_of(path):
        raise OptionError("folder must be the path of a local folder")
    if len(sources := parse_source(source)) > 1:
        raise OptionError("download takes one source; name their folder, and pass include=")
    client = via._async if isinstance(via, BlockingClient) else via
    to, progress = Path(os.path.expanduser(path)), parse_progress(progress)

    async def run() -> None:
        async with open_job(parse_config(config)) as job, reporting(job, progress):
            await _Download(job, sources[0], to.absolute(), spec, client).run()

    run_blocking(run())
    return to


@dataclass
class _Download:
    job: Job
    source: str
    folder: Path
    spec: LoadSpec
    """Its patterns are on paths, and not on tensors."""
    via: DaemonClient | None

    async def run(self) -> None:
        job, sources, via = self.job, [self.source], self.via
        spec = replace(self.spec, include=None, exclude=())
        [place] = await find_stand_ins(job, sources, via, spec)
        if place and (place.stand_in.files.joined or not place.stand_in.files.origins):
            files = await fetch_folder(job, sources, code=True, via=via)
            has_weights = files.held or files.joined or not files.files
            index = await resolve(job, sources, spec, via=via) if has_weights else None
        elif spec.version is not None or HEAD in (listing := await self._list()).paths:
            index = await resolve(job, sources, spec)
            files = await fetch_folder(job, sources, index, code=True)
        else:
            return await self._copy_store(listing)
        copies = await job.run(rebuilt, job, files, index)
        await job.run(self._begin, files.name, list(copies))
        await self._write(job, copies, index.checks if index else ())
        await job.run(self._commit)

    async def _copy_store(self, listing: Listing) -> None:
        job, stamps, unchecked = self.job, dict[str, str](), list[str]()
        if listing.unsafe:
            job.warn(
                f"{quote_all(list(listing.unsafe))} are left out, since their names are unsafe"
            )
        await job.run(self._begin, listing.name, listing.paths)
        own = {path for path in self._old if self._tree.marks[path].origin == self._origin}
        groups = list(batches(sorted(self._wanted | own), lambda _: 1, _OPEN_FILES))
        for group in groups:
            async with self._opened(listing, group) as (child, files):
                checks = list[Checksum]()
                for path in files.keys() & self._wanted if self.spec.verify else ():
                    checks += (found := await child.run(checks_of, child, *files[path]))
                    unchecked += [path] * (not found and format_of(files[path][1].head) is not None)
                copies = {path: copy_of(file) for path, (_, file) in files.items()}
                stamps |= {path: copy.stamp for path, copy in copies.items()}
                await self._write(child, copies, checks)
        if unchecked:
            job.warn(f"{quote_all(sorted(unchecked), 3)} carry no checksums, and were not verified")
        if scheme_of(listing.name) not in ("hf", "oci"):  # A job reads one commit or digest.
            # Each file is whole. Only a second look shows that they all were there together.
            changed = set(filter(self._wants, (await self._list()).paths)) ^ self._wanted
            for group in () if changed else groups:
                async with self._opened(listing, group) as (_, files):
                    now = {path: copy_of(file).stamp for path, (_, file) in files.items()}
                    changed |= {path for path in group if now.get(path) != stamps.get(path)}
            if changed:
                raise IntegrityError(
                    f"{listing.name} changed meanwhile ({quote_all(sorted(changed), 3)}), "
                    f"so {self.folder} is as it was; download it again once it has been written"
                )
        await job.run(self._commit)

    async def _list(self) -> Listing:
        named = [it for it in self.spec.include or () if not re.search(r"[*?[]|/$", it)]
        async with self._located(self.job, "listing") as source:
            return await list_files(self.job, source, self._may_want, named)

    @asynccontextmanager
    async def _located(self, job: Job, purpose: str) -> AsyncIterator[Location]:
        [place] = await find_stand_ins(job, [self.source], self.via)
        locator = Locator(job, [self.source], "download", purpose)
        yield place or await job.run(locator.locate, self.source)
        await locator.remember()

    @asynccontextmanager
    async def _opened(
        self, listing: Listing, paths: Sequence[str]
    ) -> AsyncIterator[tuple[Job, dict[str, OpenFile]]]:
        """Some files, with a job of their own, since only a job's end closes its files."""
        files: dict[str, OpenFile] = {}

        def open_one(path: str) -> None:
            with suppress(*() if path in self._wanted else (NotFoundError, DeniedError)):
                files[path] = File(listing.locate(source, path)).open()

        job = self.job.child(replace(self.job.config, deadline=None))
        async with aclosing(job), job.running():
            async with self._located(job, paths[0]) as source:
                await job.map(open_one, paths, _CONCURRENCY)
            yield job, files

    def _wants(self, path: str) -> bool:
        included = self.spec.include is None or _matches(path, self.spec.include)
        return included and not _matches(path, self.spec.exclude) and ASIDE not in path.split("/")

    def _may_want(self, path: str) -> bool:
        """Whether a subfolder may have a wanted file, or an odd name is one."""
        whole = [it for it in self.spec.exclude if it.endswith(("*", "/"))]
        return not _matches(path, whole) and ASIDE not in path.split("/")

    def _begin(self, name: str, paths: Sequence[str]) -> None:
        self._wanted, self._known = set(filter(self._wants, paths)), set(paths)
        if not self._wanted:
            raise OptionError(
                f"include and exclude leave no file of {name}, which has "
                f"{quote_all(list(paths), 3)}; check the patterns"
            )
        if scheme_of(name) is None:
            here, there = self.folder.resolve(), Path(name).resolve()
            if here.is_relative_to(there) or (here == there.parent and there.is_file()):
                raise OptionError(f"{self.folder} is the source's own; download to another folder")
        self._tree, self._origin = Tree(self.job, self.folder), digest(os.fsencode(name))
        self._old = self._tree.superseded(self._origin, self._wanted)
        self._tree.require_free(self._wanted, self._old, self._known)

    async def _write(
        self, job: Job, copies: Mapping[str, Copy], checks: Sequence[Checksum]
    ) -> None:
        """Write aside those that are wanted, unless the folder has that very version."""
        tree, new = self._tree, dict[str, tuple[int, Mark]]()
        afresh = self.spec.verify or job.config.refresh
        for path, copy in copies.items():
            is_there = tree.marks.get(path) == (mark := Mark(self._origin, copy.stamp))
            if path in self._wanted and (afresh or not (is_there and copy.is_exact)):
                new[path] = copy.size, mark
            elif is_there:
                self._old.discard(path)
        await job.run(tree.create, new)
        writer = _Writer(tree)
        plan = await job.run(writer.plan, {path: copies[path] for path in new}, checks, job.config)
        await execute(job, plan, writer)
        await job.map(tree.flush, new, _CONCURRENCY)

    def _commit(self) -> None:
        if dropped := sorted(self._old & self._known - self._wanted):
            self.job.warn(
                f"{quote_all(dropped, 3)} in {self.folder} are of another version, and are "
                "removed; include them to get this version's"
            )
        self._tree.commit(self._old)


class _Writer(Destination):
    """Writes each block to its files. The plan's tensors are ranges of bytes, named by number."""

    bounded = True

    def __init__(self, tree: Tree) -> None:
        self._tree, self._places = tree, list[tuple[str, int]]()

    def plan(self, copies: Mapping[str, Copy], checks: Sequence[Checksum], config: Config) -> Plan:
        """It also writes the start of each file, which is at hand."""
        # Give all of `staging_bytes` to reading ahead, in enough pieces for every reader.
        step = max(PAGE, min(config.chunk_bytes, config.staging_bytes // _CONCURRENCY))
        config = replace(config, chunk_bytes=step, staging_bytes=2 * config.staging_bytes)
        targets = []
        for path, copy in copies.items():
            if copy.start:
                self._tree.write(path, 0, memoryview(copy.start))
            for offset, entry in copy.parts:
                for at, piece in _pieces(entry, step):
                    piece = piece._replace(name=str(len(self._places)))
                    targets.append(Target(piece, piece.dtype, HOST))
                    self._places.append((path, offset + at))
        return make_plan(targets, checks, config)

    def receive(self, block: Block, memory: list[Any], release: Release) -> None:
        for name, _, _, start, nbytes, _ in block.placed():
            self._tree.write(*self._places[int(name)], memory[0][start : start + nbytes].data)
        release()


def _pieces(entry: TensorEntry, step: int) -> Iterator[tuple[int, TensorEntry]]:
    if entry.pieces:  # It has to be gathered, and so stays whole.
        yield 0, entry
        return
    for at in range(0, entry.nbytes, step):
        nbytes = min(step, entry.nbytes - at)
        yield at, TensorEntry("", UINT8, (nbytes,), entry.source, entry.offset + at, nbytes)


def _matches(path: str, patterns: Sequence[str]) -> bool:
    """A pattern that ends in `/` takes all that is under that subfolder."""
    return path in patterns or any(
        fnmatchcase(path, it + "*" * it.endswith("/")) for it in patterns
    )
