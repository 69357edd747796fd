"""What the globals in torch's pickles stand for: an allow-list of records, none of them code."""

from dataclasses import dataclass
from typing import Any

from streamer.dtypes import CASTABLE, DTYPES, UINT8, DType, dtype_named
from streamer.formats.elements import Change
from streamer.formats.limits import (
    MAX_RANK,
    MAX_TENSORS,
    PICKLE_STEPS,
    PICKLE_STEPS_PER_TENSOR,
    is_shape,
    past_limit,
)
from streamer.regions import View
from streamer.runtime.job import Job
from streamer.sources.base import Source

from .unpickler import Node, PickleError

_STORAGE_DTYPES = {
    "torch.storage.UntypedStorage": UINT8,
    **{
        f"{module}.{name}Storage": DTYPES[dtype]
        for module in ("torch", "torch.cuda")
        for name, dtype in {
            "Float": "float32",
            "Double": "float64",
            "Half": "float16",
            "BFloat16": "bfloat16",
            "Long": "int64",
            "Int": "int32",
            "Short": "int16",
            "Char": "int8",
            "Byte": "uint8",
            "Bool": "bool",
            "ComplexFloat": "complex64",
            "ComplexDouble": "complex128",
            # Only so that a quantized tensor gets as far as being refused by name.
            "QInt8": "uint8",
            "QUInt8": "uint8",
            "QInt32": "int32",
            "QUInt4x2": "uint8",
            "QUInt2x4": "uint8",
        }.items()
    },
}
_REBUILD = "torch._utils._rebuild_"
_FROM_TYPE = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_TENSOR_VERSIONS = {f"{_REBUILD}tensor": 1, f"{_REBUILD}tensor_v2": 2, f"{_REBUILD}tensor_v3": 3}
_PARAMETERS = (f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state")
_ORDERED_DICT = "collections.OrderedDict"
_ALLOWED = {
    *_STORAGE_DTYPES,
    *_FROM_TYPE,
    *_TENSOR_VERSIONS,
    *_PARAMETERS,
    _ORDERED_DICT,
    *("torch.Tensor", "torch.nn.parameter.Parameter", "torch.Size", "torch.device"),
    *("collections.Counter", "collections.defaultdict", "_codecs.encode"),
    *(
        f"{module}.{name}"
        for module in ("builtins", "__builtin__")
        for name in ("set", "frozenset", "bytearray", "bytes", "complex", "dict", "list")
    ),
}
_PLAIN = Change()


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
    """How much of the storage it holds on to: all its whole elements, or none if it is empty."""
    view: View | None
    change: Change


class TorchVocabulary:
    def __init__(self, job: Job, source: Source) -> None:
        self.foreign: dict[str, None] = {}
        """The globals that are not on the list, in order."""
        self.storages: dict[str, Storage] = {}
        self.tensors = 0
        self._job = job
        self._source = source
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._job.raise_if_cancelled()
        self._steps += steps
        if self._steps > (limit := PICKLE_STEPS + PICKLE_STEPS_PER_TENSOR * self.tensors):
            raise past_limit(self._source, "its pickle's opcode count", None, limit)

    def find(self, name: str) -> object:
        if name.startswith("torch.") and (dtype := dtype_named(name)):
            return dtype
        if name not in _ALLOWED:
            self.foreign[name] = None
            self.spend(len(name))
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
                raise past_limit(self._source, "its tensor count", None, MAX_TENSORS)
            return _tensor(version, arguments)
        if name in _PARAMETERS and arguments and type(arguments[0]) in (Tensor, Node):
            return arguments[0]
        return Node(name)

    def _ordered_dict(self, arguments: tuple[Any, ...]) -> Node:
        node = Node()
        if arguments and type(arguments[0]) is list:  # As Python 2 wrote it.
            self.spend(len(arguments[0]))
            for pair in arguments[0]:
                if type(pair) not in (list, tuple) or len(pair) != 2:
                    raise PickleError("an OrderedDict is malformed")
                node.pairs += pair
        return node


def is_other_tensor(node: Node) -> bool:
    """Whether it is a sparse, quantized, nested, meta or wrapper tensor."""
    return node.kind.startswith("torch.") and "._rebuild_" in node.kind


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
    change = _change(arguments[fixed], dtype) if len(arguments) > fixed else _PLAIN
    return Tensor(storage, dtype, tuple(shape), whole * dtype.itemsize, view, change)


def _change(metadata: object, dtype: DType) -> Change:
    """torch conjugates and negates lazily, by a bit that it saves beside the unchanged bytes."""
    if metadata is None:
        return _PLAIN
    if type(metadata) is not Node or len(metadata.pairs) > 4:
        raise PickleError("a tensor's metadata is malformed")
    bits = set()
    for key, value in zip(metadata.pairs[::2], metadata.pairs[1::2], strict=True):
        if key not in ("conj", "neg") or value not in (True, False):
            raise PickleError("a tensor has metadata other than the conj and neg bits")
        if value:
            bits.add(key)
    if bits and not dtype.is_complex and ("conj" in bits or dtype not in CASTABLE):
        raise PickleError(f"a tensor of {dtype} has a conj or neg bit")
    return Change(conjugate="conj" in bits, negate="neg" in bits)
