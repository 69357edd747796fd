"""Files whose version is only a time and a size, so that new bytes can pass for the cached ones.

Bytes fetched at different times may then be of two versions, within a file or across a model's
shards. So a load takes these files wholly from the disk, as one fill left them, or else starts
them all afresh. Loads that overlap count as one fill, so that they can still split the fetching.
"""

import threading
import time
from typing import Protocol

from streamer.errors import IntegrityError
from streamer.sources.base import PROBE_BYTES, Reader, Source

from .extents import Extent, Extents
from .store import CacheStore, key_of

_IDLE_SECONDS = 60  # A fill that has written nothing for this long is over, even if still open.


class WeakFile(Protocol):
    name: str
    extents: Extents

    def origin(self) -> Source: ...
    def keep_head(self) -> bool: ...
    def reader(self, offset: int, nbytes: int) -> Reader: ...


class WeakFiles:
    """Those of one load. `key` stands for its sources."""

    def __init__(self, store: CacheStore, key: str) -> None:
        self._store, self._key = store, key
        self._versions = key_of()
        """Stands for the versions of all the load's files, once they are open."""
        self._lock = threading.RLock()
        self._files: list[WeakFile] = []
        self._filling = False
        self._fills: dict[WeakFile, bytes | None] = {}
        """For each file that is read from the disk, the `_label` that it was filled under."""
        self._served: dict[tuple[WeakFile, Extent], None] = {}

    def add(self, file: WeakFile) -> None:
        with self._lock:
            self._files.append(file)
            if self._filling:
                self._begin_filling([file])

    def all_open(self, versions: str) -> None:
        """Start afresh if any file of these sources, weak or not, has changed since their fill.

        A shard that shows a new version means that the others may hide one.
        """
        with self._lock:
            self._versions = versions
            if self._filling:
                for file in self._files:
                    file.extents.entry.relabel(self._label)
                return
            labels = {file.extents.entry.filled_for() or b"" for file in self._files}
        if any(it.startswith(self._key.encode()) for it in labels - {self._label.encode()}):
            self.refill(self._files[0])

    def will_read(self, file: WeakFile, offset: int, stop: int) -> bool:
        """Start afresh now if the disk lacks a range, while none of its tensors has been used."""
        if self._filling or stop <= PROBE_BYTES:
            return not self._filling
        with self._lock:
            cached = file.extents.covers(offset, stop) and self._is_of_one_fill(file)
        if not cached:
            self.refill(file)
        return cached

    def admit(self, file: WeakFile, extent: Extent) -> bool:
        """Whether the load may use the bytes that it has just read from an extent."""
        if extent.stop <= PROBE_BYTES:
            return True
        with self._lock:
            self._store.job.raise_if_cancelled()
            if self._filling:  # It may have been found before the file was started afresh.
                return file.extents.find(extent.offset) == extent
            if admitted := self._is_of_one_fill(file):
                self._served[file, extent] = None
            return admitted

    def refill(self, missed: WeakFile | None = None) -> None:
        """Call before any of these files is fetched."""
        if missed is not None and not self._filling:
            missed.origin()  # Drop nothing while the origin is down.
        with self._lock:
            self._store.job.raise_if_cancelled()
            if not self._filling:
                self._filling = True
                try:
                    if self._begin_filling(self._files):
                        self._confirm_served()
                except Exception as error:
                    self._store.job.abort(error)  # Before another reader delivers new bytes.
                    raise

    @property
    def _label(self) -> str:
        return self._key + self._versions

    def _is_of_one_fill(self, file: WeakFile) -> bool:
        if file not in self._fills:
            self._fills[file] = file.extents.entry.filled_for()
        return self._fills[file] == next(iter(self._fills.values()))

    def _begin_filling(self, files: list[WeakFile]) -> bool:
        """True if the files held bytes of an earlier fill, which are now gone."""
        store, entries = self._store, {file.extents.entry: file for file in files}
        written = {entry: at for entry, it in entries.items() if (at := it.extents.last_written())}
        stale = bool(written) and (
            time.time() - max(written.values()) > _IDLE_SECONDS
            or not all(map(store.is_being_filled, written))
        )
        for entry, file in entries.items():
            if stale:
                store.restart(entry)
                file.keep_head()
            store.begin_filling(entry, self._label)
        return stale

    def _confirm_served(self) -> None:
        """Fetch what the load has used already, such as headers. That also stores it again."""
        for file, extent in self._served:
            reader = file.reader(extent.offset, extent.stop - extent.offset)
            if not file.extents.matches(extent, reader):
                raise IntegrityError(
                    f"{file.name} has changed since a part of it was cached, though its size and "
                    "time have not; the cached part is dropped, so load it again",
                    source=file.name,
                )
