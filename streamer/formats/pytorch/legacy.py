"""torch's format before 1.6: five pickles, then each storage after its element count."""

from streamer.formats.elements import with_changes
from streamer.formats.index import Index
from streamer.formats.limits import MAX_TABLE_BYTES, past_limit
from streamer.formats.reading import Reading, truncated
from streamer.runtime.collector import collector_paused
from streamer.sources.base import Source

from .tree import Place, bad, entries_of, flatten
from .unpickler import PickleError, UnfinishedError, unpickle
from .vocabulary import TorchVocabulary

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_COUNT_BYTES = 8


def matches(head: bytes) -> bool:
    return _MAGIC.to_bytes(10, "little") in head[:32] or head.startswith(b"L%dL" % _MAGIC)


def read_index(source: Source, reading: Reading) -> Index:
    (_, version, _, root, keys), end, vocabulary = _read_pickles(source, reading)
    if type(version) is not int or version != _VERSION:
        raise bad(source, f"its version is not {_VERSION}")
    if (
        type(keys) is not list
        or any(type(key) is not str for key in keys)
        or sorted(keys) != sorted(vocabulary.storages)
    ):
        raise bad(source, "its list of storages is not what its tensors use")
    places: dict[str, Place] = {}
    position = end
    for key in keys:
        places[key] = source, position + _COUNT_BYTES
        position += _COUNT_BYTES + vocabulary.storages[key].nbytes
    # The counts repeat what the pickle says, and reading them would cost a request each.
    if position > source.size:
        raise truncated(source, position)
    if position < source.size:
        raise bad(source, f"{source.size - position} extra bytes follow its last storage")
    with collector_paused():
        tensors = flatten(reading.job, source, root, vocabulary, end)
        entries = entries_of(tensors, places)
    index = Index(entries, [source], "torch-legacy", unchecked=entries if reading.verify else ())
    changes = {name: tensor.change for name, tensor in tensors.items() if any(tensor.change)}
    return with_changes(reading.job, index, changes)


def _read_pickles(source: Source, reading: Reading) -> tuple[list[object], int, TorchVocabulary]:
    """Nothing declares their length, so try again with more until they end."""
    data = source.head
    while True:
        vocabulary = TorchVocabulary(reading.job, source)
        values, position = [], 0
        try:
            with collector_paused():
                for _ in range(5):
                    value, position = unpickle(data, position, vocabulary)
                    values.append(value)
            return values, position, vocabulary
        except UnfinishedError:
            if len(data) == source.size:
                cause = f"it is truncated or damaged: a pickle runs past its {source.size} bytes"
                raise bad(source, cause) from None
            if len(data) == MAX_TABLE_BYTES:
                raise past_limit(source, "its pickle's size", None, MAX_TABLE_BYTES) from None
        except PickleError as error:
            raise bad(source, f"in its pickle, {error}") from None
        data += source.read(len(data), min(8 * len(data), source.size, MAX_TABLE_BYTES) - len(data))
