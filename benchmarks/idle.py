"""A source and a device that do nothing, to expose what the pipeline itself costs."""

import torch

from streamer.devices.accelerator import Accelerator
from streamer.dtypes import DTYPES
from streamer.formats.index import Index, TensorEntry
from streamer.loading import pipeline
from streamer.loading.options import parse_options
from streamer.runtime.bridge import run_blocking
from streamer.sources.base import Reader, Source

from .checkpoints import dense_shapes


class IdleSource(Source, Reader):
    name, size, version = "nothing", 1 << 60, None

    def reader(self, offset, nbytes):
        return self

    def fill(self, buffers):
        pass


class IdleDevice(Accelerator):
    """Its tensors all lie in one stretch of address space that is never touched."""

    name = "idle"

    def __init__(self):
        self._nowhere = torch.empty(1 << 30, dtype=torch.uint8)

    def available(self):
        return 1 << 60

    def used(self):
        return 0

    def allocate(self, nbytes):
        return self._nowhere[:nbytes]

    def copy(self, pairs):
        return self

    def query(self):
        return True

    def synchronize(self):
        pass


def run_idle(nbytes):
    """Load about `nbytes` of Dense's layers, and count them."""
    source, entries, offset = IdleSource(), [], 0
    for name, shape in dense_shapes(layers=1000).items():
        if offset < nbytes:
            size = 2 * torch.Size(shape).numel()
            entries.append(TensorEntry(name, DTYPES["bfloat16"], shape, source, offset, size))
            offset += size

    async def open_index(job):
        return Index(entries, [source], "idle")

    tensors = run_blocking(pipeline.collect(open_index, parse_options({"device": IdleDevice()})))
    return sum(tensor.nbytes for tensor in tensors.values())
