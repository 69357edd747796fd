"""Plain Python values from a pickle's records, for a module's extra state."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from streamer.dtypes import DType
from streamer.errors import FormatError, quote
from streamer.formats.parsing import MAX_NESTING, past_limit
from streamer.sources.base import Source

from .objects import ORDERED_DICT, SET, Global, Node, Storage, Tensor
from .vocabulary import QUANTIZATION_NAMES

_LAYOUTS = r"torch\.(strided|jagged|sparse_(coo|[cb]s[rc]))"
_DICTS: dict[str, Any] = {"": dict, ORDERED_DICT: OrderedDict, "collections.Counter": Counter}


def plain_value(source: Source, root: object, name: str, budget: int, make: Any) -> Any:
    """Build `root`, which lies at `name` in the file, in at most `budget` steps.

    `make(kind, *arguments)` builds what needs torch: a "tensor" or a "constant" (such as a dtype)
    from its name, and a "Size" or a "device" from its arguments.
    """
    spent = 0

    def build(value: object, path: str, depth: int) -> Any:
        nonlocal spent
        # A pickle can refer to one container many times over, or to itself.
        spent += 8 + (len(value) if isinstance(value, str | bytes) else 0)
        if spent > budget:
            raise past_limit(source, f"the size of {quote(name)}", budget)
        if depth > MAX_NESTING:
            raise past_limit(source, f"the nesting depth of {quote(name)}", MAX_NESTING)
        if isinstance(value, Tensor | Storage):
            return make("tensor", path)
        if isinstance(value, DType):
            return make("constant", value.name)
        if isinstance(value, Global) and value.name in QUANTIZATION_NAMES:
            return make("constant", value.name.removeprefix("torch."))
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        items = [
            (build(key, "", depth + 1), build(child, f"{path}.{_label(key, place)}", depth + 1))
            for place, (key, child) in enumerate(children(value))
        ]
        if isinstance(value, list | tuple):
            return type(value)(child for _, child in items)
        if isinstance(value, Node) and value.kind in _DICTS:
            return _DICTS[value.kind](dict(items))
        if isinstance(value, Node):
            return _called(value.kind, build(value.arguments, "", depth + 1), make)
        raise TypeError

    try:
        return build(root, name, 0)
    except (TypeError, ValueError, KeyError, RuntimeError, OverflowError):
        raise FormatError(
            f"{source.name}: {quote(name)} holds an object that is never built, or a tensor that "
            "is not loaded; save it as plain values and tensors, or leave it out"
        ) from None


def children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Node):
        return zip(value.pairs[::2], value.pairs[1::2], strict=True)
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _label(key: object, place: int) -> str:
    """A key's part of a dotted name."""
    return f"?{place}" if (text := key_text(key)) is None else text


def key_text(key: object, *, outer: bool = True) -> str | None:
    if type(key) is str:
        return key
    if key is None or type(key) is float or (isinstance(key, int) and key.bit_length() <= 64):
        return str(key)
    if type(key) is tuple and outer and len(key) <= 8:
        parts = [text for part in key if (text := key_text(part, outer=False)) is not None]
        return ".".join(parts) if len(parts) == len(key) else None
    return None


def _called(kind: str, arguments: tuple[Any, ...], make: Callable[..., object]) -> object:
    match kind, arguments:
        case "_codecs.encode", (str(text), "latin1"):
            return text.encode("latin1")
        case "builtins.bytes", ():
            return b""
        case "builtins.bytearray", () | (bytes(),):
            return bytearray(*arguments)
        case "builtins.complex", _:
            return complex(*arguments)
        case "builtins.frozenset", _:
            return frozenset(*arguments)
        case "torch.Size" | "torch.device", _:
            return make(kind.removeprefix("torch."), *arguments)
        case "torch.serialization._get_layout", (str(name),) if re.fullmatch(_LAYOUTS, name):
            return make("constant", name.removeprefix("torch."))
        case _ if kind == SET:
            return set(*arguments)
    raise TypeError
