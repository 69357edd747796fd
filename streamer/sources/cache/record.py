"""What an origin answered during one load, kept so that it can be replayed during an outage.

It is replaced as a whole. Files remembered one by one could add up to half of one model and half
of its successor.
"""

import json
import os
from contextlib import suppress
from typing import Any

import xxhash

from .modes import open_file
from .store import Store

Answers = dict[str, Any]
"""By the key of what was asked: a file's facts, a listing, or the code of a refusal."""

_ENTRY_BYTES = 16 << 20


class Record:
    def __init__(self, store: Store, key: str) -> None:
        self._key = key
        self._entry = store.open(key, _ENTRY_BYTES)

    def read(self) -> Answers:
        """Empty if there is none, or it is damaged."""
        if self._entry is not None:
            with suppress(OSError), open(self._entry.folder / "answers", "rb") as file:
                checksum, _, body = file.read(_ENTRY_BYTES).partition(b"\n")
                if checksum == self._checksum(body):
                    return dict(json.loads(body))
        return {}

    def write(self, answers: Answers) -> None:
        body = json.dumps(answers).encode()
        text = self._checksum(body) + b"\n" + body
        if self._entry is None or len(text) > _ENTRY_BYTES:
            return
        try:
            self.forget()
            if self._entry.resize(len(text)):
                # The checksum makes it atomic. Of two that write at once, the first is kept.
                fd = open_file(self._entry.folder / "answers", os.O_WRONLY | os.O_EXCL)
                with open(fd, "wb") as file:
                    file.write(text)
        except FileExistsError:
            pass
        except OSError as error:
            self._entry.store.failed(error)

    def forget(self) -> None:
        if self._entry is not None:
            with suppress(OSError):
                (self._entry.folder / "answers").unlink()

    def _checksum(self, body: bytes) -> bytes:
        return xxhash.xxh3_128_hexdigest(self._key.encode() + body).encode()
