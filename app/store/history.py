"""The weights that each name has had. It is stored, so it holds no key and no signature."""

import time
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from .model import Alias, ModelInfo

_ENTRIES_KEPT = 32
_EVICTED_NAMES_KEPT = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class Entry:
    info: ModelInfo
    cause: str
    time: float
    digest: str | None = None
    """As `Model.digest`."""
    files: str | None = None
    """The digest of the name's small files."""
    code: bool = False
    """Code was among them."""


@dataclass
class History:
    entries: dict[str, tuple[Entry, ...]] = field(default_factory=dict)
    """By name, the oldest first."""

    def of(self, name: str) -> tuple[Entry, ...]:
        return self.entries.get(name, ())

    def record(self, alias: Alias) -> None:
        """Note that a name has these weights, unless they are the last that it had."""
        earlier = self.entries.pop(alias.name, ())
        if not earlier or earlier[-1].info.id != alias.model.id:
            entry = Entry(info=alias.model.info, cause=alias.cause, time=time.time())
            earlier = (*earlier, entry)[-_ENTRIES_KEPT:]
        self.entries[alias.name] = earlier
        self.amend(alias.name, alias.model.id, digest=alias.model.digest)
        self.note_files(alias)

    def note_files(self, alias: Alias) -> None:
        digest, code = (alias.files.digest, alias.files.code) if alias.files else (None, False)
        self.amend(alias.name, alias.model.id, files=digest, code=code)

    def amend(self, name: str, model_id: str, **facts: Any) -> None:
        """Add what is learnt after a move to the name's latest entry for that model."""
        entries = list(self.of(name))
        for number in reversed(range(len(entries))):
            if entries[number].info.id == model_id:
                entries[number] = replace(entries[number], **facts)
                self.entries[name] = tuple(entries)
                return

    def before(self, name: str) -> Entry | None:
        """Where a rollback leads. It undoes a move, so the next one goes further back."""
        stack: list[Entry] = []
        for entry in self.of(name):
            if entry.cause == "rollback":
                while stack and stack.pop().info.id != entry.info.id:
                    pass
            stack.append(entry)
        return stack[-2] if len(stack) > 1 else None

    def keeps_previous(self, name: str) -> bool:
        """Whether the name's latest move, rollbacks aside, was anything but a plain load."""
        causes = (it.cause for it in reversed(self.of(name)) if it.cause != "rollback")
        return next(causes, "load") != "load"

    def last_published(self, name: str) -> int:
        published = (it.info.version or 0 for it in self.of(name) if it.cause == "publish")
        return max(published, default=0)

    def prune(self, live: Container[str], count: int) -> None:
        """Bound the names that were evicted and never came back. `live` has `count` names."""
        if len(self.entries) > count + 2 * _EVICTED_NAMES_KEPT:
            for name in [it for it in self.entries if it not in live][:-_EVICTED_NAMES_KEPT]:
                del self.entries[name]
