"""torch's zip format: a pickle that describes the tensors, and a record for each storage."""

import zlib
from collections.abc import Mapping

from streamer.errors import FormatError, IntegrityError, quote
from streamer.formats.elements import with_changes
from streamer.formats.hashers import Crc32
from streamer.formats.index import Checksum, Index
from streamer.formats.limits import MAX_PICKLE_INFLATION, MAX_TABLE_BYTES, past_limit
from streamer.formats.reading import Reading
from streamer.runtime.collector import collector_paused
from streamer.sources.base import Source
from streamer.units import MiB

from .inflation import places_of
from .tree import Place, bad, entries_of, flatten
from .unpickler import PickleError, unpickle
from .vocabulary import Storage, Tensor, TorchVocabulary
from .zip_directory import MAGIC, Record, read_directory


def matches(head: bytes) -> bool:
    return head.startswith(MAGIC)


def read_index(source: Source, reading: Reading) -> Index:
    archive = _Archive(source, reading)
    pickled = archive.read_pickle()
    swap = archive.is_big_endian()
    vocabulary = TorchVocabulary(reading.job, source)
    with collector_paused():
        try:
            root, _ = unpickle(pickled, 0, vocabulary)
        except PickleError as error:
            raise bad(source, f"in its pickle, {error}") from None
        tensors = flatten(reading.job, source, root, vocabulary, len(pickled))
        records = {key: archive.record_of(s) for key, s in vocabulary.storages.items()}
        entries = entries_of(tensors, {key: archive.places[r.name] for key, r in records.items()})
        skipped = archive.skipped_data(records)
        checks = archive.checks(tensors, records) if reading.verify and not skipped else {}
    if skipped:
        reading.job.warn(
            f"{source.name} was saved without its data (torch's skip_data), so its tensors are "
            "zeros unless it was filled in later; check that it was"
        )
    unchecked = [e for e in entries if reading.verify and tensors[e.name].storage.key not in checks]
    index = Index(entries, [source], "torch", {}, list(checks.values()), unchecked)
    changes = {
        name: tensor.change._replace(swap=swap)
        for name, tensor in tensors.items()
        if swap or any(tensor.change)
    }
    return with_changes(reading.job, index, changes)


class _Archive:
    def __init__(self, source: Source, reading: Reading) -> None:
        located = read_directory(reading.job, source)
        self._source = source
        self._reading = reading
        self._records = {record.name: record for record, _ in located}
        if len(self._records) < len(located):
            raise bad(source, "two of its records have one name")
        pickles = [n for n in self._records if n.endswith(b"/data.pkl") and n.count(b"/") == 1]
        if len(pickles) != 1:
            raise FormatError(
                f"{source.name} is a zip archive with {len(pickles)} data.pkl records in its top "
                "folders, and a torch checkpoint has one; unpack it, or check the path"
            )
        self._folder = pickles[0].removesuffix(b"data.pkl")
        if self._folder + b"constants.pkl" in self._records:
            raise FormatError(
                f"{source.name} is a TorchScript program; save its state_dict() instead"
            )
        self._pickle = self._records[pickles[0]]
        # torch can be told to skip checksums, and then writes zeros.
        self._summed = self._pickle.crc != 0
        self.places: dict[bytes, Place] = places_of(reading.job, source, located)

    def read_pickle(self) -> bytes:
        limit = min(MAX_TABLE_BYTES, MiB + MAX_PICKLE_INFLATION * self._pickle.stored)
        return self._read(self._pickle, limit)

    def is_big_endian(self) -> bool:
        record = self._records.get(self._folder + b"byteorder")
        order = b"little" if record is None else self._read(record, 16)
        if order not in (b"little", b"big"):
            raise bad(self._source, f"its byte order is {quote(order)}")
        return order == b"big"

    def record_of(self, storage: Storage) -> Record:
        record = self._records.get(
            b"%sdata/%s" % (self._folder, storage.key.encode(errors="replace"))
        )
        if record is None or record.size != storage.nbytes:
            found = "no record" if record is None else f"a record of {record.size}"
            cause = f"storage {quote(storage.key)} needs {storage.nbytes} bytes and has {found}"
            raise bad(self._source, cause)
        return record

    def skipped_data(self, records: Mapping[str, Record]) -> bool:
        """Whether torch only left room for the storages, as for a GPU to fill: none has a CRC."""
        return self._summed and {record.crc for record in records.values() if record.size} == {0}

    def checks(
        self, tensors: Mapping[str, Tensor], records: Mapping[str, Record]
    ) -> dict[str, Checksum]:
        """By storage key."""
        checks = {}
        for name, tensor in tensors.items():
            record = records[key := tensor.storage.key]
            if key not in checks and (record.crc or self._summed):
                plain, start = self.places[record.name]
                crc, subject = record.crc.to_bytes(4, "big"), f"tensor {quote(name)}"
                checks[key] = Checksum(
                    plain, start, start + record.size, "CRC-32", Crc32, crc, subject
                )
        return checks

    def _read(self, record: Record, limit: int) -> bytes:
        """A record that says what the tensors mean. Its checksum is cheap, and always runs."""
        if record.size > limit:
            raise past_limit(self._source, f"the size of {quote(record.name)}", record.size, limit)
        plain, start = self.places[record.name]
        data = plain.read(start, record.size)
        if (record.crc or self._summed) and (crc := zlib.crc32(data)) != record.crc:
            raise (IntegrityError if self._reading.verify else FormatError)(
                f"{self._source.name}: its record {quote(record.name)} fails its CRC-32 check "
                f"(expected {record.crc:08x}, got {crc:08x}); fetch the file again"
            )
        return data
