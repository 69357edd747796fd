"""Pure: what one token may do."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from streamer.errors import ForbiddenError, quote

from ..loading.allow import Prefixes
from ..schema import Reach

ID = re.compile(r"[0-9a-f]{24}")
# What the daemon calls a load without a name, and what `streamer run` and `follow` call theirs.
# Every team comes up with these, so a scoped token's are kept apart by `@LABEL`.
_RUN, _FOLLOW = r"run-[\w-]{8}-\d{1,10}-\d{1,6}", r"follow-[0-9a-f]{12}"
_GENERATED = re.compile(rf"(?:{ID.pattern}|{_RUN}|{_FOLLOW})(?:@(.*))?", re.ASCII)


class Level(IntEnum):
    """A token's scope. Each includes those before it."""

    ATTACH = 1
    LOAD = 2
    ADMIN = 3
    DAEMON = 4
    """Only the token of `--token-file` has it."""


@dataclass(frozen=True)
class Rights:
    scope: Level
    names: tuple[str, ...]
    """Whole names, and prefixes that end in `*`."""
    reach: Reach | None = None
    """`None` for the daemon's own token."""

    @property
    def has_all_names(self) -> bool:
        return "*" in self.names

    def has_name(self, name: str) -> bool:
        if self.reach is None or self.has_all_names or name in self.names:
            return True
        if _GENERATED.fullmatch(name):
            return self.is_private(name)
        return any(it.endswith("*") and name.startswith(it[:-1]) for it in self.names)

    def has_source(self, source: str) -> bool:
        """By its spelling alone."""
        return self._sources is None or self._sources.spells(source)

    def own_name(self, name: str) -> str:
        """The name as the daemon knows it. A refusal does not depend on what the daemon holds."""
        if self.has_name(name):
            return name
        if self.reach and _GENERATED.fullmatch(name) and not ("@" in name or ID.fullmatch(name)):
            return self.reach.private(name)
        raise ForbiddenError(f"{quote(name)} is not among this token's names; see `streamer ls`")

    def is_private(self, name: str) -> bool:
        """Whether it is a generated name of this token's."""
        generated = _GENERATED.fullmatch(name)
        return bool(generated and self.reach and generated[1] == self.reach.label)

    def require(self, scope: Level, action: str) -> None:
        if self.scope < scope:
            own = scope is Level.DAEMON
            needed = "the daemon's own token" if own else f"the scope {scope.name.lower()}"
            raise ForbiddenError(
                f"{action} needs {needed}, and this token has the scope {self.scope.name.lower()}"
            )

    def includes(self, other: "Rights") -> bool:
        has_names = self.has_all_names or set(other.names) <= set(self.names)
        return self.scope >= other.scope and has_names

    @cached_property
    def _sources(self) -> Prefixes | None:
        return self.reach and Prefixes(self.reach.sources, "sources")


ALL_RIGHTS = Rights(Level.DAEMON, ("*",))
