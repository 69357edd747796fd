"""The inert records that stand for a pickle's objects, and the checks on a tensor's layout."""

from dataclasses import dataclass
from typing import Any

from streamer.dtypes import CASTABLE, UINT8, DType
from streamer.formats.decoded import Fixup
from streamer.formats.parsing import MAX_RANK, is_shape
from streamer.regions import View

ORDERED_DICT, SET = "collections.OrderedDict", "builtins.set"
_PLAIN = Fixup()


class PickleError(ValueError):
    """The pickle is not valid."""


class Node:
    """A dict, whose `kind` is empty, or a call that is not made."""

    __slots__ = ("arguments", "kind", "pairs", "state")

    def __init__(self, kind: str = "", arguments: tuple[Any, ...] = ()) -> None:
        self.kind, self.arguments = kind, arguments
        self.pairs: list[Any] = []
        """Keys and values in turn."""
        self.state: object = None
        """Its attributes."""


@dataclass(slots=True)
class Global:
    name: str


@dataclass(slots=True)
class Storage:
    key: str
    dtype: DType
    nbytes: int
    window: tuple[int, int] | None
    """The oldest files have storages that are a part of another: an element offset and count."""


@dataclass(slots=True)
class Tensor:
    storage: Storage
    dtype: DType
    shape: tuple[int, ...]
    nbytes: int = 0
    """The bytes of its storage's whole elements, or 0 if the tensor is empty."""
    view: View | None = None
    fixup: Fixup = _PLAIN
    problem: str = ""
    """If it cannot be read, what it is and what to do. It follows the tensor's name."""
    parts: tuple[object, ...] = ()
    """What it was made from, which is therefore not left out."""


NO_STORAGE = Storage("", UINT8, 0, None)


def unreadable(what: str, fix: str, *parts: object) -> Tensor:
    problem = f"is not a dense tensor with data, but {what}; {fix}"
    return Tensor(NO_STORAGE, UINT8, (0,), problem=problem, parts=parts)


def whole_storage(storage: Storage) -> Tensor:
    count = storage.window[1] if storage.window else storage.nbytes // storage.dtype.itemsize
    return strided(storage, storage.dtype, 0, (count,), (1,))


def strided(storage: Storage, dtype: DType, offset: object, shape: Any, stride: Any) -> Tensor:
    """A view that is known to lie within its storage."""
    if type(shape) is not tuple or type(stride) is not tuple:
        shape, stride = sizes(shape), sizes(stride)
    if not (is_shape(shape) and type(stride) is tuple and len(stride) == len(shape)):
        raise PickleError(f"a tensor's shape is invalid or has over {MAX_RANK} dimensions")
    if type(offset) is not int or not 0 <= offset < 1 << 59:
        raise PickleError("a tensor's offset is invalid")
    last, dense, contiguous = offset, 1, True
    for size, step in zip(reversed(shape), reversed(stride), strict=True):
        if type(step) is not int or not 0 <= step < 1 << 59:
            raise PickleError("a tensor's strides are invalid")
        last += (size - 1) * step
        contiguous &= step == dense or size == 1
        dense *= size
    if not dense:
        return Tensor(storage, dtype, shape)
    whole = storage.nbytes // dtype.itemsize
    base, count = storage.window or (0, whole)
    if last >= count or base + last >= whole:
        raise PickleError(f"a tensor reaches element {last} of a storage that has {count}")
    view = None if contiguous and dense == whole else View(base + offset, stride)
    return Tensor(storage, dtype, shape, whole * dtype.itemsize, view)


def sizes(value: object) -> Any:
    """A tuple for a list or a `torch.Size`, which torch takes in place of one."""
    if type(value) is Node and value.kind == "torch.Size" and value.arguments:
        value = value.arguments[0]
    return tuple(value[: MAX_RANK + 1]) if type(value) is list else value


def with_bits(tensor: Tensor, metadata: object) -> Tensor:
    """torch conjugates and negates lazily, by a bit that it saves beside the unchanged bytes."""
    if metadata is None or not tensor.nbytes:
        return tensor
    if type(metadata) is not Node or len(metadata.pairs) > 4:
        raise PickleError("a tensor's metadata is malformed")
    pairs = list(zip(metadata.pairs[::2], metadata.pairs[1::2], strict=True))
    if any(key not in ("conj", "neg") or value not in (True, False) for key, value in pairs):
        raise PickleError("a tensor has metadata other than the conj and neg bits")
    bits, dtype = {key for key, value in pairs if value}, tensor.dtype
    if bits and not dtype.is_complex and ("conj" in bits or dtype not in CASTABLE):
        what = f"a lazily negated or conjugated view of {dtype.name}"
        return unreadable(what, "save its clone()", tensor.storage)
    tensor.fixup = Fixup(conjugate="conj" in bits, negate="neg" in bits)
    return tensor
