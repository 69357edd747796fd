"""What a download is to write: a store's files as they are, or files made of held tensors."""

import json
import posixpath
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from streamer.dtypes import UINT8
from streamer.errors import DeniedError, FormatError, NotFoundError, OptionError, quote, quote_all
from streamer.formats import format_of
from streamer.formats.channel.head import HEAD
from streamer.formats.distributed import reader as distributed
from streamer.formats.distributed.names import DATA_SUFFIX, METADATA
from streamer.formats.index import Checksum, Index, TensorEntry
from streamer.formats.pieces import narrow
from streamer.formats.safetensors import header, reader
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import Location, Source, is_web_page
from streamer.spec import LoadSpec
from streamer.units import MiB

from .folder_files import MARKERS, FolderFiles, digest, is_model, is_plain_path
from .listing import MOST_FILES, USUAL_NAMES, list_tree, named_by
from .rereading import digest_checks
from .resolver import _index_one

_CONCURRENCY = 32
_LONGEST_INDEX = 256 * MiB
_ALSO_USUAL = (HEAD, "README.md", "LICENSE", "LICENSE.txt", *layouts.usual_names("fp16"))


class Copy(NamedTuple):
    """One file: `start`, and then each part at its offset."""

    size: int
    stamp: str
    """Differs for another version of it."""
    is_exact: bool
    """An equal stamp proves equal bytes."""
    start: bytes = b""
    parts: Sequence[tuple[int, TensorEntry]] = ()


def copy_of(file: Source) -> Copy:
    stamp = digest(repr((file.name, file.size, file.version)).encode(errors="replace") + file.head)
    whole = TensorEntry("", UINT8, (file.size,), file, 0, file.size)
    is_exact = file.version is not None and not file.weak_version
    return Copy(file.size, stamp, is_exact, parts=[(0, whole)])


def checks_of(job: Job, location: Location, file: Source) -> list[Checksum]:
    """The checksums that a file or its store carries. It blocks."""
    checks: list[Checksum] = []
    if format_of(file.head) not in (None, distributed):  # Its checksums are for other files.
        try:
            checks += _index_one(job, LoadSpec(verify=True), False, (location, file)).checks
        except (FormatError, OptionError) as error:
            # Trainers pickle other things under the same suffixes, and a key may be needed.
            if isinstance(error, FormatError) and is_model(posixpath.basename(file.name)):
                raise
    if not checks and file.find_sha256() is not None:
        with digest_checks(file, checks):
            pass
    return [check._replace(always=True) for check in checks]


class Listing(NamedTuple):
    name: str
    paths: list[str]
    file: str | None = None
    """The file that the source names, if it is no folder. Paths are then relative to its parent."""
    unsafe: Sequence[str] = ()
    """The names that are left out, since they could lead out of a folder."""

    def locate(self, source: Location, path: str) -> Location:
        if path == self.file:  # Its URL may have a signature of its own.
            return source
        return (source.parent() if self.file else source).child(path)


async def list_files(
    job: Job, location: Location, wants: Callable[[str], bool], more: Iterable[str]
) -> Listing:
    """A folder's files, or a file and the shards that it names. A channel gives just its head.

    `more` are names to try besides the usual ones, where a store cannot list.
    """
    if file := await job.run(_as_file, location):
        name = _name_of(location)
        shards = await job.run(_leads_to, name, file, False)
        return Listing(location.name, sorted({name, *shards}), name)
    unsafe = list[str]()

    def enter(path: str, beside: list[str]) -> bool:
        return not (path.count("/") == 1 and HEAD in beside) and wants(path)

    def left_out(path: str) -> None:
        if path.endswith("/") and is_plain_path(path[:-1]):
            raise DeniedError(f"{location.child(path[:-1]).name} cannot be listed; exclude it")
        if posixpath.basename(path) not in MARKERS and wants(path):
            unsafe.append(path)

    if (paths := await list_tree(job, location, enter, left_out)) is None:
        paths = await _guess(job, location, {*USUAL_NAMES, *_ALSO_USUAL, *more})
    if not paths:
        raise NotFoundError(f"{location.name} does not exist or holds no files; check the path")
    # Some tools mark a folder in a bucket with an empty object of the same name.
    folders = {path[:at] for path in paths for at, letter in enumerate(path) if letter == "/"}
    for path in folders.intersection(paths):
        if not (await job.run(location.child(path).open)).size:
            paths.remove(path)
    return Listing(location.name.rstrip("/") or "/", paths, None, unsafe)


def _as_file(location: Location) -> Source | None:
    # A server may answer for a folder with an error or its listing, and a store with a marker.
    with suppress(NotFoundError, DeniedError):
        if not location.name.endswith("/") and (file := location.open()).size:
            return None if file.remote and is_web_page(file.head) else file
    return None


def _name_of(location: Location) -> str:
    name = posixpath.basename(location.name)
    name = unquote(name) if location.name.startswith("http") else name
    if not is_plain_path(name) or "/" in name:
        raise OptionError(f"{quote(name)} is no safe name for a file; name its folder instead")
    return name


def _leads_to(path: str, file: Source, guess: bool) -> list[str]:
    has_names = path.endswith((".json", ".py", METADATA)) and file.size <= _LONGEST_INDEX
    return named_by(path, file.read(0, file.size) if has_names else b"", guess=guess)


async def _guess(job: Job, folder: Location, names: set[str]) -> list[str]:
    found, tried, denials = dict[str, list[str]](), set[str](), list[DeniedError]()

    def probe(path: str) -> None:
        try:
            if not is_web_page((file := folder.child(path).open()).head):
                found[path] = _leads_to(path, file, True)
        except DeniedError as error:  # S3 denies a missing key to whoever may not list.
            denials.append(error)
        except NotFoundError:
            pass

    while names and len(tried) < MOST_FILES and HEAD not in found:
        await job.map(probe, sorted(filter(is_plain_path, names)), _CONCURRENCY)
        tried |= names
        names = {name for leads in found.values() for name in leads} - tried
    if denials and not found:
        raise denials[0]
    # An index's shards are listed even if they are absent, so that copying them fails.
    indexes = [path for path in found if layouts.is_weights(posixpath.basename(path))]
    shards = {it for path in indexes if path.endswith(".json") for it in found[path]}
    shards |= {it for leads in found.values() for it in leads if it.endswith(DATA_SUFFIX)}
    return sorted({*found, *shards})


def rebuilt(job: Job, files: FolderFiles, index: Index | None) -> dict[str, Copy]:
    """Real files, from a folder's small files and headers and the tensors that are held."""
    data, entries = dict(files.files), {it.name: it for it in (index.entries if index else ())}
    held = {path: names for path, names in files.held.items() if not path.endswith(".json")}
    if index and not (held and all(reader.matches(data[path]) for path in held)):
        # Other formats cannot be rebuilt from a header, so write the tensors as safetensors.
        first = next(iter(held), "model.safetensors")
        group = layouts.group_of(posixpath.basename(first), None)
        stem = group.model if group else "model"
        single = posixpath.join(posixpath.dirname(first), f"{stem}.safetensors")
        if held:
            job.warn(f"{files.name} has only the tensors of {quote(first)}; they go to {single}")
        data = {path: it for path, it in data.items() if path not in files.held} | {single: b""}
        held = {single: list(entries)}
    lacking = [p for p in data if p in files.pins and not p.endswith(".json") and p not in held]
    lacking = [path for path in lacking if len(data[path]) != files.pins[path].size]
    if lacking:
        job.warn(f"{files.name} does not hold {quote_all(lacking)}, so those are left out")
    copies = {p: Copy(len(it), digest(it), True, it) for p, it in data.items() if p not in lacking}
    for path, names in held.items():
        assert index is not None
        version = f"{index.files[0].name} {index.files[0].version}".encode(errors="replace")
        copies[path] = _safetensors(data[path], [entries[name] for name in names], version)
    return copies


def _safetensors(start: bytes, entries: list[TensorEntry], version: bytes) -> Copy:
    """With the header that the file had, if that describes just these tensors."""
    entries = [narrow(it, list(map(range, it.shape))) if it.view else it for it in entries]
    start = start[: 8 + int.from_bytes(start[:8], "little")]
    fields = json.loads(start[8:] or b"{}")
    spans = {name: it["data_offsets"] for name, it in fields.items() if name != "__metadata__"}
    if start and {n: b - a for n, (a, b) in spans.items()} == {
        it.name: it.nbytes for it in entries
    }:
        offsets = [spans[entry.name][0] for entry in entries]
    else:
        for refusal in filter(None, (header.refusal(*entry[:3]) for entry in entries)):
            raise FormatError(refusal)
        text, offsets = header.encode([entry[:3] for entry in entries], {})
        start = bytes(header.framed(text, len(text) + -len(text) % 8))
    parts = [(len(start) + at, entry) for at, entry in zip(offsets, entries, strict=True)]
    size = len(start) + sum(entry.nbytes for entry in entries)
    return Copy(size, digest(version + start), False, start, parts)
