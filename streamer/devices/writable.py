"""Whether a tensor's own memory may be overwritten."""

import re
from bisect import bisect_right
from functools import cached_property
from pathlib import Path

import torch

from streamer.regions import extent

from . import vmm
from .tensors import is_plain

_ATTACHMENT = re.compile(rb"/(memfd:streamer-model|streamer-\w+\.weights)( \(deleted\))?$")


class Writable:
    """Answers for one load, from the mappings that the process has when first asked."""

    def alias(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The same memory, free of autograd and inference mode. `None` if it must not be written.

        A write to a read-only mapping kills the process or its CUDA context. A write to a daemon's
        host memory would copy every page, and keep the old model attached for good.
        """
        if tensor.is_meta or not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        if any(size > 1 and not stride for size, stride in axes):  # Expanded.
            return None
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        if tensor.numel():
            needed = offset + extent(tensor.shape, tensor.stride())
            if needed * tensor.itemsize > storage.nbytes():  # Its storage was freed.
                return None
            # What torch's allocators hand out is resizable, and always writable.
            if not storage.resizable() and self._is_borrowed(tensor):
                return None
        with torch.inference_mode(False):
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return alias.set_(storage, offset, tensor.shape, tensor.stride())

    def _is_borrowed(self, tensor: torch.Tensor) -> bool:
        address = tensor.data_ptr()
        if not tensor.is_cpu:
            return vmm.is_read_only(address)
        before = bisect_right(self._borrowed, address, key=lambda span: span.start)
        return before > 0 and address in self._borrowed[before - 1]

    @cached_property
    def _borrowed(self) -> list[range]:
        spans = []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, rest = line.split(maxsplit=2)
            if b"w" not in permissions or _ATTACHMENT.search(rest):
                start, stop = span.split(b"-")
                spans.append(range(int(start, 16), int(stop, 16)))
        return spans
