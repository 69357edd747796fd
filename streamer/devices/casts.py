"""Casts between floats in host memory. They give torch's bits, whether or not torch is there."""

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from streamer.dtypes import Cast, DType

Elements = npt.NDArray[Any]
"""An array of any strides, whose integers hold the bits of floats of the same size."""


def cast(destination: Elements, source: Elements, kinds: Cast) -> None:
    if not has_torch():
        return cast_with_numpy(destination, source, kinds)
    import torch

    stored, final = (getattr(torch, dtype.name) for dtype in kinds)
    torch.from_numpy(destination).view(final).copy_(torch.from_numpy(source).view(stored))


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
