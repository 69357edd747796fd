"""From an unpickled checkpoint, however nested, to an index of dotted names."""

from collections.abc import Iterable, Mapping

from streamer.errors import FormatError, quote, quote_all
from streamer.formats.index import TensorEntry
from streamer.formats.limits import MAX_NESTING, MAX_TENSORS, past_limit
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import MiB

from .unpickler import Node
from .vocabulary import Tensor, TorchVocabulary, is_other_tensor

Place = tuple[Source, int]
"""Where a storage's plain bytes start."""

_LONE_NAME = "tensor"
_BRANCHES = (Tensor, Node, list, tuple)


def flatten(
    job: Job, source: Source, root: object, vocabulary: TorchVocabulary, pickle_bytes: int
) -> dict[str, Tensor]:
    """The tensors in dicts, lists and tuples. Warns of whatever else the pickle called for."""
    walk = _Walk(job, source, MiB + 16 * pickle_bytes)
    walk.visit(root, None, 0)
    foreign = quote_all(list(vocabulary.foreign))
    lost = vocabulary.tensors - len({id(tensor) for tensor in walk.tensors.values()})
    if not walk.tensors and (foreign or lost):
        raise FormatError(
            f"{source.name} holds no tensors outside pickled objects ({foreign or 'sets'}), and "
            "those are never built; save a state_dict() instead"
        )
    causes = [f"refers to {foreign}, which was not imported or built"] if foreign else []
    causes += [f"has {lost} tensors inside objects, which are left out"] if lost else []
    if walk.numbered:
        causes.append(f"has keys that are not text, so they go by place: {quote(walk.numbered)}")
    if causes:
        job.warn(f"{source.name} {', and '.join(causes)}")
    return walk.tensors


def entries_of(tensors: Mapping[str, Tensor], places: Mapping[str, Place]) -> list[TensorEntry]:
    return [
        TensorEntry(name, t.dtype, t.shape, *places[t.storage.key], t.nbytes, t.view)
        for name, t in tensors.items()
    ]


def bad(source: Source, cause: str) -> FormatError:
    return FormatError(f"{source.name} is not a valid torch file: {cause}; fetch or save it again")


class _Walk:
    """A pickle can refer to one container many times over, so names come out of a budget."""

    def __init__(self, job: Job, source: Source, budget: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.numbered: str | None = None
        """A path to tensors that has a key's position in place of the key."""
        self._job = job
        self._source = source
        self._budget = budget
        self._spent = 0
        self._closed: set[int] = set()  # Being walked, or known to hold no tensor.

    def visit(self, value: object, name: str | None, depth: int) -> None:
        if type(value) is Tensor:
            self._add(_LONE_NAME if name is None else name, value)
            return
        if type(value) is Node and is_other_tensor(value):
            raise FormatError(
                f"{self._source.name}: {quote(name or _LONE_NAME)} is not a dense tensor with "
                f"data (it needs {quote(value.kind)}); save it as plain tensors"
            )
        if depth > MAX_NESTING:
            raise past_limit(self._source, "its pickle's nesting depth", None, MAX_NESTING)
        self._job.raise_if_cancelled()
        self._closed.add(id(value))
        before = len(self.tensors)
        for place, (key, child) in enumerate(_children(value)):
            self._spent += 1
            if type(child) in _BRANCHES and id(child) not in self._closed:
                text = _text(key)
                part = f"?{place}" if text is None else text
                path = part if name is None else f"{name}.{part}"
                self._spent += len(path) + 16
                if self._spent > self._budget:
                    raise past_limit(self._source, "the length of its names", None, self._budget)
                found = len(self.tensors)
                self.visit(child, path, depth + 1)
                if text is None and len(self.tensors) > found:
                    self.numbered = path
        if len(self.tensors) > before:
            self._closed.remove(id(value))

    def _add(self, name: str, tensor: Tensor) -> None:
        if name in self.tensors:
            raise FormatError(
                f"{self._source.name}: two tensors flatten to the name {quote(name)}; "
                "save them under distinct strings or integers"
            )
        if not name.isascii() and name.encode(errors="replace").decode() != name:
            raise bad(self._source, f"the name {quote(name)} is not valid Unicode")
        if len(self.tensors) == MAX_TENSORS:
            raise past_limit(self._source, "its tensor count", None, MAX_TENSORS)
        self.tensors[name] = tensor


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
