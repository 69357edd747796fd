"""Finding the values of pieces within their `.distcp` files, from the archives around them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from streamer.dtypes import DType
from streamer.errors import FormatError, quote
from streamer.formats.decoded import DecodedSource, Frame, with_fixups
from streamer.formats.index import Checksum, Index, TensorEntry
from streamer.formats.parsing import Crc32, Span, read_spans_of
from streamer.formats.pytorch.objects import PickleError
from streamer.formats.pytorch.unpickler import UnfinishedError
from streamer.formats.pytorch.vocabulary import Vocabulary
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import KiB, MiB, batches

from . import compression, framing
from .framing import DESCRIPTOR_BYTES, Header
from .metadata import Box, Extent, Shape

MAX_HEADER_BYTES = 64 * KiB
_END_BYTES = KiB  # torch puts about 700 bytes before a storage, and about 900 after it.
_BATCH_BYTES = 64 * MiB
_PIECE_BYTES = 1000  # Its entries and its checksum.


class Wanted(NamedTuple):
    """A piece to find. They sort by their places."""

    extent: Extent
    name: str
    box: Box
    dtype: DType

    @property
    def subject(self) -> str:
        return f"the piece of {quote(self.name)} at {list(self.box.corner)}"


class Located(NamedTuple):
    entry: TensorEntry
    fingerprint: int
    """Equal for copies of one piece."""
    check: Checksum | None


def locate(
    job: Job, files: Mapping[str, Source], pieces: Sequence[Wanted], verify: bool
) -> dict[Extent, Located | str]:
    """Each piece, or why it cannot be read. They must not overlap, and must lie in their files."""
    by_file: dict[Source, list[Wanted]] = {}
    for piece in sorted(pieces, key=lambda it: it.extent):
        by_file.setdefault(files[piece.extent.path], []).append(piece)
    spans = {file: [s for it in own for s in _ends(it.extent)] for file, own in by_file.items()}
    sizes = {file: sum(nbytes for _, nbytes in own) for file, own in spans.items()}
    if by_file:
        at_once = min(sum(sizes.values()), _BATCH_BYTES + max(sizes.values()))
        job.claim_memory(next(iter(by_file)).name, at_once + len(pieces) * _PIECE_BYTES)
    finder, found = _Finder(job, verify), dict[Extent, Located | str]()
    for batch in batches(by_file, sizes.__getitem__, _BATCH_BYTES):
        for file, parts in read_spans_of(job, {it: spans[it] for it in batch}).items():
            for piece, head, tail in zip(by_file[file], parts[::2], parts[1::2], strict=True):
                job.raise_if_cancelled()
                try:
                    found[piece.extent] = finder.find(file, piece, head, tail)
                except PickleError as error:
                    raise FormatError(
                        f"{file.name}: {piece.subject} is not valid: {error}; fetch every file of "
                        "the checkpoint from one finished save"
                    ) from None
    return found


def _ends(extent: Extent) -> Iterator[Span]:
    """Its head and its tail. The tail shares a request with the next piece's head."""
    _, offset, length, extensions = extent
    head = min(length, compression.FIRST_BLOCK_BYTES if extensions else _END_BYTES)
    tail = 0 if extensions else min(length - head, _END_BYTES)
    yield offset, head
    yield offset + (length - tail if tail else head), tail


class _Finder:
    """Give it each file's pieces in order."""

    def __init__(self, job: Job, verify: bool) -> None:
        self._job, self._verify = job, verify
        self._headers: dict[tuple[DType, Shape], Header] = {}
        self._streams: dict[Source, tuple[DecodedSource, list[Frame]]] = {}

    def find(self, file: Source, piece: Wanted, head: bytes, tail: bytes) -> Located | str:
        extent = piece.extent
        if len(head) + len(tail) == extent.length and not extent.extensions:
            head = tail = head + tail
        header = self._header(file, piece, head)
        tensor, start = header.tensor, len(header.prefix)
        if tensor.problem:
            return f"{file.name}: {quote(piece.name)} {tensor.problem}"
        if tensor.dtype is not piece.dtype or tensor.shape != piece.box.shape:
            raise PickleError(
                f"it is {tensor.dtype.name} {list(tensor.shape)}, and the metadata says "
                f"{piece.dtype.name} {list(piece.box.shape)}"
            )
        nbytes, subject = tensor.storage.nbytes, piece.subject if self._verify else ""
        if extent.extensions:
            source, offset = self._decompressed(file, piece, start, nbytes + DESCRIPTOR_BYTES)
            # The CRC is known only once the piece is decompressed, so its length must stand in.
            fingerprint, stop = extent.length, offset + nbytes + DESCRIPTOR_BYTES
            check = Checksum(
                source, offset, stop, "CRC-32", framing.TrailingCrc32, bytes(4), subject
            )
        else:
            source, offset = file, extent.offset + start
            fingerprint = _crc(file, extent, start, nbytes, tail)
            expected = fingerprint.to_bytes(4, "big")
            check = Checksum(file, offset, offset + nbytes, "CRC-32", Crc32, expected, subject)
        entry = TensorEntry(
            "", piece.dtype, tensor.shape, source, offset, tensor.nbytes, tensor.view
        )
        if header.big_endian or any(tensor.fixup):
            fixup = tensor.fixup._replace(swap=header.big_endian)
            index = with_fixups(self._job, Index([entry], [file], "", {}, [check]), {"": fixup})
            entry, check = index.entries[0], index.checks[0]
        return Located(entry, fingerprint, check if self._verify and header.has_crcs else None)

    def _header(self, file: Source, piece: Wanted, head: bytes) -> Header:
        extent, key = piece.extent, (piece.dtype, piece.box.shape)
        if extent.extensions:
            head = compression.start_of(head, MAX_HEADER_BYTES)
        # Most pieces are alike, and comparing takes far less time than parsing.
        if (like := self._headers.get(key)) and head.startswith(like.prefix):
            return like
        try:
            header = framing.parse_header(head, Vocabulary(self._job, file))
        except UnfinishedError:
            if not extent.extensions and len(head) < (most := min(extent.length, MAX_HEADER_BYTES)):
                return self._header(file, piece, file.read(extent.offset, most))
            raise PickleError(
                f"its header is cut short, or is above the limit of {MAX_HEADER_BYTES} bytes"
            ) from None
        self._headers[key] = header
        return header

    def _decompressed(
        self, file: Source, piece: Wanted, start: int, nbytes: int
    ) -> tuple[Source, int]:
        """A source that has this range of a compressed piece, and where it has it."""
        _, offset, length, _ = piece.extent
        if nbytes > length * compression.MAX_RATIO:
            raise PickleError(f"no {length} bytes decompress to {nbytes}")
        # Pieces decompress in parallel, unless their file can be read only in one pass.
        if not (file.sequential and file in self._streams):
            frames: list[Frame] = []
            self._streams[file] = DecodedSource(self._job, file, frames, 0), frames
        plain, frames = self._streams[file]
        subject, wanted = f"{file.name}: {piece.subject}", range(start, start + nbytes)
        decode = partial(compression.decompress, subject, wanted, length)
        frames.append(Frame(plain.size, nbytes, offset, length, decode))
        plain.size, plain.sequential = plain.size + nbytes, True
        return plain, frames[-1].start


def _crc(file: Source, extent: Extent, start: int, nbytes: int, tail: bytes) -> int:
    """The CRC-32 of a storage, once the rest of its archive is found where it should be."""
    framing.require_end(tail)
    if (after := extent.length - start - nbytes) < DESCRIPTOR_BYTES + framing.END_BYTES:
        raise PickleError(f"its {extent.length} bytes cannot hold a storage of {nbytes}")
    if after > len(tail):
        return framing.crc_in(file.read(extent.offset + start + nbytes, DESCRIPTOR_BYTES), nbytes)
    return framing.crc_in(tail[-after:], nbytes)
