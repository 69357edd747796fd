"""The tokens of `--token-file` and `--tokens-file`, and the rights of each."""

import hashlib
import json
import stat
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from streamer.errors import OptionError, quote
from streamer.protocol.daemon_api import SHORTEST_TOKEN, read_tokens
from streamer.units import MiB

from ..loading.allow import Prefixes
from ..schema import Name, Reach
from .renewal import PartlyReadError, Renewed
from .rights import ALL_RIGHTS, Level, Rights
from .settings import Settings

VERSION = 1
_LARGEST_FILE = 4 * MiB


def _pattern(name: str) -> str:
    if "*" in name[:-1]:
        raise ValueError("may have a * only at its end")
    return name


class _Entry(BaseModel):
    # Refuse an unknown field, since it may be a limit that this daemon would not apply.
    model_config = ConfigDict(extra="forbid", strict=True)

    label: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")
    token: str | None = Field(None, pattern=r"^[!-~]+$", max_length=4096, repr=False)
    token_file: str | None = Field(None, pattern=r"^[^\x00]+$")
    scope: Literal["attach", "load", "admin"]
    names: list[Annotated[Name, AfterValidator(_pattern)]]
    sources: list[str] = []


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    version: int
    tokens: list[_Entry]


class Keyring:
    """Tokens are looked up by digest, so that the time of a lookup tells nothing of them."""

    def __init__(self, settings: Settings) -> None:
        self._own: Renewed[list[str]] | None = None
        self._scoped: Renewed[dict[bytes, Rights]] | None = None
        if path := settings.token_file:
            # A pipe, as from `<(command)`, can be read only once.
            first = settings.tokens
            read = partial(_read_own, path, first) if path.is_file() else first.copy
            self._own = Renewed("token", read)
        if settings.tokens_file:
            self._scoped = Renewed("tokens", partial(read_scoped, settings.tokens_file))
        self.files: list[Renewed[Any]] = [it for it in (self._own, self._scoped) if it]

    @property
    def is_open(self) -> bool:
        """The flags decide this, and never what a file holds."""
        return not self.files

    def own_token(self) -> str | None:
        """What this daemon sends to its peers."""
        return self._own.value[0] if self._own else None

    def rights_of(self, offered: object) -> Rights | None:
        if self.is_open:
            return ALL_RIGHTS
        if not (isinstance(offered, str) and offered.isascii()):
            return None
        digest = _digest(offered)
        if self._scoped and digest in self._scoped.value:  # A token in both files gets the lesser.
            return self._scoped.value[digest]
        return ALL_RIGHTS if self._own and digest in map(_digest, self._own.value) else None

    def still_grants(self, rights: Rights) -> bool:
        """Whether a scoped token's label has these rights still, under whatever token."""
        label = rights.reach and rights.reach.label
        current = self._scoped.value.values() if self._scoped else ()
        return any(it.reach and it.reach.label == label and it.includes(rights) for it in current)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _read_own(path: Path, first: list[str]) -> list[str]:
    """A new token must be long, or a file that is half written could be guessed."""
    tokens = read_tokens(path)
    if tokens != first:
        _require_long(tokens, f"a new token in {path}")
    return tokens


def _require_long(tokens: list[str], subject: str) -> None:
    if any(len(it) < SHORTEST_TOKEN for it in tokens):
        raise OptionError(
            f"{subject} must have {SHORTEST_TOKEN} characters or more; use `openssl rand -hex 32`"
        )


def read_scoped(path: Path) -> dict[bytes, Rights]:
    """By the digest of each token."""
    text, problems = _text_of(path), []
    found: dict[bytes, Rights] = {}
    for entry in _parse(text, f"--tokens-file {path}"):
        reach = Reach(entry.label, tuple(entry.sources))
        rights = Rights(Level[entry.scope.upper()], tuple(entry.names), reach)
        try:
            tokens = read_tokens(path.parent / entry.token_file) if entry.token_file else []
            tokens += [entry.token] if entry.token else []
            _require_long(tokens, "its token")
        except OptionError as error:  # Removing a token's file revokes it, and no other.
            problems.append(f"--tokens-file {path}: {quote(entry.label)}: {error}")
            continue
        if any(found.setdefault(_digest(it), rights) is not rights for it in tokens):
            raise OptionError(f"--tokens-file {path}: {quote(entry.label)} has another's token")
    if _text_of(path) != text:  # Or a new token could get the rights of an old entry.
        return read_scoped(path)
    if problems:
        raise PartlyReadError(problems[0], found)
    return found


def _text_of(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise OptionError(f"--tokens-file {path} must be a file, since it is read again")
        with path.open("rb") as file:
            text = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise OptionError(f"--tokens-file {path} cannot be read: {error.strerror}") from None
    if len(text) > _LARGEST_FILE:
        raise OptionError(f"--tokens-file {path} is over {_LARGEST_FILE // MiB} MiB")
    return text


def _parse(text: bytes, subject: str) -> list[_Entry]:
    """Its errors quote no value, since one may be a token."""
    try:
        body = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{subject} is not valid JSON: {error}") from None
    if not isinstance(body, dict) or body.get("version") != VERSION:
        raise OptionError(f'{subject} must be an object with "version": {VERSION}, and "tokens"')
    try:
        entries = _File.model_validate(body).tokens
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(str(it)[: SHORTEST_TOKEN - 1] for it in problem["loc"])
        cause = problem["msg"].removeprefix("Value error, ")
        raise OptionError(f"{subject}: {place}: {cause}") from None
    labels = set()
    for entry in entries:
        named = f"{subject}: {quote(entry.label)}"
        if entry.label in labels:
            raise OptionError(f"{named} is the label of two entries; give each its own")
        if (entry.token is None) == (entry.token_file is None):
            raise OptionError(f"{named} must have either token or token_file")
        Prefixes(entry.sources, f"{named}: the source")
        labels.add(entry.label)
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return fields
