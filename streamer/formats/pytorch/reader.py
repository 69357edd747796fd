"""torch's zip format, of a pickle and a member for each storage, and its format before 1.6."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from streamer.errors import FormatError, IntegrityError, quote
from streamer.formats.decoded import with_fixups
from streamer.formats.index import Checksum, Index, TensorEntry
from streamer.formats.parsing import (
    MAX_TABLE_BYTES,
    Context,
    Crc32,
    past_limit,
    require_limit,
    truncated,
)
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import MiB

from .archive import MAGIC, ZipMember, read_members
from .objects import NO_STORAGE, PickleError, Storage, Tensor
from .tree import flatten, invalid, why_unreadable
from .unpickler import UnfinishedError, unpickle
from .vocabulary import Vocabulary

SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001
_MAX_PICKLE_INFLATION = 64
_PICKLE_COPIES = 6  # Reading copies it, and decoded text takes up to 4 bytes for each of its own.
_MESSAGE_BYTES = 600
_Places = Mapping[str, tuple[Source, int]]  # Where each storage starts.


def matches(head: bytes) -> bool:
    starts = (MAGIC, b"L%dL" % _LEGACY_MAGIC)
    return head.startswith(starts) or _LEGACY_MAGIC.to_bytes(10, "little") in head[:32]


def read_index(source: Source, context: Context) -> Index:
    try:
        if source.head.startswith(MAGIC):
            return _read_zip(context.job, source, context.verify)
        return _read_legacy(context.job, source)
    except PickleError as error:
        raise invalid(source, f"in its pickle, {error}") from None


def _read_zip(job: Job, source: Source, verify: bool) -> Index:
    folder, members = read_members(job, source)
    pickle = members[folder + b"data.pkl"]
    has_crcs = pickle.crc != 0  # torch can be told to skip checksums, and then writes zeros.

    def read(member: ZipMember, limit: int) -> bytes:
        """A member that says what the tensors mean. Its checksum is cheap, and always runs."""
        require_limit(source, f"the size of {quote(member.name)}", member.size, limit)
        job.claim_memory(source.name, _PICKLE_COPIES * member.size)
        data = member.source.read(member.start, member.size)
        if (member.crc or has_crcs) and (crc := zlib.crc32(data)) != member.crc:
            raise (IntegrityError if verify else FormatError)(
                f"{source.name}: its record {quote(member.name)} fails its CRC-32 check "
                f"(expected {member.crc:08x}, got {crc:08x}); fetch the file again"
            )
        return data

    def member_of(storage: Storage) -> ZipMember:
        member = members.get(b"%sdata/%s" % (folder, storage.key.encode(errors="replace")))
        if member is None or member.size != storage.nbytes:
            found = "no record" if member is None else f"a record of {member.size}"
            cause = f"storage {quote(storage.key)} needs {storage.nbytes} bytes and has {found}"
            raise invalid(source, cause)
        return member

    pickled = read(pickle, min(MAX_TABLE_BYTES, MiB + _MAX_PICKLE_INFLATION * pickle.stored))
    order = read(found, 16) if (found := members.get(folder + b"byteorder")) else b"little"
    if order not in (b"little", b"big"):
        raise invalid(source, f"its byte order is {quote(order)}")
    vocabulary = Vocabulary(job, source)
    tensors = flatten(unpickle(pickled, 0, vocabulary)[0], vocabulary, len(pickled))
    stored = {key: member_of(storage) for key, storage in vocabulary.storages.items()}
    places = {key: (it.source, it.start) for key, it in stored.items()}
    index = _index_of(vocabulary, tensors, places, "torch")
    # torch may only have left room for the storages, as for a GPU to fill: none has a CRC.
    skipped = has_crcs and {member.crc for member in stored.values() if member.size} == {0}
    checks: dict[str, Checksum] = {}
    for name, tensor in tensors.items() if verify and not skipped else ():
        member = stored.get(key := tensor.storage.key)
        if member and key not in checks and (member.crc or has_crcs):
            span = (member.source, member.start, member.start + member.size)
            crc = member.crc.to_bytes(4, "big")
            checks[key] = Checksum(*span, "CRC-32", Crc32, crc, f"tensor {quote(name)}")
    if skipped:
        job.warn(
            f"{source.name} was saved without its data (torch's skip_data), so its tensors are "
            "zeros unless it was filled in later; check that it was"
        )
    covered = {*checks, NO_STORAGE.key}
    unchecked = [e for e in index.entries if verify and tensors[e.name].storage.key not in covered]
    index = replace(index, checks=list(checks.values()), unchecked=unchecked)
    return _with_fixups(job, index, tensors, swap=order == b"big")


def _read_legacy(job: Job, source: Source) -> Index:
    """Five pickles, then each storage after its 8-byte element count."""
    (_, version, _, root, keys), end, vocabulary = _read_pickles(job, source)
    if type(version) is not int or version != _LEGACY_VERSION:
        raise invalid(source, f"its version is not {_LEGACY_VERSION}")
    are_text = isinstance(keys, list) and all(type(key) is str for key in keys)
    if not are_text or sorted(keys) != sorted(vocabulary.storages):
        raise invalid(source, "its list of storages is not what its tensors use")
    places, position = {}, end
    for key in keys:  # The counts repeat the pickle, and reading them would cost a request each.
        places[key] = source, position + 8
        position += 8 + vocabulary.storages[key].nbytes
    if position > source.size:
        raise truncated(source, position)
    if position < source.size:
        raise invalid(source, f"{source.size - position} extra bytes follow its last storage")
    tensors = flatten(root, vocabulary, end)
    index = _index_of(vocabulary, tensors, places, "torch-legacy")
    return _with_fixups(job, index, tensors, swap=False)


def _read_pickles(job: Job, source: Source) -> tuple[list[Any], int, Vocabulary]:
    """Nothing declares their length, so try again with more bytes until they end."""
    data = source.head
    while True:
        values, position, vocabulary = [], 0, Vocabulary(job, source)
        with suppress(UnfinishedError):
            for _ in range(5):
                value, position = unpickle(data, position, vocabulary)
                values.append(value)
            return values, position, vocabulary
        if len(data) == source.size:
            cause = f"it is truncated or damaged: a pickle runs past its {source.size} bytes"
            raise invalid(source, cause)
        if len(data) == MAX_TABLE_BYTES:
            raise past_limit(source, "its pickle's size", MAX_TABLE_BYTES)
        length = min(8 * len(data), source.size, MAX_TABLE_BYTES)
        job.claim_memory(source.name, _PICKLE_COPIES * length)
        data += source.read(len(data), length - len(data))


def _index_of(
    vocabulary: Vocabulary, tensors: Mapping[str, Tensor], places: _Places, format: str
) -> Index:
    source = vocabulary.source
    places = {NO_STORAGE.key: (source, 0), **places}
    entries = [
        TensorEntry(name, t.dtype, t.shape, *places[t.storage.key], t.nbytes, t.view)
        for name, t in tensors.items()
        if not t.problem
    ]
    unreadable = {}
    if count := len(tensors) - len(entries):
        vocabulary.job.claim_memory(source.name, count * (_MESSAGE_BYTES + len(source.name)))
        unreadable = {n: why_unreadable(source, n, t) for n, t in tensors.items() if t.problem}
    values = vocabulary.plain_values
    return Index(entries, [source], format, unreadable=unreadable, plain_values=values)


def _with_fixups(job: Job, index: Index, tensors: Mapping[str, Tensor], *, swap: bool) -> Index:
    with_swap = cache(lambda fixup: fixup._replace(swap=swap))  # One object for each kind.
    fixups = {n: with_swap(t.fixup) for n, t in tensors.items() if swap or any(t.fixup)}
    return with_fixups(job, index, fixups)
