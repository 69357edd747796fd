"""A save from end to end: lay out, write drafts, publish them, retire what they replace."""

import os
import warnings
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from streamer.config import Config
from streamer.devices.gds import Gds
from streamer.errors import OptionError, StreamerError, StreamerWarning, quote
from streamer.formats.limits import MAX_RANK, MAX_TENSORS
from streamer.resolve.discover import discover
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.sources import locate

from . import shards
from .disk import Disk
from .downloads import Downloads
from .layout import Layout, require_loadable
from .pt import PtLayout
from .records import Record, chunk_limit
from .request import Request, parse_request, require_text
from .safetensors import SafetensorsLayout
from .store import Draft, Store
from .tensorizer import TensorizerLayout
from .tensors import checked, is_on_gpu, records_of


class Plan(NamedTuple):
    files: dict[str, Layout]
    retired: list[str]
    shard_index: bytes | None = None


def save(
    tensors: Mapping[str, torch.Tensor],
    destination: str | os.PathLike[str],
    *,
    format: str | None = None,
    metadata: Mapping[str, str] | None = None,
    key: str | bytes | None = None,
    shard_bytes: int | str | None = None,
    config: Config | None = None,
) -> None:
    """Write tensors, from any device, to a path or an `s3://` URL, with their checksums.

    Whatever was at `destination` stays whole until the new checkpoint is complete.

    Options:
        format: `"safetensors"`, `"tensorizer"` or `"pt"`. By default, from the suffix.
        metadata: strings to keep in a safetensors header.
        key: a passphrase, or 32 raw bytes, to encrypt a tensorizer file with.
        shard_bytes: write safetensors shards of this size, such as `"5G"`, and their index.
        config: a `Config`.
    """
    request = parse_request(
        destination,
        format=format,
        metadata=metadata,
        key=key,
        shard_bytes=shard_bytes,
        config=config,
    )
    run_blocking(_save(checked(tensors), request))


async def _save(tensors: dict[str, torch.Tensor], request: Request) -> None:
    async with open_job(request.config) as job:
        limit = chunk_limit(request.config)
        records = records_of(tensors, limit, request.keeps_views, Downloads(job, limit))
        await write(job, request, records, gds=_gds_for(request, tensors.values()))


async def write(
    job: Job,
    request: Request,
    records: Sequence[Record],
    *,
    gds: Gds | None = None,
    supply: Callable[[], Coroutine[Any, Any, None]] | None = None,
) -> list[str]:
    """Write the records, starting on them in order, and return the files' paths.

    `supply` runs beside the writing, and nothing is published unless it ends well.
    """
    plan = await job.run(_plan, job, request, records)
    store = await job.run(_open_store, job, request, gds)
    drafts: dict[str, Draft] = {}

    async def write_drafts() -> None:
        for path, layout in plan.files.items():
            draft = drafts[path] = await job.run(store.draft, path, layout.size)
            runs = _runs(layout.records, chunk_limit(job.config))
            await job.map(partial(_write_run, layout, draft), runs, store.lanes)
            await job.run(layout.write_framing, draft)
            await job.run(draft.seal)

    await job.gather(write_drafts(), *([supply()] if supply else []))
    if plan.shard_index is not None:
        path = shards.index_path(request.path)
        drafts[path] = await job.run(_draft_of, store, path, plan.shard_index)
    await job.run(_publish, job, store, drafts, plan.retired)
    if request.into_folder:
        await job.run(_warn_if_hidden, job, list(drafts)[-1])
    return list(drafts)


def _gds_for(request: Request, tensors: Iterable[torch.Tensor]) -> Gds | None:
    if not request.config.gds:
        return None
    gds = Gds()
    if not any(map(is_on_gpu, tensors)):
        gds.give_up("no tensor is on a GPU")
    elif request.remote:
        gds.give_up(f"{request.path} is not on a local file system")
    elif request.key is not None:
        gds.give_up("encryption runs on the host")
    return gds if gds.working else None


def _plan(job: Job, request: Request, records: Sequence[Record]) -> Plan:
    for name, shape, _ in (member for record in records for member in record.members):
        require_text(name)
        if len(shape) > MAX_RANK:
            raise OptionError(
                f"{quote(name)} has {len(shape)} dimensions, above {MAX_RANK}; reshape it"
            )
    if request.shard_bytes is None:
        count = sum(len(record.members) for record in records)
        require_loadable("the tensor count", count, MAX_TENSORS)
    path = request.path
    if request.format == "pt":
        layout: Layout = PtLayout(records)
    elif request.format == "tensorizer":
        layout = TensorizerLayout(records, request.key)
    elif request.shard_bytes is None or not records:
        layout = SafetensorsLayout(records, request.metadata)
    else:
        runs = shards.split(records, request.shard_bytes)
        layouts = [SafetensorsLayout(run, request.metadata) for run in runs]
        existing = shards.find_existing(job, path)
        paths = shards.shard_paths(path, len(runs), existing.taken)
        files: dict[str, Layout] = dict(zip(paths, layouts, strict=True))
        # Loaders prefer a single file to an index, so an old one would hide the new shards.
        return Plan(files, [path, *existing.files[1:]], shards.index_text(files))
    # Some loaders follow an index wherever they find one.
    retired = shards.find_existing(job, path).files if request.into_folder else []
    return Plan({path: layout}, retired)


def _open_store(job: Job, request: Request, gds: Gds | None) -> Store:
    if not request.remote:
        return Disk(job, gds)
    from .s3 import S3

    return S3(job, request.path)


def _runs(records: Sequence[Record], nbytes: int) -> Iterator[range]:
    """Small neighbours go to one thread together."""
    first = 0
    for run in shards.split(records, nbytes):
        yield range(first, first := first + len(run))


def _write_run(layout: Layout, draft: Draft, numbers: range) -> None:
    for number in numbers:
        layout.write_record(number, draft)


def _draft_of(store: Store, path: str, text: bytes) -> Draft:
    draft = store.draft(path, len(text))
    draft.write(0, memoryview(text))
    draft.seal()
    return draft


def _publish(job: Job, store: Store, drafts: dict[str, Draft], retired: list[str]) -> None:
    """Only the last draft, the index or the one file, replaces the old checkpoint."""
    *parts, last = drafts
    begun = []
    try:
        for path in parts:
            job.raise_if_cancelled()
            begun.append(path)
            drafts[path].publish()
        job.raise_if_cancelled()
    except BaseException:
        _remove(store, begun)
        raise
    # If this fails it may still have happened, as when a reply is lost, so its shards must stay.
    drafts[last].publish()
    _remove(store, retired)


def _warn_if_hidden(job: Job, path: str) -> None:
    """What a folder's config names comes first, and then its safetensors, however old they are."""
    folder, _, name = path.rpartition("/")
    try:
        first = discover(locate(job, folder + "/"), None, lambda _: None)[0].location.name
    except StreamerError:
        return  # A load of the folder would say why.
    if first != locate(job, folder + "/").child(name).name:
        job.warn(
            f"{path} is saved, but a load of its folder will read {first}; remove that, or name "
            "the new file"
        )


def _remove(store: Store, paths: Iterable[str]) -> None:
    for path in paths:
        try:
            store.remove(path)
        except StreamerError as error:
            warnings.warn(
                f"{path} is out of date but could not be removed, and a load may still find it: "
                f"{error}",
                StreamerWarning,
                stacklevel=1,
            )
