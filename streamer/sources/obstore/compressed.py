"""Objects that are stored with `Content-Encoding: gzip`, as config files often are."""

import gzip
import hashlib
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from streamer.errors import FormatError
from streamer.sources.base import PROBE_BYTES, copy_across
from streamer.sources.http.retry import Receive, RemoteSource, retry
from streamer.sources.http.stalls import StallDetector
from streamer.units import MiB

from .store import CloudStore

GZIP_MAGIC = b"\x1f\x8b"
_LARGEST = 256 * MiB


class GzipSource(RemoteSource):
    """It has no ranges and no size until it is decompressed, so it is held in memory."""

    def __init__(self, store: CloudStore, name: str, key: str) -> None:
        self.job, self.name = store.job, name
        data = retry(self.job, name, partial(self._download, store, key))
        if data.startswith(GZIP_MAGIC):
            data = self._decompress(data)
        self._data = memoryview(data)
        self.size, self.head = len(data), bytes(data[:PROBE_BYTES])
        self.version = hashlib.sha256(data).hexdigest()

    @contextmanager
    def request(
        self, start: int, stop: int, detector: StallDetector
    ) -> Iterator[tuple[Receive, int, int]]:
        def receive(buffers: Sequence[memoryview]) -> int:
            nonlocal start
            count = copy_across([self._data[start:stop]], buffers)
            start += count
            return count

        yield receive, start, stop

    def _download(self, store: CloudStore, key: str, detector: StallDetector) -> bytearray:
        store.authorize(self.name)
        detector.begin()
        result = store.call(self.name, partial(store.stored_objects.get_async, key), detector)
        self._require_small(result.meta["size"])
        detector.answered(result.meta["size"])
        stream, data = result.stream(1), bytearray()

        async def next_piece() -> memoryview:
            return memoryview(await anext(stream, b""))

        while piece := store.call(self.name, next_piece, detector):
            self._append(data, piece)
        return data

    def _decompress(self, stored: bytearray) -> bytearray:
        data = bytearray()
        try:
            with gzip.open(io.BytesIO(stored)) as file:
                while piece := file.read(8 * MiB):
                    self._append(data, piece)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{self.name} is damaged gzip ({error}); upload it again") from None
        return data

    def _append(self, data: bytearray, piece: bytes | memoryview) -> None:
        self.job.raise_if_cancelled()
        self._require_small(len(data) + len(piece))
        self.job.claim_memory(self.name, len(piece))
        data += piece

    def _require_small(self, nbytes: int) -> None:
        if nbytes > _LARGEST:
            raise FormatError(
                f"{self.name} is stored with Content-Encoding: gzip, so it cannot be read in "
                f"ranges, and it has more than {_LARGEST // MiB} MiB; upload it uncompressed"
            )
