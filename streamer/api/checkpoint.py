"""`streamer.open`: reading any tensors or slices of one version of a checkpoint."""

import asyncio
import os
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self, Unpack

import torch

from streamer.devices import HOST, open_device
from streamer.devices.caller import Caller
from streamer.devices.copies import BATCH_BYTES
from streamer.devices.tensors import Batch, bytes_reached, is_plain, to_torch
from streamer.distributed.ranks import joined
from streamer.dtypes import parse_cast
from streamer.errors import OptionError
from streamer.loading import pipeline
from streamer.loading.delivery import Consumer, Deliver
from streamer.loading.iteration import Named, iterate
from streamer.loading.options import LoadOptions, Options, parse_options
from streamer.loading.via import _fields as load_fields
from streamer.planning.selection import select, sharded
from streamer.resolve.patterns import matching_files
from streamer.resolve.stand_ins import find_stand_ins
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job
from streamer.runtime.keywords import shows_keywords
from streamer.runtime.progress import reporting
from streamer.spec import parse_patterns
from streamer.transfer.destination import Release
from streamer.transfer.pool import Pool
from streamer.units import power_of_two_below
from streamer.urls import SourceArgument, parse_source

from .inspection import Inspection, describe
from .model_folders import Load, Wanted, gather_folder
from .reads import Read, ReadBatch

_Device = str | int | torch.device | None
_Cast = torch.dtype | str | None
_MOVES_AT_ONCE = 4  # transformers moves tensors on this many threads.


@shows_keywords(LoadOptions)
def open(
    source: SourceArgument, *, files: Iterable[str] | None = None, **options: Unpack[LoadOptions]
) -> "Checkpoint":
    """Read a checkpoint's headers, and pin every file to its present version until it is closed.

    The options are those of `load`, and apply to every read. `files` is a list of glob patterns
    within a folder, of which the first that matches chooses the files. `"sub/"` is a subfolder.

    Example:
        >>> with streamer.open("s3://models/llama/") as checkpoint:
        ...     rows = streamer.Read("lm_head.weight", slices=(slice(0, 8),))
        ...     part, whole = checkpoint.read([rows, "model.norm.weight"], device="cuda")
    """
    checkpoint = Checkpoint(parse_options(options))
    try:
        run_blocking(checkpoint._open(parse_source(source), parse_patterns("files", files)))
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint


class Checkpoint:
    """An open checkpoint, from `streamer.open`. Close it, or use it in a `with`.

    A read that fails in transfer, or a stream that is left early, ends it. A bad name does not.
    With `group`, `open` and each read are collective calls.
    """

    def __init__(self, options: Options) -> None:
        self._options, self._job, self._pid = options, Job(options.config), os.getpid()
        self._finalizer = weakref.finalize(self, _close_unless_forked, self._job, self._pid)
        self._finalizer.atexit = False
        self._calls: set[threading.Event] = set()
        self._has_read = False

    @cached_property
    def info(self) -> Inspection:
        """Its tensors and metadata, as `streamer.inspect` gives them."""
        if self._index.unreadable:  # Refuse, since a caller may read all that is listed here.
            select(self._index, self._options.spec)
        return describe(self._index, list(self._entries.values()), to_torch)

    def read(
        self, reads: Iterable[str | Read], *, device: _Device = None, dtype: _Cast = None
    ) -> list[torch.Tensor]:
        """A tensor for each name or `Read`, in order. Ask for many at once, which is far faster.

        Example:
            >>> weight, bias = checkpoint.read(["fc.weight", "fc.bias"], dtype="bf16")
        """
        batch = self._prepare(reads, device, dtype)
        tensors: dict[int, torch.Tensor] = {}

        def keep(arrived: Batch, release: Release) -> None:
            tensors.update(batch.finish(arrived))
            release()

        try:
            run_blocking(self._load(batch, keep, streaming=bool(batch.strided), slabs=False))
            return [tensors[number] for number in range(len(batch.names))]
        finally:
            tensors.clear()  # So that a stored exception's traceback does not keep them alive.

    def stream(
        self, reads: Iterable[str | Read], *, device: _Device = None, dtype: _Cast = None
    ) -> Generator[Named, None, None]:
        """Yield `(name, tensor)` for each read in no set order, reading a bounded way ahead.

        Example:
            >>> model.load_weights(checkpoint.stream(checkpoint.info.tensors))
        """
        batch = self._prepare(reads, device, dtype)
        batch.require_distinct()

        async def start(deliver: Deliver) -> None:
            def pass_on(arrived: Batch, release: Release) -> None:
                deliver([(batch.names[n], it) for n, it in batch.finish(arrived).items()], release)

            await self._load(batch, pass_on, streaming=True, slabs=True)

        return iterate(start)

    def move(
        self, tensor: torch.Tensor, device: _Device = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """`tensor.to(device, dtype)` through pinned memory, for a tensor read to the host.

        Any thread may call it. It uses the CUDA streams of the thread that opened the checkpoint.

        Example:
            >>> on_gpu = checkpoint.move(checkpoint.read(["fc.weight"])[0], "cuda:1")
        """
        with self._in_use(), self._options.caller.adopted():
            tensor = tensor.to(dtype or tensor.dtype)
            plain = type(tensor) is torch.Tensor and is_plain(tensor) and tensor.is_contiguous()
            to_gpu = device is not None and torch.device(device).type == "cuda"
            if not (to_gpu and plain and tensor.is_cpu and tensor.numel()):
                return tensor.to(device)
            moved = torch.empty_like(tensor, device=device)
            pool = self._job.shared(Pool, partial(self._open_pool, moved.device))
            pool.upload(bytes_reached(moved), HOST.bytes_of(tensor))
            return moved

    def close(self) -> None:
        """Cancel any read that is running, and let go of the files. Tensors stay valid."""
        if self._pid != os.getpid():
            return
        self._job.stop()
        # A read's own thread, as in a callback, cannot wait for it. The finalizer cleans up then.
        if not (self._calls and threading.current_thread().name.startswith("streamer-")):
            for ended in list(self._calls):
                ended.wait()
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        if self._options.group and isinstance(error, Exception) and not self._has_read:
            # Tell the other ranks, which are waiting for this one in their first read.
            with suppress(Exception), pipeline.preparing(self._options):
                raise error

    async def _open(self, sources: Sequence[str], patterns: Sequence[str] | None) -> None:
        job, options, self._sources = self._job, self._options, sources
        progress = options.progress if options.via else None  # Only a daemon moves bytes now.
        async with job.running(), reporting(job, progress, done=False), joined(job, options.group):
            if patterns is not None:
                [place] = await find_stand_ins(job, sources[:1], options.via, options.spec)
                sources = await job.run(matching_files, job, sources[0], patterns, place)
            self._matched = sources
            index = self._index = await pipeline.open_index(job, sources, options)
            if options.spec.include is None:  # No tensor has been asked for yet.
                index = replace(index, unreadable={})
            entries = select(sharded(index, options.spec, job.warn), options.spec)
            self._entries = {entry.name: entry for entry in entries}

    async def _model_folder(self, root: Path, code: bool) -> Path:
        job, options = self._job, self._options
        with self._in_use():
            async with job.running():
                wanted = Wanted(code, options.spec.version, options.via)
                load = Load(self._index, self._matched, partial(load_fields, options))
                return await gather_folder(job, self._sources, root, wanted, load)

    def _prepare(self, reads: Iterable[str | Read], device: _Device, dtype: _Cast) -> ReadBatch:
        self._require_open()
        options, self._has_read = self._options, True
        with pipeline.preparing(options):
            # Open the device anew, so that it adopts the stream that is current at this call.
            place = open_device(options.device.reopened() if device is None else device)
            spec = replace(options.spec, dtype=parse_cast(dtype) or options.spec.dtype, shard=None)
            options = replace(options, spec=spec, device=place, caller=Caller(place))
            return ReadBatch(self._index, self._entries, reads, options)

    async def _load(self, batch: ReadBatch, deliver: Deliver, streaming: bool, slabs: bool) -> None:
        job, options = self._job, batch.options
        consumer = Consumer(deliver, lambda *_: batch.targets, streaming, slabs)
        with self._in_use():
            progress, group = options.progress, options.group
            async with job.running(), reporting(job, progress), joined(job, group) as ranks:
                await pipeline.load_index(job, self._index, options, consumer, ranks)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Make `close` wait for the body, and turn a cancellation by `close` into an error."""
        self._calls.add(ended := threading.Event())
        try:
            self._require_open()
            yield
        except asyncio.CancelledError:
            self._require_open()
            raise
        finally:
            self._calls.remove(ended)
            ended.set()

    def _require_open(self) -> None:
        if self._job.stopped or self._pid != os.getpid():
            raise OptionError(
                "the checkpoint is closed, a read of it failed or was left early, or it was "
                "opened before a fork; open it again"
            ) from self._job.failure

    def _open_pool(self, device: torch.device) -> Pool:
        largest = max([1, *(entry.nbytes for entry in self._entries.values())])
        most = min(BATCH_BYTES, self._options.config.staging_bytes // _MOVES_AT_ONCE)
        buffer_bytes = power_of_two_below(min(2 * largest, most))
        pool = Pool(self._job, open_device(device), buffer_bytes, _MOVES_AT_ONCE)
        self._job.add_cleanup(pool.close)
        return pool


def _close_unless_forked(job: Job, pid: int) -> None:
    if pid == os.getpid():  # A child shares its sockets with the parent, which still uses them.
        job.close()
