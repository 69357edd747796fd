"""A save from end to end: encode, write hidden files, publish them, remove what they replace."""

import os
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from streamer.config import Config
from streamer.devices.gds import Gds
from streamer.errors import OptionError, StreamerError, quote
from streamer.formats.parsing import MAX_RANK, MAX_TENSORS
from streamer.resolve.discover import discover
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.sources import locate
from streamer.units import batches

from . import disk
from .base import Backend, Encoder, FilePlan, OutputStorage, PendingFile, require_loadable
from .options import SaveOptions, parse_options, require_text
from .pt import PtEncoder
from .safetensors import SafetensorsEncoder, find_existing, plan_shards
from .tensorizer import TensorizerEncoder
from .tensors import checked, gds_for, storages_of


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

    Example:
        >>> streamer.save(model.state_dict(), "s3://models/llama/", shard_bytes="5G")
    """
    options = parse_options(destination, format, metadata, key, shard_bytes, config)
    run_blocking(_save(checked(tensors), options))


async def _save(tensors: dict[str, torch.Tensor], options: SaveOptions) -> None:
    async with open_job(options.config) as job:
        await write(job, options, storages_of(job, tensors, options), gds_for(tensors, options))


async def write(
    job: Job,
    options: SaveOptions,
    storages: Sequence[OutputStorage],
    gds: Gds | None = None,
    read: Callable[[], Coroutine[Any, Any, None]] | None = None,
) -> list[str]:
    """Write the storages, starting on them in order, and return the files' paths.

    `read` runs beside the writing, and nothing is published unless it succeeds.
    """
    encoders, obsolete = await job.run(_plan_files, job, options, storages)
    backend = await job.run(_open_backend, job, options, gds)
    files: dict[str, PendingFile] = {}

    async def write_files() -> None:
        for path, encoder in encoders.items():
            file = files[path] = await job.run(backend.create, path, encoder.size)
            sizes = [storage.nbytes for storage in encoder.storages]
            groups = batches(range(len(sizes)), sizes.__getitem__, options.chunk_bytes)
            await job.map(partial(_write_group, encoder, file), groups, backend.threads_per_file)
            await job.run(encoder.write_index, file)
            await job.run(file.flush)

    await job.gather(write_files(), *([read()] if read else []))
    await job.run(_publish, job, backend, files, obsolete)
    if options.into_folder:
        await job.run(_warn_if_hidden, job, list(files)[-1])
    return list(files)


def _plan_files(job: Job, options: SaveOptions, storages: Sequence[OutputStorage]) -> FilePlan:
    tensors = [tensor for storage in storages for tensor in storage.tensors]
    for name, shape, _ in tensors:
        require_text(name)
        if len(shape) > MAX_RANK:
            raise OptionError(
                f"{quote(name)} has {len(shape)} dimensions, above {MAX_RANK}; reshape it"
            )
    path = options.path
    if options.shard_bytes is not None and storages:
        groups = batches(storages, lambda storage: storage.nbytes, options.shard_bytes)
        return plan_shards(job, path, [_encoder(job, options, group) for group in groups])
    require_loadable("the tensor count", len(tensors), MAX_TENSORS)
    files = {path: _encoder(job, options, storages)}
    # Some loaders follow an index wherever they find one, so an old one has to go.
    return files, find_existing(job, path)[1] if options.into_folder else []


def _encoder(job: Job, options: SaveOptions, storages: Sequence[OutputStorage]) -> Encoder:
    if options.format == "pt":
        return PtEncoder(storages)
    if options.format == "tensorizer":
        return TensorizerEncoder(job, storages, options.key)
    return SafetensorsEncoder(job, storages, options.metadata)


def _open_backend(job: Job, options: SaveOptions, gds: Gds | None) -> Backend:
    if not options.remote:
        return Backend(4, partial(disk.DiskFile, job, gds), disk.remove)
    from . import s3  # botocore is slow to import.

    return s3.open_backend(job, options.path)


def _write_group(encoder: Encoder, file: PendingFile, numbers: list[int]) -> None:
    for number in numbers:
        encoder.write_storage(number, file)


def _publish(job: Job, backend: Backend, files: dict[str, PendingFile], old: list[str]) -> None:
    """Only the last file, which is the index if there are shards, replaces the old checkpoint."""
    *parts, last = files
    begun = []
    try:
        for path in parts:
            job.raise_if_cancelled()
            begun.append(path)
            files[path].publish()
        job.raise_if_cancelled()
    except BaseException:
        _remove(job, backend, begun)
        raise
    # If this fails it may still have happened, as when a reply is lost, so its shards must stay.
    files[last].publish()
    _remove(job, backend, old)


def _remove(job: Job, backend: Backend, paths: Iterable[str]) -> None:
    for path in paths:
        try:
            backend.remove(path)
        except StreamerError as error:
            job.warn(
                f"{path} is out of date but could not be removed, and a load may still find it: "
                f"{error}"
            )


def _warn_if_hidden(job: Job, path: str) -> None:
    """A load of the folder prefers what its config names, then its safetensors, however old."""
    parent, _, name = path.rpartition("/")
    try:
        folder = locate(job, parent + "/")
        first = discover(job, folder, None, lambda _: None).files[0].location.name
    except StreamerError:
        return  # A load of the folder would say why.
    if first != folder.child(name).name:
        job.warn(
            f"{path} is saved, but a load of its folder will read {first}; remove that, or name "
            "the new file"
        )
