"""From an unpickled checkpoint, however nested, to tensors with dotted names."""

from collections.abc import Iterable
from functools import partial

from streamer.errors import FormatError, quote, quote_all
from streamer.formats.parsing import MAX_NESTING, MAX_TENSORS, past_limit
from streamer.sources.base import Source
from streamer.units import MiB

from .objects import NO_STORAGE, ORDERED_DICT, Global, Node, Storage, Tensor, whole_storage
from .values import children, key_text, plain_value
from .vocabulary import Vocabulary

_LONE_NAME = "tensor"
_BRANCHES = (Tensor, Node, list, tuple, Storage)
_NAME_BYTES = 400  # Besides its text: its places in dicts, and its entry.
_CLASH = "is two tensors"


def flatten(root: object, vocabulary: Vocabulary, pickle_bytes: int) -> dict[str, Tensor]:
    """The tensors in dicts, lists and tuples. Warns of whatever else the pickle called for."""
    job, source = vocabulary.job, vocabulary.source
    tensors: dict[str, Tensor] = {}
    closed: set[int] = set()  # Containers that are being walked, or known to hold no tensor.
    numbered = None  # A path to tensors that has a key's position in place of the key.
    # A pickle can refer to one container many times over, so the names' total length is limited.
    spent, budget = 0, MiB + 16 * pickle_bytes
    added = unclaimed = 0

    def path_to(name: str | None, part: str) -> str:
        nonlocal spent, unclaimed
        path = part if name is None else f"{name}.{part}"
        if (spent := spent + len(path) + 16) > budget:
            raise past_limit(source, "the length of its names", budget)
        if (unclaimed := unclaimed + len(path) + _NAME_BYTES) > MiB:
            job.raise_if_cancelled()
            job.claim_memory(source.name, unclaimed)
            unclaimed = 0
        return path

    def keep(value: object, path: str) -> None:
        vocabulary.plain_values[path] = partial(plain_value, source, value, path, budget)

    def visit(value: object, name: str | None, depth: int) -> None:
        nonlocal spent, numbered, added
        if type(value) is Storage:
            value = vocabulary.counted(whole_storage(value))
        if type(value) is Tensor:
            added += 1
            return _add(vocabulary, tensors, _LONE_NAME if name is None else name, value)
        if depth > MAX_NESTING:
            raise past_limit(source, "its pickle's nesting depth", MAX_NESTING)
        job.raise_if_cancelled()
        if type(value) is Node and value.kind == ORDERED_DICT:
            for key, attribute in children(value.state):
                spent += 1
                if key == "_metadata":  # A state dict keeps its modules' versions there.
                    keep(attribute, path_to(name, "_metadata"))
        closed.add(id(value))
        before = added
        for place, (key, child) in enumerate(children(value)):
            spent += 1
            if type(child) is not Tensor and type(key) is str and key.endswith("_extra_state"):
                keep(child, path_to(name, key))
            if type(child) in _BRANCHES and id(child) not in closed:
                text = key_text(key)
                path, found = path_to(name, f"?{place}" if text is None else text), added
                visit(child, path, depth + 1)  # noqa: F821 (deleted only after the walk)
                if text is None and added > found:
                    numbered = path
        if added > before:
            closed.remove(id(value))

    visit(root, None, 0)
    del visit  # It refers to itself, which would keep the tensors until the next collection.
    lost, classes = _left_out(tensors.values(), vocabulary)
    foreign = quote_all(classes)
    if not tensors and (foreign or lost):
        raise FormatError(
            f"{source.name} holds no tensors outside pickled objects "
            f"({foreign or 'sets, keys or attributes'}), and those are never built; save a "
            "state_dict() instead"
        )
    causes = [f"refers to {foreign}, which was not imported or built"] if foreign else []
    if lost:
        causes.append(
            f"has {lost} tensors in objects, sets, keys or attributes, which are left out"
        )
    if numbered:
        causes.append(f"has keys that are not text, so they go by place: {quote(numbered)}")
    if causes:
        job.warn(f"{source.name} {', and '.join(causes)}")
    return tensors


def invalid(source: Source, cause: str) -> FormatError:
    return FormatError(f"{source.name} is not a valid torch file: {cause}; fetch or save it again")


def why_unreadable(source: Source, name: str, tensor: Tensor) -> str:
    if tensor.problem != _CLASH:
        return f"{source.name}: {quote(name)} {tensor.problem}"
    return (
        f"{source.name}: two tensors flatten to the name {quote(name)}; "
        "save them under distinct strings or integers"
    )


def _add(vocabulary: Vocabulary, tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    if name in tensors:
        clash = Tensor(
            NO_STORAGE, tensor.dtype, (0,), problem=_CLASH, parts=(tensors[name], tensor)
        )
        tensor = vocabulary.counted(clash)
    if not name.isascii() and name.encode(errors="replace").decode() != name:
        raise invalid(vocabulary.source, f"the name {quote(name)} is not valid Unicode")
    if len(tensors) == MAX_TENSORS:
        raise past_limit(vocabulary.source, "its tensor count", MAX_TENSORS)
    tensors[name] = tensor


def _left_out(named: Iterable[Tensor], vocabulary: Vocabulary) -> tuple[int, list[str]]:
    """How many tensors or storages, and which foreign globals, are no part of a named tensor."""
    distinct = {id(tensor): tensor for tensor in named}
    seen, reached = set(distinct), len(distinct)
    keys = {tensor.storage.key for tensor in distinct.values()}
    foreign = dict(vocabulary.foreign)
    waiting: list[object] = [part for tensor in distinct.values() for part in tensor.parts]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        match value:
            case Tensor():
                reached += 1
                waiting += (value.storage, *value.parts)
            case Storage():
                keys.add(value.key)
            case Global():
                foreign.pop(value.name, None)
            case Node():
                foreign.pop(value.kind, None)
                waiting += (value.arguments, value.pairs, value.state)
            case list() | tuple():
                waiting += value
    return max(vocabulary.tensors - reached, len(vocabulary.storages.keys() - keys)), list(foreign)
