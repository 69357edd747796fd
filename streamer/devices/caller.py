"""Doing work on a worker thread as if on the caller's own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from . import Device, cuda

Transform = Callable[[str, torch.Tensor], torch.Tensor]


class Caller:
    """Make it on the caller's thread. torch keeps its grad mode, GPU and streams per thread.

    Whatever makes or writes the caller's tensors outside the copy stream must run `adopted`. On
    another stream it would overtake the caller's queued kernels, and memory that it allocated
    could be recycled while they still read it.
    """

    def __init__(self, device: Device) -> None:
        self._grad = torch.is_grad_enabled()
        self._streams = cuda.current_streams(device)

    def adopted(self) -> AbstractContextManager[object]:
        # On the host this is entered for each tensor, so it is kept short there.
        return self._on_streams() if self._streams else torch.set_grad_enabled(self._grad)

    @contextmanager
    def _on_streams(self) -> Iterator[None]:
        with torch.set_grad_enabled(self._grad), ExitStack() as streams:
            for stream in self._streams:
                streams.enter_context(cuda.using(stream))
            yield
