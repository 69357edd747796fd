"""From an unpickled checkpoint, however nested, to tensors with dotted names."""

from collections.abc import Iterable

from streamer.errors import FormatError, quote, quote_all
from streamer.formats.parsing import MAX_NESTING, MAX_TENSORS, past_limit
from streamer.sources.base import Source
from streamer.units import MiB

from .vocabulary import Node, Tensor, Vocabulary

_LONE_NAME = "tensor"
_BRANCHES = (Tensor, Node, list, tuple)


def flatten(root: object, vocabulary: Vocabulary, pickle_bytes: int) -> dict[str, Tensor]:
    """The tensors in dicts, lists and tuples. Warns of whatever else the pickle called for."""
    job, source = vocabulary.job, vocabulary.source
    tensors: dict[str, Tensor] = {}
    closed: set[int] = set()  # Containers that are being walked, or known to hold no tensor.
    numbered = None  # A path to tensors that has a key's position in place of the key.
    # A pickle can refer to one container many times over, so the names' total length is limited.
    spent, budget = 0, MiB + 16 * pickle_bytes

    def visit(value: object, name: str | None, depth: int) -> None:
        nonlocal spent, numbered
        if type(value) is Tensor:
            return _add(source, tensors, _LONE_NAME if name is None else name, value)
        if type(value) is Node and value.kind.startswith("torch.") and "._rebuild_" in value.kind:
            raise FormatError(  # It is sparse, quantized, nested, meta or a wrapper.
                f"{source.name}: {quote(name or _LONE_NAME)} is not a dense tensor with "
                f"data (it needs {quote(value.kind)}); save it as plain tensors"
            )
        if depth > MAX_NESTING:
            raise past_limit(source, "its pickle's nesting depth", MAX_NESTING)
        job.raise_if_cancelled()
        closed.add(id(value))
        before = len(tensors)
        for place, (key, child) in enumerate(_children(value)):
            spent += 1
            if type(child) in _BRANCHES and id(child) not in closed:
                text = _text(key)
                part = f"?{place}" if text is None else text
                path = part if name is None else f"{name}.{part}"
                if (spent := spent + len(path) + 16) > budget:
                    raise past_limit(source, "the length of its names", budget)
                found = len(tensors)
                visit(child, path, depth + 1)  # noqa: F821 (deleted only after the walk)
                if text is None and len(tensors) > found:
                    numbered = path
        if len(tensors) > before:
            closed.remove(id(value))

    visit(root, None, 0)
    del visit  # It refers to itself, which would keep the tensors until the next collection.
    foreign = quote_all(list(vocabulary.foreign))
    lost = vocabulary.tensors - len(set(map(id, tensors.values())))
    if not tensors and (foreign or lost):
        raise FormatError(
            f"{source.name} holds no tensors outside pickled objects ({foreign or 'sets'}), and "
            "those are never built; save a state_dict() instead"
        )
    causes = [f"refers to {foreign}, which was not imported or built"] if foreign else []
    causes += [f"has {lost} tensors inside objects, which are left out"] if lost else []
    if numbered:
        causes.append(f"has keys that are not text, so they go by place: {quote(numbered)}")
    if causes:
        job.warn(f"{source.name} {', and '.join(causes)}")
    return tensors


def invalid(source: Source, cause: str) -> FormatError:
    return FormatError(f"{source.name} is not a valid torch file: {cause}; fetch or save it again")


def _add(source: Source, tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    if name in tensors:
        raise FormatError(
            f"{source.name}: two tensors flatten to the name {quote(name)}; "
            "save them under distinct strings or integers"
        )
    if not name.isascii() and name.encode(errors="replace").decode() != name:
        raise invalid(source, f"the name {quote(name)} is not valid Unicode")
    if len(tensors) == MAX_TENSORS:
        raise past_limit(source, "its tensor count", MAX_TENSORS)
    tensors[name] = tensor


def _children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Node):
        return zip(value.pairs[::2], value.pairs[1::2], strict=True)
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _text(key: object, *, outer: bool = True) -> str | None:
    if type(key) is str:
        return key
    if key is None or type(key) is float or (isinstance(key, int) and key.bit_length() <= 64):
        return str(key)
    if type(key) is tuple and outer and len(key) <= 8:
        parts = [text for part in key if (text := _text(part, outer=False)) is not None]
        return ".".join(parts) if len(parts) == len(key) else None
    return None
