"""`.metadata`: a pickle of torch's dataclasses, read into plain records. Nothing in it is run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamer.dtypes import DType
from streamer.errors import FormatError, quote
from streamer.formats.parsing import (
    MAX_TABLE_BYTES,
    MAX_TENSORS,
    is_shape,
    past_limit,
    require_limit,
)
from streamer.formats.pytorch.objects import Global, Node, PickleError
from streamer.formats.pytorch.unpickler import UnfinishedError, unpickle
from streamer.formats.pytorch.values import children
from streamer.formats.pytorch.vocabulary import Vocabulary
from streamer.runtime.job import Job
from streamer.sources.base import Source

MAX_PIECES = MAX_TENSORS
_MAX_FIELDS = 64
_MAX_EXTENSIONS = 16
_MAX_TEXT = 4096
_PICKLE_COPIES = 6
_COUNTED = (".ChunkStorageMetadata", ".BytesStorageMetadata")
_RECORDS = (*_COUNTED, ".MetadataIndex", "._StorageInfo", ".TensorStorageMetadata")

Shape = tuple[int, ...]


class Extent(NamedTuple):
    """Where one item is stored."""

    path: str
    offset: int
    length: int
    extensions: tuple[str, ...]


class Box(NamedTuple):
    """One piece of a tensor. torch calls it a chunk."""

    corner: Shape
    shape: Shape
    extent: Extent | None


class Described(NamedTuple):
    dtype: DType | str
    """A name, if it is unknown."""
    shape: Shape
    boxes: list[Box]
    """Without the empty ones."""


class Metadata(NamedTuple):
    tensors: dict[str, Described]
    values: dict[str, Extent]
    """The items that are not tensors, which torch pickles whole."""
    extents: list[Extent]
    """Of every item."""


class _Record:
    """An object that is not built. It is smaller than a `Node`, and a checkpoint has millions."""

    __slots__ = ("kind", "state")

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.state: object = None


@dataclass
class _Dataclasses(Vocabulary):
    """No call is made. Each piece buys more opcodes, as a torch file's tensors do."""

    steps_per_tensor: int = 320  # torch spends 100 to 150, with those that `_records` counts.

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        name = function.name if type(function) is Global else "an object"
        if name == "torch.Size" and arguments:
            return arguments[0]
        if not name.endswith(_RECORDS):
            return Node(name, arguments)
        if name.endswith(_COUNTED):
            self.tensors += 1
            if self.tensors > MAX_PIECES:
                raise past_limit(self.source, "its count of pieces", MAX_PIECES)
        return _Record(name)

    def build(self, target: object, state: object) -> None:
        if type(target) is _Record or type(target) is Node:
            target.state = state

    def persistent(self, identity: object) -> object:
        raise PickleError("it has a persistent id")


def read_metadata(job: Job, source: Source) -> Metadata:
    require_limit(source, "its size", source.size, MAX_TABLE_BYTES)
    job.claim_memory(source.name, _PICKLE_COPIES * source.size)
    data, vocabulary = source.read(0, source.size), _Dataclasses(job, source)
    try:
        root, end = unpickle(data, 0, vocabulary)
        if end < len(data):
            raise PickleError(f"{len(data) - end} extra bytes follow it")
        return _records(_fields(root), vocabulary)
    except UnfinishedError:
        raise invalid(source, "it is truncated, so its save or its copy never finished") from None
    except PickleError as error:
        raise invalid(source, str(error)) from None


def invalid(source: Source, cause: str) -> FormatError:
    return FormatError(
        f"{source.name} is not valid metadata of a torch distributed checkpoint: {cause}; fetch "
        "or save it again"
    )


def _records(root: dict[str, Any], vocabulary: Vocabulary) -> Metadata:
    version = root.get("version")
    if version is not None and _text(version).partition(".")[0] != "1":
        raise FormatError(
            f"{vocabulary.source.name} has the version {quote(version)}, and only version 1 is "
            "known; upgrade streamer, or join the checkpoint with torch's dcp_to_torch"
        )
    extents: dict[tuple[str, Shape | None], Extent] = {}
    for key, value in _items(root, "storage_data", vocabulary):
        index = _fields(key)
        corner = None if index.get("offset") is None else _shape(index["offset"])
        extents[_text(index.get("fqn")), corner] = _extent(_fields(value))
    metadata = Metadata({}, {}, list(extents.values()))
    for key, value in _items(root, "state_dict_metadata", vocabulary):
        name = _text(key)
        if type(value) is _Record and value.kind.endswith(".BytesStorageMetadata"):
            if extent := extents.get((name, None)):
                metadata.values[name] = extent
            continue
        fields, boxes = _fields(value), []
        if type(chunks := fields.get("chunks")) is not list:
            raise PickleError(f"{quote(name)} has no list of pieces")
        vocabulary.count_steps(32 * len(chunks))  # Many tensors could share one long list.
        for chunk in map(_fields, chunks):
            corner, shape = _shape(chunk.get("offsets")), _shape(chunk.get("sizes"))
            if 0 not in shape:
                boxes.append(Box(corner, shape, extents.get((name, corner))))
        dtype = _dtype(fields.get("properties"))
        metadata.tensors[name] = Described(dtype, _shape(fields.get("size")), boxes)
    return metadata


def _items(root: dict[str, Any], field: str, vocabulary: Vocabulary) -> Iterator[tuple[Any, Any]]:
    if type(table := root.get(field)) is not Node:
        raise PickleError(f"it has no {field}")
    vocabulary.count_steps(4 * len(table.pairs))
    for pair in children(table):
        vocabulary.job.raise_if_cancelled()
        yield pair


def _fields(value: object) -> dict[str, Any]:
    """A dataclass's attributes."""
    state = value.state if isinstance(value, (_Record, Node)) else None
    if type(state) is not Node or len(state.pairs) > 2 * _MAX_FIELDS:
        raise PickleError("one of its records is no dataclass")
    pairs = iter(state.pairs)
    return {key: it for key, it in zip(pairs, pairs, strict=True) if type(key) is str}


def _text(value: object) -> str:
    if type(value) is not str or len(value) > _MAX_TEXT:
        raise PickleError(f"a name is no text of at most {_MAX_TEXT} characters")
    if not value.isascii() and value.encode(errors="replace").decode() != value:
        raise PickleError(f"the name {quote(value)} is not valid Unicode")
    return value


def _shape(value: object) -> Shape:
    if not (isinstance(value, (tuple, list)) and is_shape(value)):
        raise PickleError("a shape or an offset is invalid")
    return tuple(value)


def _dtype(properties: object) -> DType | str:
    match properties:
        case Node(state=(DType() as dtype, *_)):
            return dtype
        case Node(state=(Global(name), *_)):
            return name
    raise PickleError("a tensor has no dtype")


def _extent(fields: dict[str, Any]) -> Extent:
    offset, length = fields.get("offset"), fields.get("length")
    if not (type(offset) is type(length) is int and 0 <= offset < 1 << 59 > length >= 0):
        raise PickleError("an item has no offset and length, as FileSystemWriter records them")
    extensions = fields.get("transform_descriptors") or ()
    if type(extensions) not in (list, tuple) or len(extensions) > _MAX_EXTENSIONS:
        raise PickleError("an item's extensions are malformed")
    path = _text(fields.get("relative_path"))
    return Extent(path, offset, length, tuple(map(_text, extensions)))
