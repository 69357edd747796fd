"""Running a pickle's opcodes over inert data. Nothing in the file is imported or called.

Python's own unpickler is no use here even with `find_class` replaced: a few bytes can make it
allocate gigabytes, or hash nested tuples until the C stack overflows. This one hashes nothing
that the file builds.
"""

import struct
from collections.abc import Callable
from typing import Any

from .objects import SET, Node, PickleError
from .vocabulary import Vocabulary

_PAUSE_EVERY = 1 << 14
_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_F64 = struct.Struct(">d").unpack_from
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
# For the opcodes of strings, bytes and long integers: the width of their length, and a decoder.
_SIZED: dict[int, tuple[int, Callable[[bytes], object]]] = {
    code: (width, decode)
    for widths, decode in (
        ({0x8C: 1, 0x8D: 8}, lambda raw: raw.decode("utf-8", "surrogatepass")),
        ({0x55: 1, 0x54: 4}, lambda raw: raw.decode("utf-8", "surrogateescape")),  # Python 2's str.
        ({0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8}, lambda raw: raw),
        ({0x8A: 1, 0x8B: 4}, lambda raw: int.from_bytes(raw, "little", signed=True)),
    )
    for code, width in widths.items()
}


class UnfinishedError(PickleError):
    """The bytes end before the pickle does."""


def unpickle(data: bytes, position: int, vocabulary: Vocabulary) -> tuple[object, int]:
    """The pickle that starts at `position`, and the position after it."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, object] = {}
    try:
        while True:
            # The opcodes that torch writes for each tensor or piece are inline, commonest first.
            for _ in range(_PAUSE_EVERY):
                code = data[position]
                position += 1
                if code == 0x72:  # LONG_BINPUT
                    memo[_U32(data, position)[0]] = stack[-1]
                    position += 4
                elif code == 0x68:  # BINGET
                    stack.append(memo[data[position]])
                    position += 1
                elif code == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif code == 0x4B:  # BININT1
                    stack.append(data[position])
                    position += 1
                elif code == 0x4D:  # BININT2
                    stack.append(data[position] | data[position + 1] << 8)
                    position += 2
                elif code == 0x28:  # MARK
                    outer.append(stack)
                    stack = []
                elif code == 0x74:  # TUPLE
                    items, stack = stack, outer.pop()
                    stack.append(tuple(items))
                elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                    arguments = stack.pop()
                    stack[-1] = vocabulary.call(stack[-1], _typed(arguments, tuple))
                elif code == 0x58:  # BINUNICODE
                    start = position + 4
                    position = start + _U32(data, position)[0]
                    if position > len(data):
                        raise UnfinishedError("it ends inside a string")
                    stack.append(data[start:position].decode("utf-8", "surrogatepass"))
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 0x86:  # TUPLE2
                    stack.append((stack.pop(-2), stack.pop()))
                elif code == 0x51:  # BINPERSID
                    stack[-1] = vocabulary.persistent(stack[-1])
                elif code == 0x4A:  # BININT
                    stack.append(_I32(data, position)[0])
                    position += 4
                elif code == 0x71:  # BINPUT
                    memo[data[position]] = stack[-1]
                    position += 1
                elif code == 0x6A:  # LONG_BINGET
                    stack.append(memo[_U32(data, position)[0]])
                    position += 4
                elif code == 0x7D:  # EMPTY_DICT
                    stack.append(Node())
                elif code == 0x62:  # BUILD
                    vocabulary.build(stack[-2], stack.pop())
                elif code == 0x75:  # SETITEMS
                    items, stack = stack, outer.pop()
                    if len(items) % 2:
                        raise PickleError("a key has no value")
                    _typed(stack[-1], Node).pairs += items
                elif code in b"e1\x90\x91":  # POP_MARK only drops its items.
                    items, stack = stack, outer.pop()
                    if code == 0x65:  # APPENDS
                        _append(stack[-1], items)
                    elif code == 0x90:  # ADDITEMS
                        _append(_typed(stack[-1], Node).arguments[0], items)
                    elif code == 0x91:  # FROZENSET
                        stack.append(Node("builtins.frozenset", (items,)))
                elif code == 0x2E:  # STOP
                    if outer or len(stack) != 1:
                        raise PickleError(f"it stops early, at byte {position}")
                    return stack[0], position
                else:
                    position = _step(code, data, position, stack, vocabulary)
            vocabulary.count_steps(_PAUSE_EVERY)
    except (IndexError, KeyError, struct.error, UnicodeDecodeError):
        if position + 8 > len(data):
            raise UnfinishedError("it ends early") from None
        raise PickleError(f"it makes no sense at byte {position}") from None


def _step(code: int, data: bytes, position: int, stack: list[Any], vocabulary: Vocabulary) -> int:
    """Run one of the rarer opcodes, and return the position after it."""
    if code in _SIZED:
        width, decode = _SIZED[code]
        start = position + width
        position = start + int.from_bytes(data[position:start], "little")
        if position > len(data):
            raise UnfinishedError("it ends inside a value")
        stack.append(decode(data[start:position]))
        return position
    match bytes([code]):
        case b"\x80":  # PROTO
            return position + 1
        case b"\x95":  # FRAME
            return position + 8
        case b"G":
            stack.append(_F64(data, position)[0])
            return position + 8
        case b"c":  # GLOBAL
            module, position = _line(data, position)
            name, position = _line(data, position)
            stack.append(vocabulary.find(f"{module}.{name}"))
        case b"\x93":  # STACK_GLOBAL
            name, module = _typed(stack.pop(), str), _typed(stack.pop(), str)
            stack.append(vocabulary.find(f"{module[:200]}.{name[:200]}"))
        case b"I" | b"L":  # Protocol 1 writes booleans and large integers as text.
            text, position = _line(data, position)
            if not text.isascii() or not text.removeprefix("-").removesuffix("L").isdigit():
                raise PickleError(f"an integer ends badly at byte {position}")
            stack.append(int(text.removesuffix("L")))
        case b"\x8f":  # EMPTY_SET
            stack.append(Node(SET, ([],)))
        case b"]":
            stack.append([])
        case b"\x87":  # TUPLE3
            stack.append((stack.pop(-3), stack.pop(-2), stack.pop()))
        case b"a":
            _append(stack[-2], [stack.pop()])
        case b"s":
            _typed(stack[-3], Node).pairs += (stack.pop(-2), stack.pop())
        case b"0":  # POP
            stack.pop()
        case b"2":
            stack.append(stack[-1])
        case b"\x92":  # NEWOBJ_EX
            stack.pop()
            stack.append(vocabulary.call(stack.pop(-2), _typed(stack.pop(), tuple)))
        case _:
            raise PickleError(f"it has the unsupported opcode {code:#04x} at byte {position - 1}")
    return position


def _line(data: bytes, position: int) -> tuple[str, int]:
    end = data.find(b"\n", position, position + 1024)
    if end < 0:
        kind = UnfinishedError if position + 1024 > len(data) else PickleError
        raise kind(f"the line at byte {position} has no end")
    return data[position:end].decode(errors="replace"), end + 1


def _append(target: object, items: list[Any]) -> None:
    if type(target) is not Node:  # An object that is not built keeps no elements.
        _typed(target, list).extend(items)


def _typed(value: object, kind: type) -> Any:
    if type(value) is not kind:
        raise PickleError(f"it has a {type(value).__name__} in place of a {kind.__name__}")
    return value
