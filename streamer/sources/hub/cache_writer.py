"""Writing to the Hub's local cache, in huggingface_hub's layout and under its locks."""

import errno
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from huggingface_hub.utils import WeakFileLock

from streamer.runtime.claims import spare_memory
from streamer.runtime.job import Job
from streamer.sources.base import batches, split
from streamer.sources.layouts import is_weights
from streamer.sources.local.kernel import is_in_memory

from .cache import HubCache

_LOCK_SECONDS = 1  # Whoever holds a blob's lock for longer is downloading that blob.


class CacheWriter:
    """One job's writes for one commit. `ref` is the branch or tag that the Hub says leads to it."""

    def __init__(self, job: Job, cache: HubCache, commit: str, ref: str | None) -> None:
        self.job = job
        self._cache, self._commit, self._ref = cache, commit, ref
        self.blobs = cache.folder / "blobs"
        self.opened: dict[str, str | None] = {}
        """The digest of each file that the job has opened, by path."""
        self._warned = False
        job.add_cleanup(self._close)

    def warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            self.job.warn(
                f"the Hub cache {self._cache.folder} is not filled, so the next load downloads "
                f"again: {cause}"
            )

    @contextmanager
    def best_effort(self) -> Iterator[None]:
        try:
            with suppress(TimeoutError):  # Of a lock.
                yield
        except OSError as error:
            self.warn(f"{error.strerror}; set HF_HUB_CACHE to a writable folder with room")

    def lock(self, digest: str) -> AbstractContextManager[object]:
        locks = self._cache.root / ".locks" / self._cache.folder.name
        locks.mkdir(parents=True, exist_ok=True)
        return WeakFileLock(locks / f"{digest}.lock", timeout=_LOCK_SECONDS)

    def link(self, path: str, digest: str) -> None:
        """Put a blob in the snapshot. Call it under the blob's lock."""
        link = self._cache.snapshot(self._commit) / path
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)  # It may be a broken link.
            link.symlink_to(os.path.relpath(self.blobs / digest, link.parent))

    def save_listing(self, path: str, names: list[str]) -> None:
        with self.best_effort():
            if not (file := self._cache.listing_file(self._commit, path)).exists():
                self._replace(file, json.dumps(names))

    def _save_ref(self) -> None:
        with self.best_effort():
            if self._ref and self._cache.commit(self._ref) != self._commit:
                self._replace(self._cache.folder / "refs" / self._ref, self._commit)

    def _close(self) -> None:
        """Link the blobs that another commit or another load brought, and then move the ref."""
        cache, commit = self._cache, self._commit
        for path, digest in self.opened.items():
            if digest and cache.blob(digest) and not cache.file(commit, path):
                with self.best_effort(), self.lock(digest):
                    self.link(path, digest)
        weights = [path for path in self.opened if is_weights(os.path.basename(path))]
        whole = cache.has_weights(commit) and all(cache.file(commit, path) for path in weights)
        # Keep an older commit's weights within reach of an offline load until these are whole.
        older = self._ref and cache.commit(self._ref)
        if whole or (cache.children(commit, "") and not (older and cache.has_weights(older))):
            self._save_ref()

    def _replace(self, file: Path, text: str) -> None:
        # `hf cache prune` removes what a kill leaves under such a name.
        draft = self.blobs / f"{secrets.token_hex(8)}.incomplete"
        for folder in (draft.parent, file.parent):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


class PendingBlob:
    """A blob that is being written. Raises `BlockingIOError` if another load is writing it.

    Its name is always the same, so the next load takes over what a kill leaves. It has a lock of
    its own, since huggingface_hub's would hold up that library for as long as a checkpoint is open.
    """

    def __init__(self, blob: Path, size: int) -> None:
        self._blob = blob
        self._path = blob.with_name(f"{blob.name}.streamer.incomplete")
        blob.parent.mkdir(parents=True, exist_ok=True)
        self.fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self._in_memory = is_in_memory(self.fd)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not self._is_pending():  # Its last writer finished it just before the lock.
                raise BlockingIOError
            os.ftruncate(self.fd, 0)
        except OSError:
            os.close(self.fd)
            raise
        if shutil.disk_usage(blob.parent).free < size:
            self.close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._in_memory and spare_memory() < sum(map(len, buffers)):
            raise OSError(errno.ENOMEM, "it is on a tmpfs, and memory is short")
        for batch in batches(buffers):
            while batch:
                count = os.pwritev(self.fd, batch, offset)
                batch, offset = split(batch, count)[1], offset + count

    def publish(self) -> None:
        """Call it under the blob's lock."""
        self._path.replace(self._blob)

    def close(self) -> None:
        with suppress(OSError):
            if self._is_pending():
                self._path.unlink()
        with suppress(OSError):
            os.close(self.fd)

    def _is_pending(self) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.fd), self._path.lstat())
        return False
