"""Pure: a channel's head, the one file that changes. It says which versions exist, and where."""

import json
import re
from bisect import bisect_right
from typing import Any, NamedTuple

from streamer.errors import FormatError, quote
from streamer.units import MiB

HEAD = "streamer-channel.json"
FORMAT_VERSION = 1
MAX_HEAD_BYTES = 4 * MiB
MAX_NUMBER = 1 << 59
FOLDER = re.compile(r"v([0-9]{6,18})-[0-9a-f]{16}")


class Published(NamedTuple):
    """Names one version's bytes, which its number alone does not."""

    version: int
    channel_id: str | None
    """It changes when the channel is deleted and made again, and the versions then restart."""
    writer: str | None = None
    """Tells apart two versions of one number, after the channel was copied or restored."""

    def is_behind(self, other: "Published") -> bool:
        return self.channel_id == other.channel_id and self.version < other.version


class Head(NamedTuple):
    id: str
    oldest: int
    newest: int
    writers: tuple[tuple[int, str], ...]
    """Each writer's first version and token. No folder's name is ever used twice, so no cache can
    confuse a version with a failed attempt at it, or with that of an earlier channel."""

    def published(self, version: int) -> Published:
        number = bisect_right(self.writers, version, key=lambda writer: writer[0]) - 1
        return Published(version, self.id, self.writers[number][1])

    def folder(self, version: int) -> str:
        return f"v{version:06}-{self.published(version).writer}"

    def extended(self, token: str) -> "Head":
        """With one more version, by this writer."""
        known = self.writers and self.writers[-1][1] == token
        writers = self.writers if known else (*self.writers, (self.newest + 1, token))
        return self._replace(newest=self.newest + 1, writers=writers)

    def trimmed(self, oldest: int) -> "Head":
        first = bisect_right(self.writers, oldest, key=lambda writer: writer[0]) - 1
        return self._replace(oldest=oldest, writers=self.writers[first:])

    def encode(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **self._asdict()}).encode() + b"\n"


def parse_head(name: str, text: bytes) -> Head:
    try:
        require(len(text) <= MAX_HEAD_BYTES, f"it is above the limit of {MAX_HEAD_BYTES} bytes")
        fields = parse_fields(name, text)
        writers = tuple((number(first, 1), token(it)) for first, it in fields["writers"])
        oldest, firsts = number(fields["oldest"], 1), [first for first, _ in writers]
        require(firsts == sorted(set(firsts)) and firsts[0] <= oldest, "its writers are amiss")
        return Head(token(fields["id"]), oldest, number(fields["newest"], oldest), writers)
    except MALFORMED as error:
        raise damaged(name, error) from None


MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def parse_fields(name: str, text: bytes) -> Any:
    fields = json.loads(text)
    if (found := number(fields["format_version"], 1)) != FORMAT_VERSION:
        raise FormatError(
            f"{name} is in version {found} of the channel format, and this release reads only "
            f"{FORMAT_VERSION}; upgrade streamer"
        )
    return fields


def number(value: object, least: int = 0, most: int = MAX_NUMBER) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{quote(value)} is no integer from {least} to {most}")
    return value


def token(value: str) -> str:
    require(re.fullmatch("[0-9a-f]{16}", value), f"{quote(value)} is no token")
    return value


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def damaged(name: str, error: Exception) -> FormatError:
    return FormatError(f"{name} is damaged ({quote(error, 200)}); restore it, or publish again")
