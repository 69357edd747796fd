"""What the globals in torch's pickles stand for: an allow-list of plain data, and never code."""

from dataclasses import dataclass, field
from typing import Any

from streamer.dtypes import CASTABLE, DTYPES, UINT8, DType, dtype_named
from streamer.formats.decoded import Fixup
from streamer.formats.parsing import MAX_RANK, MAX_TENSORS, is_shape, past_limit
from streamer.regions import View
from streamer.runtime.job import Job
from streamer.sources.base import Source

STORAGE_CLASSES = {
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
# Listed only so that a quantized tensor gets as far as being refused by name.
_QUANTIZED = [("uint8", f"Q{name}Storage") for name in ("Int8", "UInt8", "UInt4x2", "UInt2x4")]
_STORAGE_DTYPES = {"torch.storage.UntypedStorage": UINT8} | {
    f"{module}.{name}": DTYPES[dtype]
    for module in ("torch", "torch.cuda")
    for dtype, name in (*STORAGE_CLASSES.items(), *_QUANTIZED, ("int32", "QInt32Storage"))
}
_REBUILD = "torch._utils._rebuild_"
_FROM_TYPE = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_TENSOR_VERSIONS = {f"{_REBUILD}tensor": 1, f"{_REBUILD}tensor_v2": 2, f"{_REBUILD}tensor_v3": 3}
_PARAMETERS = (f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state")
_ORDERED_DICT = "collections.OrderedDict"
_BUILTINS = ("set", "frozenset", "bytearray", "bytes", "complex", "dict", "list")
_ALLOWED = {*_STORAGE_DTYPES, *_FROM_TYPE, *_TENSOR_VERSIONS, *_PARAMETERS, _ORDERED_DICT} | {
    *("torch.Tensor", "torch.nn.parameter.Parameter", "torch.Size", "torch.device"),
    *("collections.Counter", "collections.defaultdict", "_codecs.encode"),
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in _BUILTINS),
}
_PLAIN = Fixup()
_MAX_STEPS = 4_000_000
_MAX_STEPS_PER_TENSOR = 64  # torch spends about 30.


class PickleError(ValueError):
    """The pickle is not valid."""


class Node:
    """A dict, a set, or an object that is not built."""

    __slots__ = ("kind", "pairs")

    def __init__(self, kind: str = "") -> None:
        self.kind = kind
        self.pairs: list[Any] = []
        """Keys and values in turn."""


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
    nbytes: int
    """The bytes of its storage's whole elements, or 0 if the tensor is empty."""
    view: View | None
    fixup: Fixup


@dataclass
class Vocabulary:
    """Gives a pickle's globals, calls and persistent ids their meaning."""

    job: Job
    source: Source
    foreign: dict[str, None] = field(default_factory=dict)
    """The globals that are not on the list, in order."""
    storages: dict[str, Storage] = field(default_factory=dict)
    tensors: int = 0
    _steps: int = 0

    def count_steps(self, steps: int) -> None:
        self.job.raise_if_cancelled()
        self._steps += steps
        if self._steps > (limit := _MAX_STEPS + _MAX_STEPS_PER_TENSOR * self.tensors):
            raise past_limit(self.source, "its pickle's opcode count", limit)

    def find(self, name: str) -> object:
        if name.startswith("torch.") and (dtype := dtype_named(name)):
            return dtype
        if name not in _ALLOWED:
            self.foreign[name] = None
            self.count_steps(len(name))
        return Global(name)

    def persistent(self, identity: object) -> object:
        match identity:
            case ("storage", Global(kind), str(key), _, int(count), *rest):
                if kind not in _STORAGE_DTYPES or not 0 <= count < 1 << 59:
                    raise PickleError("a storage has no valid type or size")
                dtype = _STORAGE_DTYPES[kind]
                storage = Storage(key, dtype, count * dtype.itemsize, _window(rest, count))
                if self.storages.setdefault(key, storage).nbytes != storage.nbytes:
                    raise PickleError("a storage has two sizes")
                return storage
            case ("module", Global() as kind, *_):  # Legacy files attach a class's source code.
                return kind
        raise PickleError("a persistent id is not a storage")

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        if type(function) is not Global:
            return Node("an object")
        name = function.name
        if name == _ORDERED_DICT:
            return self._ordered_dict(arguments)
        if name in _FROM_TYPE:
            match arguments:
                case (Global(name), _, tuple(arguments), _):
                    pass
                case _:
                    raise PickleError("a tensor with attributes is malformed")
        if version := _TENSOR_VERSIONS.get(name):
            self.tensors += 1
            if self.tensors > MAX_TENSORS:
                raise past_limit(self.source, "its tensor count", MAX_TENSORS)
            return _tensor(version, arguments)
        if name in _PARAMETERS and arguments and type(arguments[0]) in (Tensor, Node):
            return arguments[0]
        return Node(name)

    def _ordered_dict(self, arguments: tuple[Any, ...]) -> Node:
        node = Node()
        if arguments and type(arguments[0]) is list:  # As Python 2 wrote it.
            self.count_steps(len(arguments[0]))
            for pair in arguments[0]:
                if type(pair) not in (list, tuple) or len(pair) != 2:
                    raise PickleError("an OrderedDict is malformed")
                node.pairs += pair
        return node


def _window(rest: list[Any], count: int) -> tuple[int, int] | None:
    match rest:
        case [] | [None]:
            return None
        case [(_, int(offset), int(size))] if offset >= 0 and 0 <= size <= count - offset:
            return offset, size
    raise PickleError("a view of a storage lies outside it")


def _tensor(version: int, arguments: tuple[Any, ...]) -> Tensor:
    fixed = (4, 6, 7)[version - 1]
    if not fixed <= len(arguments) <= fixed + 1 or type(arguments[0]) is not Storage:
        raise PickleError("a tensor has no storage, or the wrong number of fields")
    storage, offset, shape, stride = arguments[:4]
    dtype = arguments[6] if version == 3 else storage.dtype
    if not isinstance(dtype, DType):
        found = dtype.name if type(dtype) is Global else type(dtype).__name__
        raise PickleError(f"a tensor has the dtype {found[:100]!r}, which this torch lacks")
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
        return Tensor(storage, dtype, tuple(shape), 0, None, _PLAIN)
    whole = storage.nbytes // dtype.itemsize
    base, count = storage.window or (0, whole)
    if last >= count or base + last >= whole:
        raise PickleError(f"a tensor reaches element {last} of a storage that has {count}")
    view = None if contiguous and dense == whole else View(base + offset, stride)
    fixup = _fixup(arguments[fixed], dtype) if len(arguments) > fixed else _PLAIN
    return Tensor(storage, dtype, tuple(shape), whole * dtype.itemsize, view, fixup)


def _fixup(metadata: object, dtype: DType) -> Fixup:
    """torch conjugates and negates lazily, by a bit that it saves beside the unchanged bytes."""
    if metadata is None:
        return _PLAIN
    if type(metadata) is not Node or len(metadata.pairs) > 4:
        raise PickleError("a tensor's metadata is malformed")
    pairs = list(zip(metadata.pairs[::2], metadata.pairs[1::2], strict=True))
    if any(key not in ("conj", "neg") or value not in (True, False) for key, value in pairs):
        raise PickleError("a tensor has metadata other than the conj and neg bits")
    bits = {key for key, value in pairs if value}
    if bits and not dtype.is_complex and ("conj" in bits or dtype not in CASTABLE):
        raise PickleError(f"a tensor of {dtype} has a conj or neg bit")
    return Fixup(conjugate="conj" in bits, negate="neg" in bits)
