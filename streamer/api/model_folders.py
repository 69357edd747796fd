"""`streamer.model_folder`: a local folder that stands for a model."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streamer.config import Config, parse_config
from streamer.errors import (
    DaemonError,
    IntegrityError,
    NotFoundError,
    SourceError,
    UnknownModelError,
    UnreachableError,
    require_type,
)
from streamer.formats.channel.head import HEAD
from streamer.formats.index import Index
from streamer.protocol.client import BlockingClient, DaemonClient, LoadFields
from streamer.resolve.folder import FolderFiles, Holder, fetch_folder, require_config, write_folder
from streamer.resolve.listing import folder_of
from streamer.resolve.stand_ins import StandInLocation, find_stand_ins, held_id, parse_via
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.sources import local_path, locate
from streamer.spec import parse_spec
from streamer.urls import SourceArgument, parse_source, redact, scheme_of, unsigned

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

_Fetched = tuple[FolderFiles, Holder | None]


class Wanted(NamedTuple):
    """What `model_folder` was asked for."""

    code: bool
    version: int | None
    via: DaemonClient | None


class Load(NamedTuple):
    """The weights that a folder has to go with."""

    weights: Index
    sources: Sequence[str]
    fields: Callable[[], LoadFields]
    """Gives what a daemon was asked for."""


def model_folder(
    source: "SourceArgument | Checkpoint",
    *,
    root: str | os.PathLike[str] | None = None,
    code: bool = False,
    version: int | None = None,
    via: BlockingClient | DaemonClient | None = None,
    config: Config | None = None,
) -> Path:
    """A local folder that stands for a model: its small files, and the headers of its weights.

    Every call of ours takes the folder as a source, and reads the weights of that same version.
    A local source's own folder is returned as it is. A remote source always gets the same folder
    under `root`, which each call brings up to date. `root` defaults to `$STREAMER_FOLDER_ROOT`, or
    else `streamer/folders` in the user's cache.

    Args:
        source: given an open checkpoint, the files are of the version that it reads. They are
            fetched once, with its own `via` and `config`.
        code: also copy the `.py` files. They are never run.
        version: of a channel. Each one that is asked for gets a folder of its own.
        via: the `Client` to ask for `streamer://`, and for a source that its daemon holds.

    Example:
        >>> tokenizer = AutoTokenizer.from_pretrained(streamer.model_folder("s3://models/llama/"))
    """
    require_type(code, int, "code must be True or False")
    client = parse_via(via)
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = root or os.environ.get("STREAMER_FOLDER_ROOT") or f"{cache}/streamer/folders"
    parent = Path(os.path.expanduser(root)).absolute()
    if hasattr(source, "_model_folder"):  # To import `Checkpoint` would import torch.
        return run_blocking(source._model_folder(parent, bool(code)))
    sources, config = parse_source(source), parse_config(config)
    wanted = Wanted(bool(code), parse_spec(version=version).version, client)

    async def run() -> Path:
        async with open_job(config) as job:
            return await gather_folder(job, sources, parent, wanted)

    return run_blocking(run())


async def gather_folder(
    job: Job, sources: Sequence[str], root: Path, wanted: Wanted, load: Load | None = None
) -> Path:
    """A job fetches the files once, and gives the same ones at every later call."""
    code, version, via = wanted
    [place] = await find_stand_ins(job, sources[:1], via, version=version)
    if scheme_of(sources[0]) in (None, "file") and (place or version is None):
        path = Path(local_path(sources[0]))
        # A path that is not here may be one that the daemon has.
        if (not via or os.path.exists(path)) and not os.path.isfile(path / HEAD):
            return await job.run(_own_folder, job, sources[0], place)
    fetched: dict[bool, _Fetched] = job.shared(gather_folder, dict)
    if code not in fetched:
        fetched[code] = await _fetch(job, sources, wanted, load, place)
    files, holder = fetched[code]
    require_config(files.name, files.files)
    # One path never stands now for one model of a folder, and now for another.
    choices = [redact(holder.url or "")] if place and holder else [*files.chosen]
    choices += map(unsigned, sources if files.joined and sources[1:] else ())
    folder = root / _folder_name(files, sources[0], choices + [str(version)] * bool(version))
    await job.run(write_folder, folder, files if code else files.without_code(), holder)
    return folder


def _own_folder(job: Job, source: str, place: StandInLocation | None) -> Path:
    if place and not place.stand_in.is_current():
        raise IntegrityError(
            f"{place.name} has moved on to another version since it was opened; open it again"
        )
    folder = folder_of(locate(job, source))
    require_config(folder.name, folder.children() or ())
    return Path(folder.name)


async def _fetch(
    job: Job,
    sources: Sequence[str],
    wanted: Wanted,
    load: Load | None,
    place: StandInLocation | None,
) -> _Fetched:
    code, version, via = wanted
    if place:
        files = await fetch_folder(job, sources, code=code)
        if not files.files:
            raise NotFoundError(
                f"the daemon has no config.json for {files.name}; see the warnings in its status, "
                "and load it again from a model's folder"
            )
        lacks_code = not any(path.endswith(".py") for path in files.files)
        if code and lacks_code and b'"auto_map"' in files.files.get("config.json", b""):
            job.warn(f"the daemon has no code for {files.name}; load it again with code=True")
        return files, place.stand_in.holder
    if via and load and load.weights.format == "resident":
        return await _beside_held(job, via, sources, code, load)
    if via and not load and version is None:
        return await _via_daemon(job, via, sources, code)
    index = load.weights if load else None
    return await fetch_folder(job, sources, index, code=code, version=version), None


async def _beside_held(
    job: Job, client: DaemonClient, sources: Sequence[str], code: bool, load: Load
) -> _Fetched:
    """Asking for the same load again gives the same id only while the origin has not changed."""
    model = held_id(load.weights)
    fields = load.fields() | LoadFields(refresh=False, wait=False, code=code)
    fields["device"] = (await client.status(model)).device

    async def require_same() -> None:
        if (await client._load(load.sources, fields, attaching=False)).id != model:
            raise IntegrityError(
                f"{redact(sources[0])} changed after it was opened, so its config may be another "
                "version's; load it again"
            )

    fetched = None if code else await _daemons_files(client, model, load.sources)
    if fetched is None:
        await require_same()
        fetched = await _daemons_files(client, model, load.sources)
    # With `files=`, the daemon may have a subfolder's alone.
    if fetched and (load.sources == sources or _is_named(fetched[0], sources[0])):
        return fetched
    files = await fetch_folder(job, sources, code=code)
    await require_same()
    return files, None


async def _via_daemon(
    job: Job, client: DaemonClient, sources: Sequence[str], code: bool
) -> _Fetched:
    """The daemon's files if it has one version of them, or else the origin's."""
    shown = [redact(source).rstrip("/") for source in sources]
    found: list[_Fetched] = []
    # A daemon shows no query, and one may choose the model. It seldom has the code.
    if not (code or any(unsigned(source).partition("?")[2] for source in sources)):
        with suppress(UnreachableError, UnknownModelError):
            for it in await client.models():
                is_same = [name.rstrip("/") for name in parse_source(it.source)] == shown
                if is_same and (fetched := await _daemons_files(client, it.name, sources)):
                    found.append(fetched)
    if found and all(
        (it.pins, it.files) == (found[0][0].pins, found[0][0].files) for it, _ in found
    ):
        return max(found, key=lambda it: it[0].describes_held)
    try:
        async with (child := job.child(job.config)).running():
            return await fetch_folder(child, sources, code=code), None
    except SourceError:  # Only the daemon may have the credentials, or the mount.
        with suppress(DaemonError, SourceError):
            fields = LoadFields(device="cpu", wait=False, code=code)
            status = await client._load(sources, fields, attaching=False)
            if fetched := await _daemons_files(client, status.id, sources):
                return fetched
        raise


async def _daemons_files(
    client: DaemonClient, name: str, sources: Sequence[str]
) -> _Fetched | None:
    model, encoded = await client._files(name)
    if encoded is None:
        return None
    return FolderFiles.decode(encoded).signed(sources), Holder.of(client, model)


def _is_named(files: FolderFiles, source: str) -> bool:
    return files.name.rstrip("/") == redact(source).rstrip("/")


def _folder_name(files: FolderFiles, source: str, choices: Sequence[str]) -> str:
    """The same for a folder and for the weights that it would give, however they are signed."""
    name = files.name.rstrip("/")
    identity = "\0".join([f"{name}?{unsigned(source).partition('?')[2]}", *choices])
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
    label = re.sub(r"[^\w-]+", "-", name.rpartition("/")[2], flags=re.ASCII)[:64].strip("-")
    return f"{label or 'model'}-{digest[:16]}"
