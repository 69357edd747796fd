"""Element types, by torch's names but without torch, and which of them a load may cast."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from .errors import OptionError, quote

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    """There is one instance for each type, so compare them with `is`."""

    name: str
    itemsize: int

    def __repr__(self) -> str:
        return f"torch.{self.name}"  # Model ids are made from this spelling.

    @property
    def is_complex(self) -> bool:
        return "complex" in self.name


Cast = tuple[DType, DType]
"""From the first to the second."""

# Quantised types are left out, since their bytes mean nothing without their scales.
_NAMES_BY_SIZE = {
    1: (
        *("bool", "bits8", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 9)),
        *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    ),
    2: ("int16", "uint16", "float16", "bfloat16", "bits16"),
    4: ("int32", "uint32", "float32", "complex32", "bcomplex32"),
    8: ("int64", "uint64", "float64", "complex64"),
    16: ("complex128",),
}
DTYPES = {name: DType(name, size) for size, names in _NAMES_BY_SIZE.items() for name in names}
UINT8 = DTYPES["uint8"]

# Narrower floats come with scales that a cast would leave behind.
_SPELLINGS = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}
CASTABLE = frozenset(DTYPES[name] for name in _SPELLINGS)


def dtype_named(name: str) -> DType | None:
    return DTYPES.get(name.removeprefix("torch."))


@cache
def from_torch(dtype: "torch.dtype") -> DType:
    name = str(dtype).removeprefix("torch.")
    return DTYPES.get(name) or DType(name, dtype.itemsize)


def parse_cast(value: "torch.dtype | str | None") -> DType | None:
    if value is None:
        return None
    spelling = str(value).removeprefix("torch.")
    for name, others in _SPELLINGS.items():
        if spelling == name or spelling.lower() in others:
            return DTYPES[name]
    raise OptionError(f"dtype must be float16, bfloat16, float32 or float64, not {quote(value)}")


def after_cast(stored: DType, cast: DType | None) -> DType:
    return cast if cast is not None and stored in CASTABLE else stored
