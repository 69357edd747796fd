"""The Hub's settings and its local cache, which is only ever read."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from streamer.errors import DeniedError
from streamer.sources.layouts import WEIGHT_SUFFIXES, is_weights, needing_a_listing
from streamer.sources.local import list_folder

COMMIT = re.compile(r"[0-9a-f]{40}")
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


# Not from huggingface_hub, which reads them only on import and is slow to import.
def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def offline() -> bool:
    return _is_set("HF_HUB_OFFLINE") or _is_set("TRANSFORMERS_OFFLINE")


def token() -> str | None:
    if _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return None
    if not os.environ.get("HF_OIDC_RESOURCE"):
        if given := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
            return given.strip()
        if not os.path.isfile(_folder("HF_TOKEN_PATH") or _home() / "token"):
            return None
    from huggingface_hub import get_token  # It refreshes and exchanges tokens.

    try:
        return get_token()
    except Exception as error:
        raise DeniedError(
            f"the Hub's token cannot be had ({type(error).__name__}); run `hf auth login`"
        ) from None


class HubCache:
    """What the cache holds of one repository."""

    def __init__(self, repository: str) -> None:
        root = _folder("HF_HUB_CACHE") or _folder("HUGGINGFACE_HUB_CACHE") or _home() / "hub"
        self._folder = root / f"models--{repository.replace('/', '--')}"

    def commit(self, revision: str) -> str | None:
        with suppress(OSError, ValueError):
            if COMMIT.fullmatch(commit := (self._folder / "refs" / revision).read_text().strip()):
                return commit
        return None

    def file(self, commit: str, path: str) -> tuple[Path, str | None] | None:
        """The file, and the digest that its blob is named after."""
        link = self._folder / "snapshots" / commit / path
        if not os.path.isfile(link):
            return None
        return link, as_digest(link.readlink().name) if link.is_symlink() else None

    def has_weights(self, commit: str) -> bool:
        """Whether the snapshot has any weights. Many hold only a config or a tokenizer."""
        files = (self._folder / "snapshots" / commit).rglob("*")
        return any(file.name.endswith(tuple(WEIGHT_SUFFIXES)) for file in files)

    def blob(self, digest: str | None) -> Path | None:
        """A file with these contents, from whichever commit."""
        if digest and os.path.isfile(blob := self._folder / "blobs" / digest):
            return blob
        return None

    def children(self, commit: str, path: str) -> list[str]:
        with suppress(OSError):
            return list_folder(self._folder / "snapshots" / commit / path)
        return []

    def maybe_partial(self, commit: str, path: str) -> list[str]:
        """A folder's cached weights that may be only a part of the model on the Hub."""
        cached = self.children(commit, path)
        # Recent releases of huggingface_hub keep the listing of a snapshot that they download.
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            tree = json.loads((self._folder / "trees" / f"{commit}.json").read_bytes())
            places = [file.rpartition("/") for file in tree["files"]]
            listed = {name for folder, _, name in places if folder == path and is_weights(name)}
            if tree["format_version"] == 1 and listed <= set(cached):
                return []
        return needing_a_listing(cached)


def as_digest(etag: str | None) -> str | None:
    """A SHA-256 for a large file, or git's SHA-1 for a small one."""
    digest = (etag or "").removeprefix("W/").strip('"')
    return digest if _DIGEST.fullmatch(digest) else None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def _folder(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.expandvars(os.path.expanduser(value))) if value else None


def _home() -> Path:
    caches = _folder("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))
    return _folder("HF_HOME") or caches / "huggingface"
