"""`streamer.open`: reading any tensors or slices of one version of a checkpoint."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Generator, Iterable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Self, Unpack

import torch

from streamer.devices import HOST, DeviceArgument, open_device
from streamer.devices.caller import Caller
from streamer.devices.copies import BATCH_BYTES
from streamer.devices.tensors import Batch, bytes_reached, is_plain, to_torch
from streamer.distributed.ranks import Ranks, joined
from streamer.dtypes import parse_cast
from streamer.errors import OptionError
from streamer.loading import pipeline
from streamer.loading.delivery import Consumer, Deliver
from streamer.loading.iteration import Named, iterate
from streamer.loading.options import LoadOptions, Options, parse_options
from streamer.planning.selection import select, sharded
from streamer.resolve.discover import matching_files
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
from .reads import Read, ReadBatch, number_of

_MOVES_AT_ONCE = 4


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
    except BaseException as error:
        checkpoint._close(error)
        raise
    return checkpoint


class Checkpoint:
    """An open checkpoint, from `streamer.open`. Close it, or use it in a `with`.

    A read that fails in transfer, or a stream that is left early, ends it. A bad name does not.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._job = Job(options.config)
        self._close_job = weakref.finalize(self, self._job.close)
        self._close_job.atexit = False
        self._pid = os.getpid()
        self._ended = False
        self._running: dict[asyncio.Task[object], threading.Event] = {}
        # Join now, so that the other ranks hear of a failure that comes before the first read.
        self._ranks = None if options.group is None else Ranks(self._job, options.group)

    @cached_property
    def info(self) -> Inspection:
        """Its tensors and metadata, as `streamer.inspect` gives them."""
        return describe(self._index, list(self._entries.values()), to_torch)

    def read(
        self,
        reads: Iterable[str | Read],
        *,
        device: "DeviceArgument | None" = None,
        dtype: torch.dtype | str | None = None,
    ) -> list[torch.Tensor]:
        """A tensor for each name or `Read`, in order. Ask for many at once, which is far faster.

        Example:
            >>> weight, bias = checkpoint.read(["fc.weight", "fc.bias"], dtype="bf16")
        """
        batch, options = self._prepare(reads, device, dtype)
        tensors: dict[int, torch.Tensor] = {}

        def keep(arrived: Batch, release: Release) -> None:
            tensors.update((number_of(name), tensor) for name, tensor in batch.finish(arrived))
            release()

        consumer = Consumer(keep, lambda *_: batch.targets, bool(batch.copied), slabs=False)
        try:
            run_blocking(self._load(options, consumer))
            return [tensors[number] for number in range(len(batch.targets))]
        finally:
            tensors.clear()  # So that a stored exception's traceback does not keep them alive.

    def stream(
        self,
        reads: Iterable[str | Read],
        *,
        device: "DeviceArgument | None" = None,
        dtype: torch.dtype | str | None = None,
    ) -> Generator[Named, None, None]:
        """Yield `(name, tensor)` for each read in no set order, reading a bounded way ahead.

        Example:
            >>> model.load_weights(checkpoint.stream(checkpoint.info.tensors))
        """
        batch, options = self._prepare(reads, device, dtype)

        async def start(deliver: Deliver) -> None:
            def pass_on(arrived: Batch, release: Release) -> None:
                deliver([(str(name), tensor) for name, tensor in batch.finish(arrived)], release)

            await self._load(options, Consumer(pass_on, lambda *_: batch.targets, streaming=True))

        return iterate(start)

    def move(
        self,
        tensor: torch.Tensor,
        device: str | int | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """`tensor.to(device, dtype)` through pinned memory, for a place that is known only late.

        Any thread may call it. It uses the CUDA streams of the thread that opened the checkpoint.

        Example:
            >>> on_gpu = checkpoint.move(checkpoint.read(["fc.weight"])[0], "cuda:1")
        """
        self._require_open()
        with self._options.caller.adopted():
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
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(error)

    async def _open(self, sources: Sequence[str], patterns: Sequence[str] | None) -> None:
        job, options = self._job, self._options
        progress = options.progress if options.via else None  # Only a daemon has any so far.
        async with job.running(), reporting(job, progress, done=False):
            if patterns is not None:
                sources = await job.run(matching_files, job, sources, patterns)
            self._index = await pipeline.open_index(job, sources, options)
            entries = select(sharded(self._index, options.spec, job.warn), options.spec)
            self._entries = {entry.name: entry for entry in entries}

    def _prepare(
        self,
        reads: Iterable[str | Read],
        device: "DeviceArgument | None",
        dtype: torch.dtype | str | None,
    ) -> tuple[ReadBatch, Options]:
        self._require_open()
        options = self._options
        # Open the device anew, since it adopts the stream that is current at this call.
        place = open_device(options.device.reopened() if device is None else device)
        spec = replace(options.spec, dtype=parse_cast(dtype) or options.spec.dtype, shard=None)
        options = replace(options, spec=spec, device=place, caller=Caller(place))
        return ReadBatch(self._entries, reads, options), options

    async def _load(self, options: Options, consumer: Consumer) -> None:
        job = self._job
        async with self._in_use(), job.running(), reporting(job, options.progress):
            ranks, self._ranks = self._ranks, None
            async with ranks or joined(job, options.group) as ranks:
                await pipeline.load_index(job, self._index, options, consumer, ranks)

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        """Let `close` find this read, and turn its cancellation by `close` into an error."""
        task = asyncio.current_task()
        assert task is not None
        self._running[task] = threading.Event()
        try:
            self._require_open()
            yield
        except asyncio.CancelledError:
            self._require_open()
            raise
        finally:
            self._ended |= self._job.stopped
            self._running.pop(task).set()

    def _require_open(self) -> None:
        if self._ended or self._pid != os.getpid():
            raise OptionError(
                "the checkpoint is closed, a read of it failed or was left early, or it was "
                "opened before a fork; open it again"
            )

    def _open_pool(self, device: torch.device) -> Pool:
        largest = max([1, *(entry.nbytes for entry in self._entries.values())])
        most = min(BATCH_BYTES, self._options.config.staging_bytes // _MOVES_AT_ONCE)
        buffer_bytes = power_of_two_below(min(2 * largest, most))
        pool = Pool(self._job, open_device(device), buffer_bytes, _MOVES_AT_ONCE)
        self._job.add_cleanup(pool.close)
        return pool

    def _close(self, error: BaseException | None) -> None:
        self._ended = True
        if self._pid != os.getpid():
            return
        ranks, self._ranks = self._ranks, None
        try:
            if ranks is not None:
                with suppress(Exception) if error else nullcontext():
                    run_blocking(self._leave(ranks, error))
        finally:
            self._job.stop()
            for ended in list(self._running.values()):
                ended.wait()
            self._close_job()

    async def _leave(self, ranks: Ranks, error: BaseException | None) -> None:
        async with self._job.running():
            await ranks.__aexit__(None, error, None)
