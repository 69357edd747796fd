"""The ids of models whose files have been refreshed.

A refresh says that one version of a file has stood for two contents, and an id never moves to other
weights. So a refresh stamps its files, and every later model of them gets an id that depends on the
stamps. No model from before the refresh has that id, whatever its options, here or at a peer.
"""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from streamer.formats.index import Index

_FILES_KEPT = 4096
_FAMILY_DIGITS = 12


@dataclass
class Refreshes:
    stamps: dict[str, int] = field(default_factory=dict)
    """By `file_keys`: when the latest refresh that succeeded began. Replaced, and never changed."""
    _latest: int = 0

    def new_stamp(self) -> int:
        self._latest = max(time.time_ns(), self._latest + 1, *self.stamps.values())
        return self._latest

    def record(self, files: Sequence[str], stamp: int) -> None:
        stamps = self.stamps | {file: max(stamp, self.stamps.get(file, 0)) for file in files}
        latest = sorted(stamps.items(), key=lambda item: item[1])
        self.stamps = dict(latest[-max(_FILES_KEPT, len(files)) :])


def file_keys(index: Index) -> list[str]:
    versions = (ascii((file.name, file.version)) for file in index.files)
    return [hashlib.sha256(version.encode()).hexdigest()[:24] for version in versions]


def freshness_of(files: Sequence[str], stamps: dict[str, int]) -> int:
    """Zero if none of these files was ever refreshed. It grows with each refresh of any of them."""
    return sum(stamps.get(file, 0) for file in files)


def refreshed_id(model_id: str, freshness: int) -> str:
    if not freshness:
        return model_id
    digest = hashlib.sha256(f"{model_id} {freshness}".encode()).hexdigest()
    return digest[: len(model_id) - _FAMILY_DIGITS] + family_of(model_id)


def family_of(model_id: str) -> str:
    """What the ids of two models share if only a refresh sets them apart."""
    return model_id[-_FAMILY_DIGITS:]
