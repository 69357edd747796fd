"""Reading the Hub's local cache."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub.file_download import repo_folder_name, try_to_load_from_cache

from streamer.sources.layouts import WEIGHT_SUFFIXES, is_weights, needing_a_listing
from streamer.sources.local import list_folder

from . import settings
from .names import Revision

COMMIT = re.compile(r"[0-9a-f]{40}")
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class HubCache:
    """What the cache holds of one repository."""

    def __init__(self, revision: Revision) -> None:
        self._id, self._type = revision.repository, revision.type
        self.root = settings.cache_root()
        self.folder: Path = self.root / repo_folder_name(repo_id=self._id, repo_type=self._type)

    def commit(self, ref: str) -> str | None:
        with suppress(OSError, ValueError):
            if COMMIT.fullmatch(commit := (self.folder / "refs" / ref).read_text().strip()):
                return commit
        return None

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def file(self, commit: str, path: str) -> tuple[Path, str | None] | None:
        """The file, and the digest that its blob is named after."""
        with suppress(OSError, ValueError):
            found = try_to_load_from_cache(self._id, path, self.root, commit, self._type)
            if isinstance(found, str):
                link = Path(found)
                return link, as_digest(link.readlink().name) if link.is_symlink() else None
        return None

    def has_weights(self, commit: str) -> bool:
        """Whether the snapshot has any weights. Many hold only a config or a tokenizer."""
        files = self.snapshot(commit).rglob("*")
        return any(file.name.endswith(tuple(WEIGHT_SUFFIXES)) for file in files)

    def blob(self, digest: str | None) -> Path | None:
        """A file with these contents, from whichever commit."""
        if digest and os.path.isfile(blob := self.folder / "blobs" / digest):
            return blob
        return None

    def children(self, commit: str, path: str) -> list[str]:
        with suppress(OSError):
            return list_folder(self.snapshot(commit) / path)
        return []

    def listing(self, commit: str, path: str) -> tuple[list[str], list[str]]:
        """A folder's names, and apart from them the weights that may be only a part of a model."""
        cached = self.children(commit, path)
        if not (doubtful := needing_a_listing(cached)):
            return cached, []
        with suppress(OSError, ValueError, TypeError):
            listed = filter(is_weights, json.loads(self.listing_file(commit, path).read_bytes()))
            return sorted({*cached, *listed}), []
        # huggingface_hub keeps a listing too. Its reader would hold that in memory for good.
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            tree = json.loads((self.folder / "trees" / f"{commit}.json").read_bytes())
            places = [file.rpartition("/") for file in tree["files"]]
            weights = {name for folder, _, name in places if folder == path and is_weights(name)}
            if tree["format_version"] == 1 and weights <= set(cached):
                return cached, []
        sure = [name for name in cached if name not in doubtful]
        return sure if any(map(is_weights, sure)) else [], doubtful

    def listing_file(self, commit: str, path: str) -> Path:
        """Where a load that fills the cache keeps a folder's names.

        Not in `trees/`, or `snapshot_download` would refuse the snapshot for lack of its README.
        """
        digest = hashlib.sha256(path.encode()).hexdigest()
        return self.folder / ".streamer" / f"{commit}-{digest[:16]}.json"


def as_digest(etag: str | None) -> str | None:
    """A SHA-256 for a large file, or git's SHA-1 for a small one."""
    digest = (etag or "").removeprefix("W/").strip('"')
    return digest if _DIGEST.fullmatch(digest) else None
