"""Pure: the format's dtypes and its limit, and writing a header."""

import json
import math
from collections.abc import Mapping, Sequence

from streamer.dtypes import DType
from streamer.errors import quote

MAX_HEADER_BYTES = 100_000_000

TORCH_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
_CODES = {name: code for code, name in TORCH_NAMES.items()}

Description = tuple[str, DType, tuple[int, ...]]
"""A tensor's name, dtype and shape, as torch sees it."""


def refusal(name: str, dtype: DType, shape: tuple[int, ...]) -> str | None:
    """Why the format cannot hold a tensor, or `None` if it can."""
    if dtype.name not in _CODES:
        return (
            f"cannot save {quote(name)}: safetensors has no {dtype.name}; cast it, or save as .pt"
        )
    if name == "__metadata__":
        return "safetensors keeps the name '__metadata__' for itself; rename the tensor"
    if _CODES[dtype.name] == "F4" and not shape:
        return f"cannot save {quote(name)}: a packed float4 needs a dimension"
    return None


def encode(
    tensors: Sequence[Description], metadata: Mapping[str, str], *, ensure_ascii: bool = False
) -> tuple[bytes, list[int]]:
    """The JSON for tensors that have no `refusal`, and where each starts in the data after it."""
    # transformers 4 refuses a file that has metadata, as all of ours do, but no "format".
    header: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    starts, end = [0] * len(tensors), 0
    # Widest first, which aligns every tensor to its dtype in a format that allows no gaps.
    for number in sorted(range(len(tensors)), key=lambda n: -tensors[n][1].itemsize):
        name, dtype, shape = tensors[number]
        starts[number], end = end, end + math.prod(shape) * dtype.itemsize
        if (code := _CODES[dtype.name]) == "F4":  # torch packs two values into each element.
            shape = (*shape[:-1], shape[-1] * 2)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (starts[number], end)}
    return json.dumps(header, separators=(",", ":"), ensure_ascii=ensure_ascii).encode(), starts


def framed(text: bytes, length: int) -> memoryview:
    """The start of a file: `length`, then the JSON padded to that length."""
    return memoryview(length.to_bytes(8, "little") + text.ljust(length))
