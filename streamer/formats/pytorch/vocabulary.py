"""What the globals in torch's pickles stand for: an allow-list of plain data, and never code.

It covers the list in torch's `_weights_only_unpickler`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from streamer.dtypes import DTYPES, UINT8, DType, dtype_named
from streamer.errors import FormatError, quote
from streamer.formats.parsing import MAX_TENSORS, is_shape, past_limit
from streamer.regions import row_major
from streamer.runtime.job import Job
from streamer.sources.base import Source

from .objects import (
    NO_STORAGE,
    ORDERED_DICT,
    Global,
    Node,
    Storage,
    Tensor,
    sizes,
    strided,
    unreadable,
    whole_storage,
    with_bits,
)
from .objects import PickleError as PickleError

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
_QUANTIZED = {
    "QInt8": "int8",
    "QInt32": "int32",
    **dict.fromkeys(("QUInt8", "QUInt4x2", "QUInt2x4"), "uint8"),
}
_STORAGE_DTYPES = {"torch.storage.UntypedStorage": UINT8} | {
    f"{module}.{name}": DTYPES[dtype]
    for module in ("torch", "torch.cuda")
    for dtype, name in (
        *STORAGE_CLASSES.items(),
        *((dtype, f"{name}Storage") for name, dtype in _QUANTIZED.items()),
    )
}
# Old releases of torch pickled a tensor as a call of its class, followed by a state.
_TENSOR_CLASSES = dict.fromkeys(("torch.Tensor", "torch.nn.parameter.Parameter"), "float32") | {
    f"{module}.{name.replace('Storage', 'Tensor')}": dtype
    for module in ("torch", "torch.cuda", "torch.sparse", "torch.cuda.sparse")
    for dtype, name in STORAGE_CLASSES.items()
}
_REBUILD = "torch._utils._rebuild_"
_FROM_TYPE = (
    *("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type"),
    "torch.tensor._rebuild_from_type",
)
_TENSOR_FIELDS = {f"{_REBUILD}tensor": 4, f"{_REBUILD}tensor_v2": 6, f"{_REBUILD}tensor_v3": 7}
_PARAMETERS = (f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state")
_FROM_CPU = f"{_REBUILD}device_tensor_from_cpu_tensor"  # As XLA saves its tensors.
_WRAPPER = f"{_REBUILD}wrapper_subclass"
_DICTS = (ORDERED_DICT, "collections.Counter")
_NEW_STORAGES = ("torch.storage.TypedStorage", "torch.storage.UntypedStorage")
_SAVE_PLAIN = "load it with torch, and save plain tensors"
# What a tensor is and what to do, by a part of the name of its class or its rebuild function.
_UNREADABLE = {
    "sparse": ("a sparse one", "save its to_dense()"),
    "qtensor": ("a quantized one", "save its dequantize()"),
    "nested": ("a nested one", "save the tensors that its unbind() gives"),
    "_meta_": ("one on the meta device", "save the model once it has its weights"),
    "torch.distributed.": (
        "one rank's shard of a DTensor or a ShardedTensor",
        "gather the whole tensors, as get_model_state_dict does with full_state_dict=True, and "
        "save those",
    ),
    "torchao.": (
        "one that torchao quantised",
        "use torch.load with torchao imported, or quantise the original weights with transform=",
    ),
}
_SCHEMES = ("tensor_affine", "tensor_symmetric", "channel_affine", "channel_symmetric")
QUANTIZATION_NAMES = {
    *(f"torch.{name.lower()}" for name in _QUANTIZED),
    *(f"torch.per_{scheme}" for scheme in (*_SCHEMES, "channel_affine_float_qparams")),
}
_ALLOWED = {
    *(*_STORAGE_DTYPES, *_NEW_STORAGES, *_TENSOR_CLASSES, *_FROM_TYPE, *_TENSOR_FIELDS),
    *(*_PARAMETERS, *_DICTS, _FROM_CPU, _WRAPPER, "collections.defaultdict", "_codecs.encode"),
    *(f"{_REBUILD}{kind}" for kind in ("sparse_tensor", "qtensor", "nested_tensor")),
    *(f"{_REBUILD}{kind}" for kind in ("meta_tensor_no_storage", "device_tensor_from_numpy")),
    *("torch.Size", "torch.device", "torch.serialization._get_layout"),
    *QUANTIZATION_NAMES,
    *(f"builtins.{name}" for name in ("set", "frozenset", "bytearray", "bytes", "complex")),
    *("builtins.dict", "builtins.list"),
}
_MAX_STEPS = 4_000_000
_STEP_BYTES = 64  # What an opcode adds to the stack, the memo and the objects, on average.


@dataclass
class Vocabulary:
    """Gives a pickle's globals, calls and persistent ids their meaning."""

    job: Job
    source: Source
    foreign: dict[str, None] = field(default_factory=dict)
    """The globals that are not on the list, in order."""
    storages: dict[str, Storage] = field(default_factory=dict)
    plain_values: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """For `Index.plain_values`. `flatten` fills it."""
    tensors: int = 0
    steps_per_tensor: int = 64  # torch spends about 30.
    _steps: int = 0

    def count_steps(self, steps: int) -> None:
        self.job.raise_if_cancelled()
        self._steps += steps
        if self._steps > (limit := _MAX_STEPS + self.steps_per_tensor * self.tensors):
            raise past_limit(self.source, "its pickle's opcode count", limit)
        self.job.claim_memory(self.source.name, steps * _STEP_BYTES)

    def counted(self, tensor: Tensor) -> Tensor:
        """Every new `Tensor` passes through here, so that `flatten` can tell if one has no name."""
        self.tensors += 1
        if self.tensors > MAX_TENSORS:
            raise past_limit(self.source, "its tensor count", MAX_TENSORS)
        return tensor

    def find(self, name: str) -> object:
        if name.startswith("torch.") and (dtype := dtype_named(name)):
            return dtype
        if (modern := name.replace("__builtin__.", "builtins.")) in _ALLOWED:
            return Global(modern)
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
            case ("TensorizerPickler", *_):
                raise FormatError(
                    f"{self.source.name} was saved through tensorizer's torch_compat, so it holds "
                    "only names and shapes, and a .tensors file holds the bytes; call torch.load "
                    "on it within tensorizer_loading(), and save the result with streamer.save"
                )
        raise PickleError("a persistent id is not a storage")

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        if type(function) is not Global:
            return Node("an object", (function, arguments))
        name = function.name
        if name in _DICTS:
            return self._dict(name, arguments) if arguments else Node(name)
        if count := _TENSOR_FIELDS.get(name):
            return self.counted(_rebuilt(count, arguments))
        if name in _PARAMETERS and arguments and type(arguments[0]) in (Tensor, Node):
            return arguments[0]
        if name in _FROM_TYPE:
            match arguments:
                case (Global(inner) as rebuild, _, tuple(given), _) if inner not in _FROM_TYPE:
                    result = self.call(rebuild, given)
                case _:
                    raise PickleError("a tensor with attributes is malformed")
            if type(result) is Tensor and result.problem:  # A wrapper's data is in its attributes.
                result.parts = (result.parts, arguments)
            return result
        tensor = _other_tensor(function, arguments)
        return Node(name, arguments) if tensor is None else self.counted(tensor)

    def build(self, target: object, state: object) -> None:
        """Give an object its state. A tensor's may replace its data, as `set_` does."""
        if type(target) is Node:
            target.state = state
        elif type(target) is Tensor and target.problem:
            target.parts = (target.parts, state)
        elif type(target) is Tensor and (new := _from_state(state)):
            parts = (target.parts, state)
            for each in fields(Tensor):
                setattr(target, each.name, getattr(new, each.name))
            target.parts = parts

    def _dict(self, kind: str, arguments: tuple[Any, ...]) -> Node:
        node, given = Node(kind), arguments[0]
        if type(given) is Node:
            self.count_steps(len(given.pairs))
            node.pairs += given.pairs
        elif kind == ORDERED_DICT and type(given) in (list, tuple):  # As Python 2 wrote it.
            self.count_steps(len(given))
            for pair in given:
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


def _rebuilt(count: int, arguments: tuple[Any, ...]) -> Tensor:
    """What `_rebuild_tensor` and its successors give. They take `count` fields, and metadata."""
    if not count <= len(arguments) <= count + 1 or type(arguments[0]) not in (Storage, Node):
        raise PickleError("a tensor has no storage, or the wrong number of fields")
    storage, offset, shape, stride = arguments[:4]
    if type(storage) is Node:
        return unreadable("one whose storage is a pickled object", _SAVE_PLAIN, arguments)
    dtype = arguments[6] if count == 7 else storage.dtype
    if type(dtype) is Global:
        return unreadable(f"one of the unknown dtype {quote(dtype.name)}", "cast it", arguments)
    if not isinstance(dtype, DType):
        raise PickleError(f"a tensor has a {type(dtype).__name__} for its dtype")
    tensor = strided(storage, dtype, offset, shape, stride)
    return with_bits(tensor, arguments[count]) if len(arguments) > count else tensor


def _other_tensor(function: Global, arguments: tuple[Any, ...]) -> Tensor | None:
    """The rarer ways to make a tensor. `None` if the call makes something else."""
    name = function.name
    is_class = name in _TENSOR_CLASSES and "sparse" not in name
    match arguments:
        case () | (None, *_) if is_class:
            return Tensor(NO_STORAGE, DTYPES[_TENSOR_CLASSES[name]], (0,))
        case (Storage() as storage,) if is_class:
            return whole_storage(storage)
        case (Tensor() as data, *_) if is_class:
            return replace(data, parts=(data,))
        case (Tensor() as data, dtype, *_) if name == _FROM_CPU and dtype is data.dtype:
            return replace(data, parts=(data,))
        case (Global(wrapper), *_) if name == _WRAPPER:
            name = wrapper
        case _ if name in _TENSOR_CLASSES or name in _NEW_STORAGES:
            pass
        case _ if not (name.startswith("torch.") and "._rebuild_" in name):
            return None
    known = (text for part, text in _UNREADABLE.items() if part in name)
    what, fix = next(known, ("one that only its own code can build", _SAVE_PLAIN))
    return unreadable(f"{what} ({quote(name)})", fix, function, arguments)


def _from_state(state: object) -> Tensor | None:
    """The data that a tensor's state gives it. `None` if it holds only flags or attributes."""
    match state:
        case (Tensor() as data,) | (Tensor() as data, _, _, _, _):
            return data
        case (Storage() as storage,):
            return whole_storage(storage)
        case (Storage() as storage, offset, shape) if is_shape(shape := sizes(shape)):
            return strided(storage, storage.dtype, offset, shape, row_major(shape))
        case (Storage() as storage, offset, shape, stride):
            return strided(storage, storage.dtype, offset, shape, stride)
        case None | Node() | (int(), _, _):
            return None
    return unreadable("one that an unknown kind of state fills", _SAVE_PLAIN)
