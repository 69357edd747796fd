"""Casts between floats in host memory. They give torch's bits, whether or not torch is there."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

from streamer.dtypes import Cast, DType

Elements = npt.NDArray[Any]
"""An array of any strides, whose integers hold the bits of floats of the same size."""
_STEP = 1 << 18  # Elements at a time, so that they are still in the CPU's cache as float32.


def cast(destination: Elements, source: Elements, kinds: Cast) -> None:
    if not has_torch():
        return cast_with_numpy(destination, source, kinds)
    import torch

    stored, final = (getattr(torch, dtype.name) for dtype in kinds)
    into, values = torch.from_numpy(destination).view(final), torch.from_numpy(source).view(stored)
    if values.ndim == 1 and len(values) >= _STEP and _may_widen(stored, final):
        wide = torch.empty(_STEP, dtype=torch.float32, device="cpu")
        for part, piece in zip(torch.split(into, _STEP), torch.split(values, _STEP), strict=True):
            part.copy_(wide[: len(piece)].copy_(piece))
    else:
        into.copy_(values)


@cache
def _may_widen(stored: Any, final: Any) -> bool:
    """Between 16-bit floats, torch is twice as fast by way of float32. Its NaNs may then differ."""
    import torch

    if stored.itemsize != 2 or final.itemsize != 2:
        return False
    every = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(stored)
    direct, widened = (it.to(final).view(torch.int16) for it in (every, every.float()))
    return torch.equal(direct, widened)


@contextmanager
def on_one_core() -> Iterator[None]:
    """Keep this thread's casts to itself, or each reader would start a thread for every core.

    OpenMP's setting belongs to the thread, while `torch.set_num_threads` would change the process.
    """
    set_threads = _openmp_setter() if has_torch() else None
    if set_threads is None:
        yield
        return
    before = sys.modules["torch"].get_num_threads()  # This also does torch's set-up of the thread.
    set_threads(1)
    try:
        yield
    finally:
        set_threads(before)


@cache
def _openmp_setter() -> Any:
    library = ctypes.PyDLL(sys.modules["torch._C"].__file__)
    return getattr(library, "omp_set_num_threads", None)


def has_torch() -> bool:
    """Whether this process makes tensors. It then casts with torch, which is many times faster."""
    return f"{__package__}.tensors" in sys.modules


def cast_with_numpy(destination: Elements, source: Elements, kinds: Cast) -> None:
    """A NaN stays a NaN, though its other bits may differ from torch's."""
    stored, final = kinds
    values = source.view(_numpy_type(stored))
    with np.errstate(all="ignore"):
        # torch goes by way of float32, so it rounds a float64 twice. Do the same.
        values = values.astype(np.float32, copy=False)
        np.copyto(destination.view(_numpy_type(final)), values, casting="unsafe")


def _numpy_type(dtype: DType) -> "np.dtype[Any]":
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16 if dtype.name == "bfloat16" else dtype.name)
