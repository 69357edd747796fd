"""Tensors that need no transfer: views of a file's page cache, or of a daemon's memory."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import torch

from streamer.devices import memory
from streamer.devices.tensors import Placed, carve
from streamer.errors import OptionError, StreamerWarning
from streamer.formats.index import Index
from streamer.planning.selection import Target
from streamer.resident.source import ResidentSource
from streamer.runtime.collector import collector_paused
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.sources.local import FileSource

from .delivery import Deliver, Transformer, groups_of
from .options import Options

Mapped = list[tuple[torch.Tensor, list[Placed]]]


def map_what_fits(
    index: Index, targets: Sequence[Target], options: Options
) -> tuple[Mapped, Sequence[Target]]:
    """Map the targets that can be used where they lie, and return the rest to be transferred."""
    if not options.mmap and not isinstance(index.files[0], ResidentSource):
        return [], targets
    if remote := next((file for file in index.files if file.remote), None):
        raise OptionError(f"mmap=True needs local files, and {remote.name} is not; leave it out")
    mappings: dict[Source, torch.Tensor | None] = {}
    placed: defaultdict[Source, list[Placed]] = defaultdict(list)
    rest = []
    with collector_paused():
        for target in targets:
            (name, dtype, shape, source, offset, nbytes, view), wanted, device, into = target
            if into is None and wanted is dtype and not offset % dtype.itemsize:
                if source not in mappings:
                    mappings[source] = _map(source)
                if (block := mappings[source]) is not None and str(block.device) == device.name:
                    placed[source].append((name, dtype, shape, offset, nbytes, view))
                    continue
            rest.append(target)
    return [
        (block, sorted(placed[source], key=itemgetter(3, 4)))
        for source, block in mappings.items()
        if block is not None and placed[source]
    ], rest


def deliver_mapped(
    job: Job, mapped: Mapped, transformer: Transformer | None, deliver: Deliver
) -> None:
    job.meter.path = "mmap"
    while mapped:
        block, placed = mapped.pop(0)
        nbytes = sum(nbytes for _, nbytes in {row[3:5] for row in placed})
        job.meter.total_bytes += nbytes
        job.meter.total_tensors += len(placed)
        with collector_paused():
            batch = carve(block, placed)
        if transformer and block.is_cuda:  # A daemon's GPU memory is mapped read-only.
            transformer = replace(transformer, shared={name for name, _ in batch})
        # A little at a time under a transform, which takes time and whose results take memory.
        for part in groups_of(batch) if transformer else [batch]:
            job.raise_if_cancelled()
            consumed = threading.Event()
            deliver(transformer.apply(part) if transformer else part, consumed.set)
            with job.on_cancel(consumed.set):
                consumed.wait()
        job.meter.completed.add(nbytes)
        job.meter.tensors.add(len(placed))


def _map(source: Source) -> torch.Tensor | None:
    if isinstance(source, ResidentSource):
        return source.mapping()
    if not isinstance(source, FileSource):  # Its bytes must be decoded.
        return None
    try:
        return torch.from_numpy(memory.map_private(source.fd, source.size))
    except OSError as error:
        warnings.warn(
            f"{source.name} cannot be mapped ({error.strerror}), so it is read instead",
            StreamerWarning,
            stacklevel=1,
        )
        return None
