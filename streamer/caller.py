"""Running the caller's `transform` on a worker thread as if on the caller's own."""

from collections.abc import Callable, Container

import torch

from .devices import cuda

Transform = Callable[[str, torch.Tensor], torch.Tensor]


def as_caller(transform: Transform, card: str) -> Transform:
    """Call on the caller's thread. torch keeps its grad mode, card and stream per thread.

    On another stream, a result's memory could be recycled while the caller's kernels still read it.
    """
    grad, on_stream = torch.is_grad_enabled(), cuda.callers_stream(card)

    def adopted(name: str, tensor: torch.Tensor) -> torch.Tensor:
        with torch.set_grad_enabled(grad), on_stream():
            result = transform(name, tensor)
            if isinstance(result, torch.Tensor):
                cuda.settle(result)
        return result

    return adopted


def on_copies(transform: Transform, names: Container[str]) -> Transform:
    """A transform may work in place, so give it copies of the tensors that must not be written."""

    def guarded(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name in names:
            cuda.settle(tensor := tensor.clone())
        return transform(name, tensor)

    return guarded
